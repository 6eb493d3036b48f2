"""The one way from a file or an array to a network's input."""

from univfast.data.images.decoding import Decoded, decode, read_image, with_grey_range
from univfast.data.images.grey_range import GreyRange, Levels, fit_grey_range
from univfast.data.images.lists import grey_range_of, in_grey_range, list_images

__all__ = [
    "Decoded",
    "GreyRange",
    "Levels",
    "decode",
    "fit_grey_range",
    "grey_range_of",
    "in_grey_range",
    "list_images",
    "read_image",
    "with_grey_range",
]
