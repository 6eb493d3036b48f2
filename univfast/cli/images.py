"""The images that a command is given, and what it says of those that it cannot read."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from univfast.cli.messages import tell


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="a file, or a folder of them"
    )


def image_files(paths: Sequence[Path]) -> list[Path]:
    from univfast.data.tasks.formats.class_folders import find_images

    images = [image for path in paths for image in (find_images(path) if path.is_dir() else [path])]
    if not images:
        raise ValueError(f"there is no image in {', '.join(map(str, paths))}")
    return images


def report_unreadable(errors: Sequence[ValueError], images: int) -> None:
    """Name each, and fail. Call it once the other images' results are out."""
    if len(errors) == images == 1:
        raise errors[0]
    for error in errors:
        tell("error", error)
    if errors:
        raise ValueError(f"{len(errors)} of {images} images could not be read, and are left out")
