"""Runs each test that takes `device` on every backend.

Those are the twins, each instruction set, and CUDA if there is a GPU. With --emulate, they are the
CUDA kernels on the CPU instead.
"""

import importlib
import zlib

import pytest
import torch

from univfast import _C
from univfast.ops import backends, region_scoring

SHARED_KILOBYTES = {"sm_75": 64, "sm_86": 99, "sm_90": 227}
# For all other kernels, avxvnni has the very code of avx2.
SCREENED = {"test_mixtures", "test_neighbors", "test_similarities"}


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    gpu = ["cuda"] if _C.cuda and torch.cuda.device_count() else []
    cpu = [] if metafunc.definition.get_closest_marker("cuda_kernels") else backends.CPU_BACKENDS
    if metafunc.definition.get_closest_marker("kernels"):
        cpu = _C.instruction_sets
    if metafunc.definition.get_closest_marker("cpu_kernels"):
        cpu, gpu = _C.instruction_sets, []
    if metafunc.definition.path.stem not in SCREENED:
        cpu = [name for name in cpu if name != "avxvnni"]
    emulate = metafunc.config.getoption("emulate")
    metafunc.parametrize("backend", ["emulated"] if emulate else [*cpu, *gpu])


def pytest_collection_modifyitems(config, items):
    if config.getoption("emulate"):
        items[:] = [
            item
            for item in items
            if "backend" in item.fixturenames and not item.get_closest_marker("cpu_kernels")
        ]


@pytest.fixture
def device(backend, monkeypatch, pytestconfig, request):
    """Where to put the ops' input so that it reaches the backend under test."""
    torch.manual_seed(0)
    if backend == "cuda":
        if pytestconfig.getoption("no_cublas"):
            monkeypatch.setattr(backends.Call, "multiply", _multiply_elementwise)
        return torch.device("cuda")
    if backend == "emulated":
        _emulate(monkeypatch, pytestconfig.getoption("emulate"), request.node.name)
    else:
        monkeypatch.setattr(backends, "cpu", backends.CPU_BACKENDS[backend])
    return torch.device("cpu")


def _multiply_elementwise(call, left, right, product):
    torch.sum(left[:, None].float() * right.float(), -1, out=product)


def _emulate(monkeypatch, card, test):
    emulation = importlib.import_module("_emulation")
    # Half the tests run their threads last to first, and on a larger card the other half.
    reverse = (zlib.crc32(test.encode()) % 2 == 0) == (card == "sm_75")
    emulation.configure(1024 * SHARED_KILOBYTES[card], reverse)
    allocate = backends.Call.allocate

    def allocate_poisoned(call, *arguments):
        scratch = allocate(call, *arguments)
        scratch.view(torch.uint8).fill_(0xFF)
        return scratch

    def multiply(call, left, right, product):
        torch.mm(left.float(), right.float().T, out=product)

    def serves(tensor, k=0):
        return tensor.dtype != torch.float64 and k <= backends.MAX_CUDA_SELECTION

    monkeypatch.setattr(backends, "cpu", emulation.kernels)
    monkeypatch.setattr(backends, "serves", serves)
    monkeypatch.setattr(region_scoring, "_MOST_FUSED_CLASSES", -1)  # CUDA has no fused kernel
    monkeypatch.setattr(backends.Call, "allocate", allocate_poisoned)
    monkeypatch.setattr(backends.Call, "multiply", multiply)
