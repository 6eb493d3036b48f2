"""From any of Pillow's 8-bit modes to sRGB."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from univfast.data.images.metadata import APPLIED_INFO


def from_bands(bands: NDArray[np.uint8]) -> Image.Image:
    """`[H, W, 1 to 4]` as grey or RGB, with alpha in a second or fourth band."""
    return Image.fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)


def to_rgb(image: Image.Image, profile: object = None) -> Image.Image:
    """Transparency shows white. An RGB image may come back itself."""
    if not image.has_transparency_data:
        shown = _to_srgb(image, profile)
        for key in APPLIED_INFO:  # Whoever reads it next must not turn or convert it again.
            shown.info.pop(key, None)
        return shown
    grey = image.mode in ("1", "L", "LA")
    image = image.convert("RGBA")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(_to_srgb(image.convert("L") if grey else image, profile), mask=image)
    return shown


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the colours are sRGB already, or the profile is unusable, which viewers ignore."""
    try:
        stored = ImageCms.getOpenProfile(io.BytesIO(profile))
        if (stored.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(stored, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, ValueError):
        return None
