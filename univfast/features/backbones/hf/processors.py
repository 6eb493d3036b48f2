"""A model's image processor as a `Preprocessing`, which is checked against it on a test image."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image

from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones.hf.files import processor_file
from univfast.features.backbones.hf.networks import own_side

_WARPED_FROM = 384  # ConvNeXt's processor, which ResNet uses too, does not crop such inputs.
_MOST_MEAN_ERROR = 2 / 255  # Pillow and torchvision round differently.


def load_preprocessing(source: str) -> Preprocessing:
    """That of a folder, or of a model on the Hub."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(
        processor_file(source).parent, trust_remote_code=False, local_files_only=True
    )
    preprocessing = Preprocessing(**_framing(processor), **_statistics(processor))
    blocks = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(blocks).resize((640, 480), Image.Resampling.BILINEAR)
    theirs = preprocessing.as_pixels(processor(image, return_tensors="pt")["pixel_values"][0])
    ours = torch.from_numpy(preprocessing.decode(image)).permute(2, 0, 1) / 255
    if theirs.shape != ours.shape or (theirs - ours).abs().mean() > _MOST_MEAN_ERROR:
        raise _unusual(processor)
    return preprocessing


def preprocessing_of(network: Any) -> Preprocessing:
    """That of the place which a network was loaded from, or else ImageNet's at its own size."""
    if source := network.config.name_or_path:
        try:
            return load_preprocessing(source)
        except (OSError, ValueError) as error:
            warnings.warn(
                f"using ImageNet's preprocessing for {source}, since its own is unknown ({error}); "
                "uf.features.Backbone takes another",
                stacklevel=2,
            )
    side = own_side(network)
    return Preprocessing(input_size=(3, side, side)) if side else Preprocessing()


def _framing(processor: Any) -> dict[str, Any]:
    size = dict(processor.size or {}) if processor.do_resize else {}
    short = size.get("shortest_edge")
    if not short and not size.get("height"):
        raise _unusual(processor)
    kept = (short, short) if short else (size["height"], size["width"])
    resized, mode = kept[0], "center_floor" if short else "squash"
    if getattr(processor, "do_center_crop", False):
        kept = processor.crop_size["height"], processor.crop_size["width"]
    elif short and getattr(processor, "crop_pct", None):
        resized, mode = (
            (int(short / processor.crop_pct), mode) if short < _WARPED_FROM else (short, "squash")
        )
    share = kept[0] / resized
    return {
        "input_size": (3, *kept),
        # The size to resize to is worked out from it again, and rounded down.
        "crop_pct": share if kept[0] / share >= resized else math.nextafter(share, 0),
        "crop_mode": mode,
        "interpolation": Image.Resampling(processor.resample).name.lower(),
    }


def _statistics(processor: Any) -> dict[str, Any]:
    normalizes = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalizes else (0, 1)
    white = round(255 * processor.rescale_factor, 12) if processor.do_rescale else 255
    return {
        name: tuple((np.broadcast_to(values, 3) / white).tolist())
        for name, values in {"mean": mean, "std": std}.items()
    }


def _unusual(processor: Any) -> ValueError:
    return ValueError(
        f"its {type(processor).__name__} does more than resize, crop and normalise to one size: "
        "in Python, give uf.features.Backbone the module and a Preprocessing"
    )
