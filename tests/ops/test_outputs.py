"""Outputs of any size behave as any other tensor does."""

import io
import multiprocessing

import pytest
import torch
import torchvision
from every_op import OPS, assert_same, example

from univfast import ops


def regions(count):
    return torch.randn(1, 64, 9, 9), torch.tensor([[0.0, 1, 1, 7, 8]]).repeat(count, 1), 7


def gradient_of_a_large_map():
    features = torch.randn(1, 64, 160, 160, requires_grad=True)
    return torch.autograd.grad(ops.region_pool(features, *regions(3)[1:]).sum(), features)


# Each gives over 4 MiB, where an allocator might take another way.
LARGE = {
    "region_pool": lambda: ops.region_pool(*regions(2000)),
    "region_pool's gradient": gradient_of_a_large_map,
    "content_sparsity": lambda: ops.content_sparsity(torch.rand(300, 4000)),
    "mixture_encodings": lambda: ops.mixture_encodings(
        torch.randn(300, 2, 64), torch.ones(32) / 32, torch.randn(32, 64), torch.ones(32, 64)
    ),
}


@pytest.fixture(params=[*OPS, *(f"large {name}" for name in LARGE)])
def outputs(request):
    torch.manual_seed(0)
    if request.param in OPS:
        op, arrays = example(request.param, "cpu")
        results = op(*arrays)
    else:
        results = LARGE[request.param.removeprefix("large ")]()
    return [results] if isinstance(results, torch.Tensor) else list(results)


def test_they_grow_and_keep_their_values(outputs):
    copies = [output.flatten().clone() for output in outputs]
    for output, before in zip(outputs, copies, strict=True):
        assert output.untyped_storage().resizable()  # If not, going on would crash the process.
        output.resize_(2 * len(before))[len(before) :] = 1
        assert_same(output, torch.cat([before, torch.ones_like(before)]))


def test_they_serve_as_out(outputs):
    for output in outputs:
        assert output.untyped_storage().resizable()
        ones = torch.ones(output.numel() + 1, dtype=output.dtype)
        assert_same(torch.add(ones, ones, out=output.resize_(0)), 2 * ones)


def test_they_are_saved_with_nothing_else(outputs):
    torch.save(outputs, file := io.BytesIO())
    assert file.tell() < sum(output.nbytes for output in outputs) + 4096
    file.seek(0)
    assert_same(torch.load(file), outputs)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("shared", [False, True])
def test_a_forked_child_writes_to_its_own_copy_unless_they_are_shared(shared):
    op, arrays = example("topk", "cpu")
    outputs = [LARGE["region_pool"](), *op(*arrays)]
    before = [output.clone() for output in outputs]
    outputs = [output.share_memory_() if shared else output for output in outputs]

    def overwrite():
        assert_same(outputs, before)
        for output in outputs:
            output.fill_(7)

    child = multiprocessing.get_context("fork").Process(target=overwrite, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_same(outputs, [torch.full_like(own, 7) for own in before] if shared else before)


@pytest.mark.parametrize("name", OPS)
def test_inputs_stay_resizable(name):
    """Handing a tensor to NumPy would end that for good."""
    op, arrays = example(name, "cpu")
    op(*arrays)
    assert all(array.untyped_storage().resizable() for array in arrays)


def test_an_output_can_be_changed_in_place_and_differentiated():
    features, *rest = regions(400)
    features = features.contiguous(memory_format=torch.channels_last).requires_grad_()
    pooled, expected = ops.region_pool(features, *rest), torchvision.ops.roi_pool(features, *rest)
    assert pooled.is_contiguous(memory_format=torch.channels_last)
    gradients = [torch.autograd.grad(own.relu_().sum(), features) for own in (pooled, expected)]
    torch.testing.assert_close(*gradients)
