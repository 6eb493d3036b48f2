"""The one way from a file or an array to a network's input."""

from univfast.data.images.decoding import Decoded, decode, read_image, with_grey_range
from univfast.data.images.grey_range import GreyRange, Levels, fit_grey_range

__all__ = [
    "Decoded",
    "GreyRange",
    "Levels",
    "decode",
    "fit_grey_range",
    "read_image",
    "with_grey_range",
]
