"""What each layer computes."""

import math
import types

import numpy as np
import pytest
import sklearn.mixture
import torch
import torch.nn.functional as functional
import torchvision
from every_layer import LAYERS, make_inputs, make_layer
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import univfast as uf
from univfast import nn, ops

mixture_layers = pytest.mark.parametrize("kind", [nn.FisherVector, nn.SuperCoding])


def test_top_k_zeroes_all_but_the_best(device):
    scores = torch.tensor([[0.0, 7, 3, 7, 7], [-5, -1, -4, -2, -3]], device=device)
    assert nn.TopK(2)(scores).tolist() == [[0, 7, 0, 7, 0], [0, -1, 0, -2, 0]]
    assert_close(nn.TopK(9)(scores), scores)


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf])
def test_top_k_spoils_only_a_row_that_is_not_finite(device, bad):
    kept = nn.TopK(2)(torch.tensor([[1, 2, bad], [-math.inf, 1, 2]], device=device))
    assert kept[0].isnan().all()
    assert kept[1].tolist() == [0, 1, 2]


def test_content_sparsity_and_rectification_are_their_ops(device):
    scores, keys = make_inputs("Rectification-keys", device)
    assert_close(nn.ContentSparsity(2, 2, 5)(scores), ops.content_sparsity(scores, 2, 2, 5))
    bank, labels = np.random.default_rng(0).random((30, 12), np.float32), np.arange(30) % 12
    layer = nn.Rectification(bank, labels, 4, 0.3, 0.7).to(device)
    bank[:] = 0
    assert list(layer.state_dict()) == ["bank_keys", "bank_labels"]
    assert layer.bank_keys.all()
    expected = ops.rectify(scores, keys, layer.bank_keys, layer.bank_labels, 4, 0.3, 0.7)
    assert_close(layer(scores, keys), expected)
    assert_close(layer(scores), layer(scores, scores))


def test_region_pool_stands_in_for_torchvisions(device):
    maps, boxes = make_inputs("RegionPool", device)
    per_image = [boxes[:2, 1:], boxes[2:, 1:]]
    for table in (boxes, per_image):
        expected = torchvision.ops.RoIPool((3, 2), 0.5)(maps, table)
        assert_close(nn.RegionPool((3, 2), 0.5)(maps, table), expected, rtol=0, atol=0)
    assert_close(nn.RegionPool(2, 0.1)(maps), functional.adaptive_max_pool2d(maps, 2))


@given(
    size=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    levels=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    mode=st.sampled_from(["max", "avg"]),
)
def test_the_pyramid_is_adaptive_pooling(device, size, levels, mode):
    maps = torch.randn(2, 3, *size).round().to(device).requires_grad_()
    pool = functional.adaptive_max_pool2d if mode == "max" else functional.adaptive_avg_pool2d
    expected = torch.cat([pool(maps, side).flatten(1) for side in levels], 1)
    pooled, upstream = nn.SpatialPyramidPool(levels, mode)(maps), torch.randn_like(expected)
    assert_close(pooled, expected)
    assert_close(*(torch.autograd.grad(result, maps, upstream) for result in (pooled, expected)))


class TestObjectCentricPool:
    def test_the_inside_moves_with_its_box(self, device):
        maps, pattern = torch.zeros(2, 4, 12, 12), 1 + torch.rand(4, 3, 3)
        maps[0, :, 1:4, 2:5], maps[1, :, 7:10, 6:9], maps[1, :, 0, 0] = pattern, pattern, 5
        boxes = torch.tensor([[0, 2, 1, 4, 3], [1, 6, 7, 8, 9]])
        pooled = nn.ObjectCentricPool(normalize=False)(maps.to(device), boxes.to(device)).cpu()
        inside = torch.cat([pattern.amax((1, 2)), pattern.flatten()])
        assert_close(pooled[:, :-4], inside.expand(2, -1))
        assert pooled[:, -4:].tolist() == [[0] * 4, [5] * 4]

    def test_a_whole_map_has_no_outside(self, device):
        [maps] = make_inputs("SpatialPyramidPool", device)
        pyramid = functional.normalize(nn.SpatialPyramidPool((1, 3))(maps))
        assert_close(nn.ObjectCentricPool()(maps), functional.pad(pyramid, (0, maps.shape[1])))

    def test_an_empty_map_gives_zeros_and_finite_gradients(self, device):
        maps = torch.zeros(1, 2, 4, 4, device=device, dtype=torch.float16, requires_grad=True)
        pooled = nn.ObjectCentricPool()(maps)
        pooled.sum().backward()
        assert not pooled.any()
        assert maps.grad.isfinite().all()

    def test_scores_are_a_linear_layer_on_it(self, device):
        layer = make_layer("ObjectCentricPool-scores", device)
        inputs = make_inputs("ObjectCentricPool", device)
        assert_close(layer(*inputs), (layer.pool(*inputs)[:, None] * layer.weight).sum(2))


def clusters(device, images=8):
    centres = 6 * torch.eye(3, 4) + 20
    return (centres[torch.randint(3, (images, 50))] + torch.randn(images, 50, 4)).to(
        device
    ), centres


