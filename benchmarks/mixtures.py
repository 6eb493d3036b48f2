"""fisher_vector, and both encodings against one."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import skimage
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from benchmarks import vlfeat
from benchmarks.harness import Call, Case, torch_peers
from benchmarks.serial_blas import map_with_serial_blas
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
# The same with an element type, on the CPU. Under "flat" mixtures no posterior can be dropped.
AWKWARD = [
    (8, 2000, 64, 32, "flat", "float32"),
    (4, 2000, 128, 256, "flat", "float32"),
    (8, 2000, 64, 1, "Gaussian", "float32"),
    (8, 2000, 64, 8, "Gaussian", "float32"),
    (8, 2000, 8, 64, "Gaussian", "float32"),
    (8, 196, 512, 32, "Gaussian", "float32"),
    (1, 10, 64, 32, "DAISY", "float32"),
    (64, 10, 64, 256, "DAISY", "float32"),
    (1, 200_000, 64, 32, "DAISY", "float32"),
    (4, 5000, 64, 256, "DAISY", "float16"),
    (4, 5000, 64, 256, "DAISY", "float64"),
]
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


def _numpy_fisher_vector(
    x: np.ndarray, weights: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    offsets = (np.log(weights) - (np.log(variances) + means * means / variances).sum(1) / 2)[
        :, None
    ]
    slopes = np.concatenate([means / variances, -0.5 / variances], 1)

    def sums(part: np.ndarray) -> np.ndarray:
        """Of g x, g x^2 and g, in pieces that fit the cache, with descriptors along the rows."""
        total = np.zeros((len(part), len(weights), 2 * part.shape[2] + 1), x.dtype)
        length = max(512, (1 << 17) // len(weights))
        images = max(1, length // part.shape[1])
        for first, start in itertools.product(
            range(0, len(part), images), range(0, part.shape[1], length)
        ):
            piece = part[first : first + images, start : start + length]
            powers = np.concatenate([piece, piece * piece], -1)
            g = slopes @ powers.mT
            g += offsets
            g -= g.max(1, keepdims=True)
            np.exp(np.maximum(g, -28, out=g), out=g)
            g /= g.sum(1, keepdims=True)
            total[first : first + images, :, :-1] += g @ powers
            total[first : first + images, :, -1] += g.sum(2)
        return total

    parts = map_with_serial_blas(sums, x, axis=int(len(x) == 1))
    total = sum(parts) if len(x) == 1 else np.concatenate(parts)
    first, second, n = np.split(total, [x.shape[2], 2 * x.shape[2]], -1)
    scale = (weights**-0.5 / x.shape[1])[:, None]
    z1 = (first - n * means) * variances**-0.5
    z2 = (second - 2 * means * first + n * means * means) / variances
    code = np.concatenate([z1 * scale, (z2 - n) * (scale / 2**0.5)], 1).reshape(len(x), -1)
    sizes = np.abs(code)
    return np.copysign(np.sqrt(sizes / sizes.sum(1, keepdims=True)), code)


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
    usual = [(*shape, "float32") for shape in SHAPES[device.type] + SINGLE_IMAGES[device.type]]
    for place, shape in enumerate(usual + (AWKWARD if device.type == "cpu" else [])):
        images, count, dim, components, kind, dtype = shape
        if kind == "DAISY":
            pool = daisy_descriptors()[:, :dim].to(device)
            x, mixture = pool[torch.randint(len(pool), (images, count))], _fit(pool, components)
        else:
            x = torch.randn(images, count, dim, device=device)
            spread = 0.05 if kind == "flat" else 1
            means = spread * torch.randn(components, dim, device=device)
            mixture = (
                x.new_full((components,), 1 / components),
                means,
                spread * (torch.rand_like(means) - 0.5) + 1,
            )
        name = f"{images:,} x {count:,} {kind}, D {dim}, K {components}"
        if dtype != "float32":
            name, x = f"{name}, {dtype}", x.to(getattr(torch, dtype))
        if dtype == "float64":
            mixture = (mixture[0].double(), mixture[1].double(), mixture[2].double())
        yield name, x, mixture, place < len(SHAPES[device.type])


def _cpu_peers(x: Tensor, mixture: Mixture) -> dict[str, Call]:
    weights, means, variances = (part.numpy() for part in mixture)
    arrays = weights, means, variances
    model = GaussianMixture(len(weights), covariance_type="diag")
    model.weights_, model.means_, model.covariances_ = weights, means, variances
    model.precisions_cholesky_ = 1 / np.sqrt(variances)
    peers: dict[str, Call] = {
        "scikit-image": lambda: [
            skimage.feature.fisher_vector(image, model, improved=True) for image in x.numpy()
        ],
        "numpy": functools.partial(_numpy_fisher_vector, x.numpy(), *arrays),
    }
    if vlfeat.available() and x.dtype == torch.float32:
        peers["VLFeat"] = lambda: [vlfeat.fisher_vector(image, *arrays) for image in x.numpy()]
    return peers


def _work(x: Tensor, means: Tensor, codes: int) -> tuple[int, int]:
    return x.nbytes + codes * 2 * len(x) * means.nbytes, 4 * x.numel() * len(means)


def fisher_vector(device: torch.device) -> Iterator[Case]:
    for shape, x, mixture, in_mean in _inputs(device):
        wide = x.to(mixture[0].dtype)  # on a CPU the peers are faster so than in 16 bits
        peers = torch_peers(torch_fisher_vector, wide, *mixture)
        if x.is_cpu:
            peers |= _cpu_peers(wide, mixture)
        ours = functools.partial(ops.fisher_vector, x, *mixture)
        yield Case(shape, ours, peers, *_work(x, mixture[1], 1), in_mean, screened=True)


def both_encodings(device: torch.device) -> Iterator[Case]:
    for shape, x, mixture, in_mean in _inputs(device):
        peers: dict[str, Call] = {"one encoding": functools.partial(ops.fisher_vector, x, *mixture)}
        ours = functools.partial(ops.mixture_encodings, x, *mixture)
        yield Case(shape, ours, peers, *_work(x, mixture[1], 2), in_mean, screened=True)
