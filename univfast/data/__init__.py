"""Labelled image sets on disk, and the images in them."""

from univfast.data.hierarchy import Hierarchy
from univfast.data.images import MAX_PIXELS, ImageSource, read_bytes, read_image
from univfast.data.loading import load_task
from univfast.data.tasks import Split, Task
from univfast.data.words import WordVectors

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
