"""Runs each test that takes `device` on every backend: the twins, each instruction set and CUDA."""

import pytest
import torch

from univfast import _C
from univfast.ops import _native

BACKENDS = [*_native.CPU_BACKENDS, *(["cuda"] if _C.cuda and torch.cuda.device_count() else [])]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def device(backend, monkeypatch):
    """Where to put the ops' input so that it reaches the backend under test."""
    torch.manual_seed(0)
    if backend == "cuda":
        return torch.device("cuda")
    monkeypatch.setattr(_native, "cpu", _native.CPU_BACKENDS[backend])
    return torch.device("cpu")
