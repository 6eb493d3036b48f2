"""Large outputs reuse the memory of those that were freed, and behave like any other tensor."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision

from univfast import ops
from univfast.ops import _memory


@pytest.fixture(autouse=True)
def _every_output_is_large(monkeypatch):
    monkeypatch.setattr(_memory, "_FEWEST_BYTES", 1)
    _memory._idle.clear()


def problem(seed):
    features = torch.randn(1, 64, 9, 9, generator=torch.Generator().manual_seed(seed))
    return features, torch.tensor([[0.0, 1, 1, 7, 8]]).repeat(100, 1), 7


def test_freed_memory_is_reused():
    address = ops.region_pool(*problem(0)).data_ptr()
    pooled = ops.region_pool(*problem(1))
    assert pooled.data_ptr() == address
    assert torch.equal(pooled, torchvision.ops.roi_pool(*problem(1)))


@pytest.mark.parametrize("keep", [lambda t: t[3:5], torch.Tensor.numpy, torch.Tensor.detach])
def test_memory_is_not_reused_while_anything_refers_to_it(keep):
    kept = keep(ops.region_pool(*problem(0)))
    ops.region_pool(*problem(1))
    assert (kept == keep(torchvision.ops.roi_pool(*problem(0)))).all()


def test_at_most_two_idle_blocks_are_kept():
    outputs = [ops.region_pool(*problem(seed)) for seed in range(5)]
    outputs.clear()
    assert len(_memory._idle) == 2


def test_an_output_can_be_changed_in_place_and_differentiated():
    features, *rest = problem(0)
    features = features.contiguous(memory_format=torch.channels_last).requires_grad_()
    pooled, expected = ops.region_pool(features, *rest), torchvision.ops.roi_pool(features, *rest)
    assert pooled.is_contiguous(memory_format=torch.channels_last)
    assert pooled.untyped_storage().nbytes() == pooled.nbytes
    gradients = [torch.autograd.grad(own.relu_().sum(), features) for own in (pooled, expected)]
    torch.testing.assert_close(*gradients)


def test_threads_never_share_a_block():
    def agrees(seed):
        return torch.equal(ops.region_pool(*problem(seed % 4)), expected[seed % 4])

    expected = [torchvision.ops.roi_pool(*problem(seed)) for seed in range(4)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(200)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_writes_to_its_own_copy():
    pooled = ops.region_pool(*problem(0))
    child = multiprocessing.get_context("fork").Process(target=pooled.zero_)
    child.start()
    child.join()
    assert torch.equal(pooled, torchvision.ops.roi_pool(*problem(0)))