@mixture_layers
class TestMixtureLayers:
    def test_maps_are_descriptors(self, device, kind):
        layer, maps = kind(4, 3).to(device), torch.randn(2, 4, 5, 6, device=device)
        codes = layer(maps)
        assert codes.shape == (2, layer.out_features) == (2, 24)
        assert_close(codes, layer(maps.flatten(2).mT))
        assert_close(codes.norm(dim=1), torch.ones(2, device=device))

    @pytest.mark.parametrize("library", ["univfast", "sklearn"])
    def test_starts_from_a_fitted_mixture(self, device, kind, library):
        x, _ = clusters(device)
        estimator = (uf if library == "univfast" else sklearn.mixture).GaussianMixture
        fitted = estimator(3, covariance_type="diag", random_state=0).fit(
            x.flatten(0, 1).cpu().numpy()
        )
        parts = [
            torch.tensor(part, device=device)
            for part in (fitted.weights_, fitted.means_, fitted.covariances_)
        ]
        op = ops.fisher_vector if kind is nn.FisherVector else ops.super_coding
        layer = kind.from_mixture(fitted, normalize=False).to(device)
        assert_close(layer(x), op(x, *parts, normalize=False))

    def test_starts_from_data_and_ignores_padding(self, device, kind):
        x, centres = clusters(device)
        x[:, 40:] = math.nan
        layer = kind(4, 3).to(device).fit(x, torch.full((8,), 40, device=device))
        assert torch.cdist(centres, layer.means.cpu()).amin(1).max() < 0.5
        assert_close(layer.variances.cpu(), torch.ones(3, 4), rtol=0.5, atol=0)

    def test_any_parameters_are_a_valid_mixture(self, device, kind):
        layer, (x, _) = kind(4, 3).to(device), clusters(device)
        with torch.no_grad():
            layer.logits.copy_(torch.tensor([-1e4, 0, 1e4]))
            layer.log_variances.copy_(torch.tensor([-1e4, 0, 1e4, 1]))
        assert layer.weights.tolist() == [0, 0, 1]
        codes = layer(x)
        codes.sum().backward()
        assert all(t.isfinite().all() for t in (codes, *(p.grad for p in layer.parameters())))

    def test_training_moves_every_parameter_and_lowers_the_loss(self, device, kind):
        layer, x = kind(4, 3, normalize=False).to(device), torch.randn(8, 50, 4, device=device)
        before = [parameter.clone() for parameter in layer.parameters()]
        optimizer, losses = torch.optim.Adam(layer.parameters(), 0.05), []
        for _ in range(40):
            optimizer.zero_grad()
            losses.append(layer(x).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] / 2
        assert all((old != new).all() for old, new in zip(before, layer.parameters(), strict=True))


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_gives_an_empty_result(device, name):
    layer, inputs = make_layer(name, device), make_inputs(name, device)
    output = layer(*(tensor[:0].requires_grad_(tensor is inputs[0]) for tensor in inputs))
    output.sum().backward()
    assert output.shape == (0, *layer(*inputs).shape[1:])
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def mixture_with(**changes):
    parts = {"weights_": np.ones(2), "means_": np.ones((2, 3)), "covariances_": np.ones((2, 3))}
    return types.SimpleNamespace(**parts | changes)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.TopK(0), "k must be at least 1"),
        (lambda: nn.ContentSparsity(k_min=5, k_max=4), "k_max must be at least 5"),
        (lambda: nn.Rectification(torch.ones(3, 2), torch.ones(4)), r"bank_labels .* \[3\]"),
        (lambda: nn.RegionPool(2, mode="sum"), "mode must be"),
        (lambda: nn.RegionPool(2, 0), "spatial_scale must be"),
        (lambda: nn.SpatialPyramidPool(3), "levels must be a sequence"),
        (lambda: nn.SpatialPyramidPool(()), "levels must have"),
        (lambda: nn.SpatialPyramidPool()(torch.ones(2, 3)), "features must have shape"),
        (lambda: nn.FisherVector(4, 0), "n_components must be at least 1"),
        (lambda: nn.FisherVector(4, 2)(torch.ones(1, 5, 4, 4)), r"\[B, 4, H, W\] or \[B, N, 4\]"),
        (lambda: nn.FisherVector(4, 2)(torch.ones(1, 4, 2, 2), torch.ones(1)), "lengths need"),
        (lambda: nn.FisherVector(4, 9).fit(torch.ones(1, 8, 4)), "at least 9 descriptors"),
        (lambda: nn.FisherVector(1, 1).fit(torch.full((1, 2, 1), math.nan)), "is nan"),
        (lambda: nn.FisherVector.from_mixture(uf.GaussianMixture()), "must be a fitted"),
        (lambda: nn.FisherVector.from_mixture(mixture_with(covariance_type="tied")), "'diag'"),
        (lambda: nn.FisherVector.from_mixture(mixture_with(weights_=-np.ones(2))), "weights_"),
        (lambda: nn.FisherVector(4, 2).set_mixture(mixture_with()), r"means_ .* \[2, 4\]"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
