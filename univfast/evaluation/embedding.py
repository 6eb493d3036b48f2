"""Write a model's features for any images, as a file that is also a task of ready features."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from univfast.common.checks import check_integer
from univfast.common.devices import PRECISIONS, choose_precision
from univfast.common.files import check_overwritable, write_atomically
from univfast.common.progress import Progress
from univfast.data.images import GreyRange, Levels, fit_grey_range, with_grey_range
from univfast.data.images.decoding import AnyImage, measure
from univfast.data.images.grey_range import nominal_grey_range
from univfast.data.images.reduced import ReducedImage, least_side
from univfast.data.images.unreadable import Attempt
from univfast.data.tasks.examples import SPLIT_NAMES, clean_name
from univfast.data.tasks.formats.ready_features import EMBEDDED
from univfast.evaluation.encoders import concatenate
from univfast.evaluation.plan.models import name_models
from univfast.evaluation.plan.settings import default_batch_size
from univfast.features import Backbone, load_backbone
from univfast.features.backbones.names import ModelName
from univfast.features.backbones.precision import tuned_if_faithful

_MAX_NAME_BYTES = 90_000_000  # The header of a safetensors file may have 100 MB.


@dataclass(frozen=True)
class Embedding:
    """A row of `features` for each of the `images` that could be read."""

    images: list[Path]
    features: NDArray[np.float32]
    errors: list[ValueError]


def check_destination(path: Path, images: Sequence[Path]) -> None:
    """Raise now, if `save_embedding` would."""
    if path.suffix != ".safetensors":
        raise ValueError(f"the name of a file of features must end in .safetensors, got {path}")
    if len(json.dumps(_names(images))) > _MAX_NAME_BYTES:
        raise ValueError(f"the names of {len(images)} images do not fit in one file: embed fewer")
    check_overwritable(path, "a file that embed wrote", _is_embedding)


def load_parts(model: str, size: int | None) -> list[Backbone]:
    """`size` is for those whose names give none."""
    ((_, sources),) = name_models(model)
    names = [str(source) for source in sources]
    if size is not None:
        names = [str(ModelName.at_size(name, check_integer("size", size, 1))) for name in names]
    return list(map(load_backbone, names))


def embed_files(
    images: Sequence[Path],
    backbones: Sequence[Backbone],
    span: Sequence[float] | None,
    precision: str,
    device: torch.device,
    progress: Progress,
) -> Embedding:
    """One backbone's pooled output as it is, or several at unit length, side by side.

    `span` is black and white in deep images.
    """
    grey_range = _grey_range(images, span)
    sources = [with_grey_range(image, grey_range) for image in images]
    errors: list[ValueError | None] = [None] * len(images)
    parts = []
    for backbone in backbones:
        progress.start(backbone.name, len(images))
        attempts = [Attempt(ReducedImage(i, least_side(backbone.preprocessing))) for i in sources]
        parts.append(_pooled(_tuned(backbone, precision, device), attempts, device, progress))
        errors = [old or new.error for old, new in zip(errors, attempts, strict=True)]
    features = parts[0] if len(parts) == 1 else concatenate([F.normalize(own) for own in parts])
    rows = [row for row, error in enumerate(errors) if error is None]
    features = features[rows] if len(rows) < len(images) else features
    if not features.isfinite().all():
        raise ValueError(f"{'+'.join(b.name for b in backbones)} gives NaN or infinite features")
    return Embedding([images[row] for row in rows], features.numpy(), [*filter(None, errors)])


def save_embedding(embedding: Embedding, model: str, path: Path) -> None:
    """The names go in the metadata, since a task takes every other array for features."""
    arrays: dict[str, NDArray] = {"features": embedding.features}
    metadata = {"format": EMBEDDED, "model": clean_name(model), "images": _names(embedding.images)}
    if folders := _class_folders(embedding.images):
        classes, labels = np.unique_inverse(folders)
        arrays["labels"], metadata["classes"] = labels, json.dumps(classes.tolist())
    write_atomically({path: safetensors.numpy.save(arrays, metadata)})


def _class_folders(images: Sequence[Path]) -> list[str]:
    """Each image's folder within the one that holds all, as a task reads them, if all have one."""
    parents = [Path(os.path.abspath(image)).parent for image in images]  # noqa: PTH100
    root = os.path.commonpath(parents)
    below = [parent.relative_to(root).parts for parent in parents]
    if any(len(parts) > 1 and parts[0].lower() in SPLIT_NAMES for parts in below):
        message = f"no labels are written, since one file would lose the splits of {root}"
        warnings.warn(f"{message}: embed each split alone", stacklevel=2)
        return []
    return [clean_name(parts[0]) for parts in below] if all(below) else []


def _names(images: Sequence[Path]) -> str:
    return json.dumps(list(map(str, images)))


def _is_embedding(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == EMBEDDED
    except safetensors.SafetensorError:
        return False


def _tuned(backbone: Backbone, precision: str, device: torch.device) -> Backbone:
    chosen = choose_precision(precision, device)
    if (precision, chosen) == ("auto", "bfloat16"):
        return tuned_if_faithful(backbone, device) or backbone.for_inference(torch.float32)
    return backbone.for_inference(PRECISIONS[chosen])


def _pooled(
    backbone: Backbone, images: Sequence[AnyImage], device: torch.device, progress: Progress
) -> Tensor:
    rows = []
    with backbone.frozen_on(device):
        for outputs in backbone.stream(images, default_batch_size(device), device):
            rows.append(outputs.pooled.to("cpu", copy=True))  # A view would keep all the tokens.
            progress.advance(len(rows[-1]))
    return torch.cat(rows)


def _grey_range(images: Sequence[Path], span: Sequence[float] | None) -> GreyRange:
    """It is never fitted to these images, since the next call's features must match."""
    levels = [own for image in images if (own := _levels(image))]
    if span:
        return GreyRange.from_json({own["type"]: span for own in levels})
    try:
        return nominal_grey_range(levels)
    except ValueError as error:
        (_, black, white), *_ = (fit_grey_range(levels) or GreyRange()).spans
        raise ValueError(
            "the images have more than 8 bits, and use little of their range: give black and "
            f"white, such as --grey-range {black:g} {white:g}, and the same for others like them"
        ) from error


def _levels(image: Path) -> Levels | None:
    try:
        return measure(image)
    except ValueError:  # It is reported when it is read.
        return None
