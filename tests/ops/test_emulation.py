"""The emulation reports planted faults. `make barrier-check` plants the missing barriers."""

import os

import pytest
import torch

from univfast.ops import backends


@pytest.fixture
def top_four(backend, device):
    """Calls the kernel with no check of its arguments."""
    if backend != "emulated":
        pytest.skip("needs the emulation")

    def call(scores, values):
        backends.run("topk", scores, 1, True, True, values, torch.empty(8, 4, dtype=torch.int64))

    return call


@pytest.mark.cuda_kernels
def test_a_write_past_the_end_is_caught(top_four, tmp_path):
    if (child := os.fork()) == 0:
        try:
            os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT), 2)
            top_four(torch.rand(8, 64), torch.empty(7, 4))
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] != 0
    assert "AddressSanitizer: heap-buffer-overflow" in (tmp_path / "errors").read_text()


@pytest.mark.cuda_kernels
def test_a_race_is_reported_with_both_its_lines(top_four):
    scores = torch.rand(8, 64)
    with pytest.raises(RuntimeError, match=r"race.*\n.* in csrc/.*\n.* in csrc/") as caught:
        top_four(scores, scores.flatten()[4 * 64 - 16 : 4 * 64 + 16].view(8, 4))
    assert "csrc/topk/cuda.cu" in str(caught.value)
    top_four(scores, torch.empty(8, 4))
