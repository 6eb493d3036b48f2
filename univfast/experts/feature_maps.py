"""Feature maps whose cells tile a whole image, so that boxes can be laid on them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from univfast.common.arrays import Array
from univfast.features import Backbone, llc_codes, multiscale_sift
from univfast.ops.clustering.kmeans import kmeans

CELL = 16  # pixels
_SIFT_STEP = 6
_SAMPLES_PER_WORD, _KMEANS_ITERATIONS = 50, 10


def resized(image: Image.Image, side: int) -> Image.Image:
    """With a long side of about `side`, and a whole number of cells each way."""
    cells = side / CELL / max(image.size)
    width, height = (CELL * max(2, round(length * cells)) for length in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def learn_codebook(images: Iterable[Image.Image], count: int, words: int, seed: int) -> Array:
    """k-means words [words, 128] of SIFT descriptors, drawn evenly from the `count` images."""
    generator, share = np.random.default_rng(seed), -(-words * _SAMPLES_PER_WORD // count)
    sample = np.concatenate([generator.permutation(_sift(image)[0])[:share] for image in images])
    if len(sample) < words:
        raise ValueError(f"n_words is {words}, but the images give only {len(sample)} descriptors")
    rows = torch.from_numpy(sample)
    return (
        kmeans(rows, words, seed, init="random", max_iter=_KMEANS_ITERATIONS).means.float().numpy()
    )


def llc_map(image: Image.Image, codebook: Array) -> Tensor:
    """[words, H, W]: each word's largest LLC weight, or 0, among the descriptors of a cell."""
    descriptors, centers = map(torch.from_numpy, _sift(image))
    weights, words = llc_codes(descriptors, torch.from_numpy(codebook))
    (x, y), columns = (centers // CELL).long().T, image.width // CELL
    places = (y * columns + x)[:, None] * len(codebook) + words
    cells = weights.new_zeros((image.height // CELL, columns, len(codebook)))
    cells.view(-1).scatter_reduce_(0, places.flatten(), weights.flatten(), "amax")
    return cells.permute(2, 0, 1)


def backbone_maps(images: Iterable[Image.Image], backbone: Backbone) -> Iterator[Tensor]:
    """The backbone's map [C, H, W] of each image, uncropped."""
    settings, cpu = backbone.preprocessing, torch.device("cpu")
    if backbone.map_layer is None:
        raise ValueError(f"{backbone.name} has no feature map to lay boxes on")
    # Transformers take one size only. Their map still tiles the image, which is squashed to that.
    fixed = backbone.map_layer.layout != "NCHW"
    backbone = backbone.for_inference(torch.float32)
    squashing = replace(settings, crop_pct=1.0, crop_mode="squash", interpolation="bicubic")
    for image in images:
        pixels = settings.normalize([squashing.decode(image) if fixed else np.asarray(image)], cpu)
        with backbone.frozen_on(cpu):  # not around the yield: the caller may need gradients
            maps: Array = backbone(pixels).map
        yield maps[0]


def _sift(image: Image.Image) -> tuple[Array, Array]:
    return multiscale_sift(np.array(image.convert("L")), step=_SIFT_STEP)
