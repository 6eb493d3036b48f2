"""Which cards get kernels, and how CuPy's streams cross, on stand-ins for the card and for CuPy."""

import contextlib
import functools
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from univfast import _C, ops
from univfast.ops import backends

NO_IMAGE = "CUDA error: no kernel image is available for execution on the device"


def on_card(device):
    return SimpleNamespace(
        is_cpu=False, is_cuda=True, dtype=torch.float32, get_device=lambda: device
    )


@pytest.fixture
def two_cards(monkeypatch):
    """The first runs the kernels, and the second is too old."""
    monkeypatch.setattr(_C, "cuda", SimpleNamespace(obstacle=["", NO_IMAGE].__getitem__))
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 5), (6, 0)].__getitem__)
    monkeypatch.setattr(backends, "_probe_card", functools.cache(backends._probe_card.__wrapped__))


def test_only_the_card_without_kernels_takes_the_twins_and_warns_once(two_cards):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [backends.serves(on_card(device)) for device in (0, 1, 0, 1)] == [True, False] * 2
    (warning,) = caught
    assert f"sm_60 card ({NO_IMAGE})" in str(warning.message)


def test_a_build_without_nvcc_says_so(two_cards, monkeypatch):
    monkeypatch.setattr(_C, "cuda", None)
    with pytest.warns(UserWarning, match="built without nvcc"):
        assert not backends.serves(on_card(0))


def test_the_first_call_may_be_compiled(two_cards):
    def served(x):
        return x + backends.card_has_kernels(0) + 2 * backends.card_has_kernels(1)

    with pytest.warns(UserWarning, match="sm_60"):
        assert torch.compile(served, backend="eager", fullgraph=True)(torch.zeros(())) == 1


@pytest.mark.skipif(not _C.cuda, reason="needs the CUDA kernels")
def test_the_real_probe_reports_a_missing_card():
    code = "from univfast import _C; print(_C.cuda.obstacle(99))"  # It would start the driver here.
    assert subprocess.check_output([sys.executable, "-c", code]).startswith(b"CUDA error: ")


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ("echo 7.5", "75"),
        ("echo 8.6; echo 7.0; echo 9.0; echo 8.6", "86;90"),
        ("echo 12.0", "100"),
        ("echo 6.0", "75-real;80"),
        ("echo Driver/library version mismatch: 580.95; exit 18", "75-real;80"),
        (None, "75-real;80"),
    ],
)
def test_the_build_is_for_the_cards_present(tmp_path, cards, expected):
    cmake = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR) / "cmake"
    programs = {"nvcc": "echo sm_70 sm_75 sm_80 sm_86 sm_90 sm_100", "nvidia-smi": cards}
    for name, script in programs.items():
        if script:
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "csrc/cuda_architectures.cmake"
    command = [cmake, "-DCMAKE_CUDA_COMPILER=nvcc", "-P", script]
    said = subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True)
    assert said.split()[-1] == expected


class CupyArray:
    dtype, strides, device = np.dtype("f4"), (4,), contextlib.nullcontext()
    device.id = 0

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize(
    ("handle", "expected"), [(0, "legacy"), (1, "legacy"), (2, "legacy"), (0x5500, 0x5500)]
)
def test_cupy_streams_cross(monkeypatch, handle, expected):
    """2 is the per-thread default stream. Torch refuses it and, on the CPU, every other."""

    def from_dlpack(array):
        assert array.__dlpack_device__() == (1, 0)
        capsule = array.__dlpack__(stream=handle or 1, max_version=(1, 0), copy=None)
        return CupyArray(torch.from_dlpack(capsule))

    streams = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=handle))
    cupy = SimpleNamespace(ndarray=CupyArray, from_dlpack=from_dlpack, cuda=streams)
    used = []
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: "legacy")
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, device: handle)
    monkeypatch.setattr(torch.cuda, "stream", lambda s: contextlib.nullcontext(used.append(s)))
    values, indices = ops.topk(CupyArray(torch.tensor([3.0, 9, 4])), 2)
    assert (values.tensor.tolist(), indices.tensor.tolist(), used) == ([9, 4], [1, 2], [expected])
