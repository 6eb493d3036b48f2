"""The sizes of image that are refused, before any memory is taken for their pixels."""

from PIL import Image

MAX_PIXELS = 80_000_000
# Backbones enlarge the short side to some hundred pixels, which makes a thin strip enormous.
MAX_ASPECT_RATIO = 500


def check_size(width: int, height: int, bands: int = 1) -> None:
    if width * height * max(bands, 4) > 4 * MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"{width} x {height} is over the aspect ratio limit of {MAX_ASPECT_RATIO}")
