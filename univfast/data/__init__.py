"""Labelled image sets on disk, and the images in them."""

from univfast.data.images import MAX_PIXELS, check_image, read_image
from univfast.data.tasks import Split, Task, load_task

__all__ = ["MAX_PIXELS", "Split", "Task", "check_image", "load_task", "read_image"]
