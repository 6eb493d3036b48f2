"""Dense SIFT, and the whole way from an image to its Fisher vector, against VLFeat.

VLFeat's SIFT uses one thread, so it gets a batch's images on as many threads as we have. Its
times include copying the descriptors out of its filter, as its own MATLAB interface does.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import skimage
import torch
from torch import Tensor

import univfast as uf
from benchmarks import vlfeat
from benchmarks.harness import Call, Case, on_all_threads
from univfast import features, ops

PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")
BATCHES = ((16, 128, 128), (4, 375, 500))  # (images, height, width)
SINGLE_IMAGE = (1, 480, 640)
DIMENSION, COMPONENTS = 64, (64, 256)


def _photos(device: torch.device) -> Iterator[tuple[str, Tensor, bool]]:
    if device.type != "cpu":
        return
    greys = [skimage.color.rgb2gray(getattr(skimage.data, name)()) for name in PHOTOS]
    for count, *size in (*BATCHES, SINGLE_IMAGE):
        photos = np.stack([skimage.transform.resize(grey, size) for grey in greys])
        batch = torch.from_numpy(photos).float()[torch.arange(count) % len(photos)]
        yield f"{count} x {size[1]} x {size[0]}", batch, count > 1


def _peers(function: Callable[[np.ndarray], object], photos: Tensor) -> dict[str, Call]:
    if not vlfeat.available():
        return {}
    call = on_all_threads(function, photos.numpy())
    return {"VLFeat": call if len(photos) == 1 else vlfeat.one_thread()(call)}


def dense_sift(device: torch.device) -> Iterator[Case]:
    settings: dict[str, tuple[Callable, Callable]] = {
        "bin 4, Gaussian window": (features.dense_sift, lambda grey: vlfeat.dense_sift(grey, 4, 4)),
        "bin 4, flat window": (
            functools.partial(features.dense_sift, flat_window=True),
            lambda grey: vlfeat.dense_sift(grey, 4, 4, flat_window=True),
        ),
        "4 scales": (features.multiscale_sift, vlfeat.phow),
    }
    for shape, photos, in_mean in _photos(device):
        for name, (ours, theirs) in settings.items():
            moved = photos.nbytes + ours(photos)[0].nbytes
            call = functools.partial(ours, photos)
            yield Case(f"{shape}, {name}", call, _peers(theirs, photos), moved, in_mean=in_mean)


def image_to_fisher(device: torch.device) -> Iterator[Case]:
    for shape, photos, in_mean in _photos(device):
        descriptors = features.multiscale_sift(photos)[0].flatten(0, 1)
        sample = descriptors[torch.randperm(len(descriptors))[:20_000]]
        mean, axes = features.fit_pca(sample, DIMENSION)
        shift = -mean @ axes
        for components in COMPONENTS:
            encoder = uf.MixtureEncoder(components, max_iter=10, random_state=0)
            fitted = encoder.fit([(sample - mean) @ axes]).mixture_
            arrays = fitted.weights_, fitted.means_, fitted.covariances_
            weights, means, variances = map(torch.from_numpy, arrays)

            def project(rows: Tensor) -> Tensor:  # VLFeat has no PCA, so both sides use torch's.
                return torch.nn.functional.linear(rows, axes.T, shift)

            def ours() -> Tensor:
                rows = project(features.multiscale_sift(photos)[0])
                return ops.fisher_vector(rows, weights, means, variances)

            def theirs(grey: np.ndarray) -> np.ndarray:
                rows = project(torch.from_numpy(vlfeat.phow(grey)[0]))
                return vlfeat.fisher_vector(rows.numpy(), *arrays)

            flops = 2 * len(descriptors) * DIMENSION * (descriptors.shape[1] + 2 * components)
            name = f"{shape}, 4 scales, D {DIMENSION}, K {components}"
            yield Case(name, ours, _peers(theirs, photos), photos.nbytes, flops, in_mean)
