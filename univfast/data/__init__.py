"""Labelled image sets on disk, and the images in them."""

from univfast.data.images import MAX_PIXELS, ImageSource, read_bytes, read_image
from univfast.data.loading import load_task
from univfast.data.tasks import Split, Task

__all__ = ["MAX_PIXELS", "ImageSource", "Split", "Task", "load_task", "read_bytes", "read_image"]
