"""fisher_vector, and both encodings against one."""

import functools
from collections.abc import Iterator

import numpy as np
import skimage
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from benchmarks import vlfeat
from benchmarks.harness import Call, Case, torch_peers
from univfast import ops

# (images, descriptors per image, D, K, kind of descriptor)
SHAPES = {
    "cpu": [
        (64, 200, 64, 32, "DAISY"),
        (4, 5000, 64, 256, "DAISY"),
        (1, 20_000, 128, 1024, "DAISY"),
        (8, 2000, 80, 128, "Gaussian"),
    ],
    "cuda": [
        (4096, 200, 64, 32, "DAISY"),
        (128, 5000, 64, 256, "DAISY"),
        (16, 20_000, 128, 1024, "DAISY"),
        (256, 2000, 80, 128, "Gaussian"),
    ],
}
SINGLE_IMAGES = {
    "cpu": [(1, 200, 64, 32, "DAISY")],
    "cuda": [(1, 200, 64, 32, "DAISY"), (1, 20_000, 128, 1024, "DAISY")],
}
Mixture = tuple[Tensor, Tensor, Tensor]


@functools.cache
def daisy_descriptors() -> Tensor:
    """SIFT-like descriptors of real photographs, on their principal axes."""
    images = (skimage.data.camera(), skimage.data.gravel(), skimage.data.coins())
    grids = [skimage.feature.daisy(image, step=3, radius=8, rings=2) for image in images]
    x = torch.cat([torch.from_numpy(grid).flatten(0, 1).float() for grid in grids])
    x = (x - x.mean(0)) / x.std()
    return x @ torch.linalg.eigh(x.T @ x).eigenvectors.flip(1)


def moments(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, ...]:
    """The sums of g, g x and g x^2, by two matrix products."""
    powers = torch.cat([x, x * x], -1)
    offsets = weights.log() - (variances.log() + means * means / variances).sum(1) / 2
    slopes = torch.cat([means / variances, -0.5 / variances], 1)
    posteriors = torch.nn.functional.linear(powers, slopes, offsets).softmax(-1)
    # Subnormal posteriors would slow a CPU's second product several times over.
    if x.is_cpu:
        posteriors = torch.nn.functional.threshold(posteriors, 1e-12, 0, not slopes.requires_grad)
    return posteriors.sum(-2)[..., None], *(posteriors.mT @ powers).chunk(2, -1)


def torch_fisher_vector(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    n, first, second = moments(x, weights, means, variances)
    scale = (weights.rsqrt() / x.shape[1])[:, None]
    z1 = (first - n * means) * variances.rsqrt()
    z2 = (second - 2 * means * first + n * means * means) / variances
    code = torch.cat([z1 * scale, (z2 - n) * (scale / 2**0.5)], 1).flatten(1)
    return torch.nn.functional.normalize(code.sign() * code.abs().sqrt())


def _fit(x: Tensor, components: int) -> Mixture:
    weights = x.new_full((components,), 1 / components)
    means = x[torch.randperm(len(x))[:components]]
    variances = x.var(0).expand_as(means)
    floor = 0.01 * x.var(0)
    for _ in range(4):
        n, first, second = moments(x, weights, means, variances)
        n = n + 1e-3
        weights, means = n[:, 0] / n.sum(), first / n
        variances = (second / n - means * means).clamp(min=0) + floor
    return weights, means, variances


def _inputs(device: torch.device) -> Iterator[tuple[str, Tensor, Mixture, bool]]:
    for shape in SHAPES[device.type] + SINGLE_IMAGES[device.type]:
        images, count, dim, components, kind = shape
        if kind == "DAISY":
            pool = daisy_descriptors()[:, :dim].to(device)
            x, mixture = pool[torch.randint(len(pool), (images, count))], _fit(pool, components)
        else:
            x = torch.randn(images, count, dim, device=device)
            means = torch.randn(components, dim, device=device)
            mixture = (
                x.new_full((components,), 1 / components),
                means,
                torch.rand_like(means) + 0.5,
            )
        name = f"{images:,} x {count:,} {kind}, D {dim}, K {components}"
        yield name, x, mixture, shape in SHAPES[device.type]


def _cpu_peers(x: Tensor, mixture: Mixture) -> dict[str, Call]:
    weights, means, variances = (part.numpy() for part in mixture)
    arrays = weights, means, variances
    model = GaussianMixture(len(weights), covariance_type="diag")
    model.weights_, model.means_, model.covariances_ = weights, means, variances
    model.precisions_cholesky_ = 1 / np.sqrt(variances)
    peers: dict[str, Call] = {
        "scikit-image": lambda: [
            skimage.feature.fisher_vector(image, model, improved=True) for image in x.numpy()
        ]
    }
    if vlfeat.available():
        peers["VLFeat"] = lambda: [vlfeat.fisher_vector(image, *arrays) for image in x.numpy()]
    return peers


def _work(x: Tensor, means: Tensor, codes: int) -> tuple[int, int]:
    return x.nbytes + codes * 2 * len(x) * means.nbytes, 4 * x.numel() * len(means)


def fisher_vector(device: torch.device) -> Iterator[Case]:
    for shape, x, mixture, in_mean in _inputs(device):
        peers = torch_peers(torch_fisher_vector, x, *mixture)
        if x.is_cpu:
            peers |= _cpu_peers(x, mixture)
        ours = functools.partial(ops.fisher_vector, x, *mixture)
        yield Case(shape, ours, peers, *_work(x, mixture[1], 1), in_mean)


def both_encodings(device: torch.device) -> Iterator[Case]:
    for shape, x, mixture, in_mean in _inputs(device):
        peers: dict[str, Call] = {"one encoding": functools.partial(ops.fisher_vector, x, *mixture)}
        ours = functools.partial(ops.mixture_encodings, x, *mixture)
        yield Case(shape, ours, peers, *_work(x, mixture[1], 2), in_mean)
