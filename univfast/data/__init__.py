"""Labelled image sets on disk, and the images in them."""

from univfast.data.images.decoding import ImageSource, read_bytes, read_image
from univfast.data.images.formats import MAX_PIXELS
from univfast.data.semantics.hierarchy import Hierarchy
from univfast.data.semantics.words import WordVectors
from univfast.data.tasks.loading import load_task
from univfast.data.tasks.task import Split, Task

__all__ = [
    "MAX_PIXELS",
    "Hierarchy",
    "ImageSource",
    "Split",
    "Task",
    "WordVectors",
    "load_task",
    "read_bytes",
    "read_image",
]
