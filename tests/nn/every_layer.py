"""One small instance of each layer, with inputs of any batch size."""

import torch

from univfast import nn

CHANNELS = 6


class RegionScores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.ObjectCentricPool((1, 2))
        self.weight = torch.nn.Parameter(torch.randn(3, CHANNELS * 6))

    def forward(self, features, boxes):
        return self.pool.scores(features, boxes, self.weight)


class Pyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.MultiScaleRoIAlign(
            ["fine", "coarse"], 2, 2, canonical_scale=2, canonical_level=1
        )

    def forward(self, features, boxes):
        maps = {"fine": features, "coarse": features[:, :, ::2, ::2]}
        return self.pool(maps, [boxes[:, 1:]], [(5, 7)])


def _scores(batch):
    return [(2 * torch.randn(batch, 12)).softmax(1)]


def _maps(batch):
    return [torch.randn(batch, CHANNELS, 5, 7)]


def _padded_descriptors(batch):
    return [torch.randn(batch, 9, CHANNELS), torch.randint(4, 10, (batch,))]


def _maps_and_boxes(batch):
    count = 2 * batch + 5
    corners = (6 * torch.rand(count, 2, 2)).sort(1).values.flatten(1)
    return [*_maps(batch), torch.cat([torch.randint(batch, (count, 1)), corners], 1)]


def _overlapping(layer):
    """Gradients jump where a posterior is dropped, and are steep where a code is near zero."""
    with torch.no_grad():
        layer.means /= 4
    return layer


def _rectification():
    return nn.Rectification(*_scores(40), torch.randint(12, (40,)), k=5, bandwidth=0.5)


# name: (a maker of the layer, a maker of its inputs)
LAYERS = {
    "TopK": (lambda: nn.TopK(3), _scores),
    "ContentSparsity": (lambda: nn.ContentSparsity(2.0, 1, 8), _scores),
    "Rectification": (_rectification, _scores),
    "Rectification-keys": (_rectification, lambda batch: [*_scores(batch), *_scores(batch)]),
    "FisherVector": (lambda: _overlapping(nn.FisherVector(CHANNELS, 3)), _maps),
    "SuperCoding": (lambda: _overlapping(nn.SuperCoding(CHANNELS, 3)), _padded_descriptors),
    "CovariancePool": (lambda: nn.CovariancePool(CHANNELS, 4), _maps),
    "Covariances-padded": (lambda: nn.CovariancePool(center=True), _padded_descriptors),
    "RegionPool": (lambda: nn.RegionPool((2, 3), 0.9), _maps_and_boxes),
    "RegionPool-avg": (lambda: nn.RegionPool(2, mode="avg"), _maps),
    "RoIAlign": (lambda: nn.RoIAlign((2, 3), 0.9, aligned=True), _maps_and_boxes),
    "MultiScaleRoIAlign": (Pyramid, _maps_and_boxes),
    "SpatialPyramidPool": (nn.SpatialPyramidPool, _maps),
    "ObjectCentricPool": (nn.ObjectCentricPool, _maps_and_boxes),
    "ObjectCentricPool-scores": (RegionScores, _maps_and_boxes),
}


def make_layer(name, device):
    return LAYERS[name][0]().to(device)


def make_inputs(name, device, batch=3):
    return [tensor.to(device) for tensor in LAYERS[name][1](batch)]


def both_passes(layer, inputs):
    """The output, then the gradients of the first input and of the parameters."""
    lead = inputs[0].detach().requires_grad_()
    output = layer(lead, *inputs[1:])
    upstream = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    leaves = [lead, *layer.parameters()]
    return [output, *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]
