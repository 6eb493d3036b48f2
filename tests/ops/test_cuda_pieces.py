"""Inputs that the CUDA kernels take in several pieces, or through their rarer paths."""

import pytest
import torch

from univfast import ops

pytestmark = pytest.mark.cuda_kernels


@pytest.fixture
def table_elements(backend):
    """The size of the scratch tables, as `Gpu::table_elements` gives it."""
    real = backend == "cuda"
    return (torch.cuda.get_device_properties().multi_processor_count if real else 2) << 19


def statistics_and_gradients(arrays, lengths, upstream):
    leaves = [array.detach().requires_grad_() for array in arrays]
    sums = ops.gmm_statistics(*leaves, lengths)
    return [*sums, *torch.autograd.grad(sums, leaves, [u.to(sums[0]) for u in upstream])]


@pytest.mark.parametrize("pieces_per_image", [0.4, 1.2])
def test_statistics_in_pieces(device, table_elements, pieces_per_image):
    components, dim = 256, 4
    count = int(pieces_per_image * table_elements / components)
    lengths = torch.tensor([count, count - 9, 50], device=device)
    arrays = [
        9 * torch.randn(3, count, dim),
        torch.full((components,), 1 / components),
        9 * torch.randn(components, dim).index_fill(0, torch.tensor(1), 50),  # too far for dense
        torch.rand(components, dim) + 0.5,
    ]
    upstream = [torch.randn(3, components), *torch.randn(2, 3, components, dim)]
    actual = statistics_and_gradients([a.to(device) for a in arrays], lengths, upstream)
    exact = statistics_and_gradients([a.to(device).double() for a in arrays], lengths, upstream)
    for result, truth in zip(actual, exact, strict=True):
        assert (result - truth).norm() < 1e-4 * truth.norm()


def test_descriptors_too_long_to_screen(device):
    arrays = [torch.randn(9, 2100), torch.rand(3), torch.randn(3, 2100) / 30, torch.ones(3, 2100)]
    actual = ops.fisher_vector(*(a.to(device) for a in arrays), normalize=False)
    exact = ops.fisher_vector(*(a.to(device).double() for a in arrays), normalize=False)
    assert (actual - exact).norm() < 1e-3 * exact.norm()


def test_neighbours_in_blocks(device, table_elements):
    bank = torch.randint(50, (20_001, 5), device=device).float()
    queries = torch.randint(50, (int(2.3 * table_elements / len(bank)), 5), device=device).float()
    distances, indices = ops.knn(queries, bank, 7)
    exact = torch.cdist(queries.double(), bank.double()).square().round().sort(stable=True)
    assert torch.equal(indices, exact.indices[:, :7])
    assert torch.equal(distances, exact.values[:, :7].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("k", [1, 300])
@pytest.mark.parametrize("largest", [True, False])
def test_a_long_row_in_parts(device, dtype, k, largest):
    scores = torch.randint(900, (1, 200_003)).to(device, dtype)
    values, indices = ops.topk(scores, k, largest=largest)
    expected = scores.sort(descending=largest, stable=True)
    assert torch.equal(indices, expected.indices[:, :k])
    assert torch.equal(values, expected.values[:, :k])


@pytest.mark.parametrize("dim", [1, 20, 128])
@pytest.mark.parametrize("distance", [1, 5, 20, 40, 80, 1000])
def test_statistics_stay_accurate_as_clusters_move_apart(device, dim, distance):
    """Crosses from the dense kernels to the sparse ones. Each cluster has two rival components."""
    centres = distance * torch.tensor([1.0, 1, -1, -1])[:, None]
    means = centres + torch.randn(4, dim) / dim**0.5
    x = means.repeat(100, 1) + torch.randn(400, dim)
    arrays = [x, torch.full((4,), 0.25), means, torch.ones(4, dim)]
    exact = ops.gmm_statistics(*(a.to(device).double() for a in arrays))
    for sums, truth in zip(ops.gmm_statistics(*(a.to(device) for a in arrays)), exact, strict=True):
        assert (sums - truth).abs().max() < 5e-4 * exact[0].max()


@pytest.mark.parametrize(("count", "components"), [(700, 20), (90, 190), (300, 210), (90, 400)])
def test_statistics_of_small_and_large_mixtures(device, count, components):
    arrays = [
        torch.randn(2, count, 7),
        torch.rand(components),
        torch.randn(components, 7),
        torch.rand(components, 7) + 0.2,
    ]
    lengths = torch.tensor([count - 1, 33], device=device)
    exact = ops.gmm_statistics(*(a.to(device).double() for a in arrays), lengths)
    actual = ops.gmm_statistics(*(a.to(device) for a in arrays), lengths)
    for sums, truth in zip(actual, exact, strict=True):
        assert (sums - truth).norm() < 1e-4 * truth.norm()
