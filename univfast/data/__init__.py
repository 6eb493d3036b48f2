"""Labelled image sets on disk, and the images in them."""

from univfast.data.images.decoding import ImageSource, read_image
from univfast.data.images.grey_range import GreyRange
from univfast.data.images.lists import grey_range_of, in_grey_range
from univfast.data.semantics.hierarchy import Hierarchy
from univfast.data.semantics.words import WordVectors
from univfast.data.tasks.loading import load_task
from univfast.data.tasks.task import Split, Task

__all__ = [
    "GreyRange",
    "Hierarchy",
    "ImageSource",
    "Split",
    "Task",
    "WordVectors",
    "grey_range_of",
    "in_grey_range",
    "load_task",
    "read_image",
]
