"""One small call of each op, for the rules that hold for all of them."""

import functools

import torch

from univfast import ops


def _scores():
    return [(4 * torch.randn(40, 700)).softmax(1)]


def _mixture():
    return [
        torch.randn(3, 150, 20),
        torch.full((40,), 1 / 40),
        torch.randn(40, 20),
        torch.rand(40, 20) + 0.5,
        torch.randint(1, 151, (3,)),
    ]


def _regions():
    corners = (15 * torch.rand(30, 2, 2)).sort(1).values.flatten(1)
    return [torch.randn(2, 10, 14, 17), torch.cat([torch.randint(2, (30, 1)), corners], 1)]


def _votes():
    return [torch.rand(20, 7), torch.randn(20, 12), torch.randn(600, 12), torch.randint(7, (600,))]


# name: (the op, with its settings; a maker of its arrays)
OPS = {
    "topk": (functools.partial(ops.topk, k=9), _scores),
    "topk down columns": (
        functools.partial(ops.topk, k=20, dim=0, largest=False),
        lambda: [torch.randn(300, 20)],
    ),
    "content_sparsity": (ops.content_sparsity, _scores),
    "gmm_statistics": (ops.gmm_statistics, _mixture),
    "fisher_vector": (ops.fisher_vector, _mixture),
    "super_coding": (ops.super_coding, _mixture),
    "mixture_encodings": (ops.mixture_encodings, _mixture),
    "region_pool": (functools.partial(ops.region_pool, output_size=3), _regions),
    "roi_align": (functools.partial(ops.roi_align, output_size=3), _regions),
    "background_pool": (ops.background_pool, _regions),
    "region_scores": (
        functools.partial(ops.region_scores, output_size=2),
        lambda: [*_regions(), torch.randn(4, 50)],
    ),
    "knn": (functools.partial(ops.knn, k=9), lambda: _votes()[1:3]),
    "knn by cosine": (functools.partial(ops.knn, k=9, metric="cosine"), lambda: _votes()[1:3]),
    "rectify": (ops.rectify, _votes),
    "rectify per row": (ops.rectify, lambda: [*_votes(), torch.randint(1, 30, (20,))]),
}


def example(name, device):
    op, make_arrays = OPS[name]
    return op, [array.to(device) for array in make_arrays()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
