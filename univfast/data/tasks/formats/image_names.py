"""Find the file that a table means by an image's name, which may lack its folder or extension."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from univfast.data.images.decoding import IMAGE_SUFFIXES
from univfast.data.tasks.examples import clean_name, roles_in
from univfast.data.tasks.formats.class_folders import find_images


class ImageFinder:
    """Looks anywhere under `images`, if given, and otherwise only where a name points."""

    def __init__(self, images: Path | None) -> None:
        self._images = images
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def start(self, name: str, folders: Sequence[Path], needed: bool) -> Path | None:
        """The folder from which a table's names start, going by its first; None for `images`.

        If that image is nowhere and not `needed`, it is left to be listed with all missing files.
        """
        if "://" in name:
            raise ValueError(f"{name} is an address: download the images, and list their files")
        if self._images and ((self._images / name).is_file() or self._under_images(name)):
            return None
        for folder in folders:
            if (folder / name).is_file() or self._beside(folder / name):
                return folder
        if self._images:
            return None
        for child in chain(folders[-1].glob("[!.]*/"), folders[-1].glob("[!.]*/[!.]*/")):
            if os.path.isfile(child / name):  # noqa: PTH113  # Path's raises in a locked folder.
                raise ValueError(f"{name} is in {child}: give the images' folder with --images")
        if needed:
            raise ValueError(
                f"the image must be bytes or a file's path, and {folders[0]} has no {name}: give "
                "the images' folder with --images"
            )
        return folders[0]

    def find(self, name: str, start: Path | None, role: str) -> Path:
        """Where `train/` and `test/` have an image of the same name, `role` decides."""
        if start and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES:  # noqa: PTH122
            return start / name  # Missing files are listed together, when images are checked.
        folder = start or self._images
        assert folder is not None
        if (file := folder / name).is_file():
            return file
        found = self._beside(file) if start else self._under_images(name)
        if len(found) > 1:
            found = [
                f for f in found if role in roles_in(f.parent.relative_to(folder.parent))
            ] or found
        if len(found) > 1:
            raise ValueError(f"{name} may be {found[0]} or {found[1]}: give more of its path")
        if not found:
            raise ValueError(f"no image {name} in {folder}: give the images' folder with --images")
        return found[0]

    def _beside(self, file: Path) -> list[Path]:
        if file.parent not in self._listings:
            files = (f for f in file.parent.glob("[!.]*") if f.suffix.lower() in IMAGE_SUFFIXES)
            self._listings[file.parent] = _by_endings(sorted(files), len(file.parts) - 1)
        return self._listings[file.parent].get(_key(file.name), [])

    def _under_images(self, name: str) -> list[Path]:
        assert self._images is not None
        # A path from another machine, or from further up, still passes through this folder.
        _, through, rest = _key(f"/{name}").rpartition(_key(f"/{self._images.name}/"))
        return self._index.get(_key(name.removeprefix("./"))) or (
            self._index.get(rest, []) if through else []
        )

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        assert self._images is not None
        return _by_endings(find_images(self._images), len(self._images.parts))


def _by_endings(files: Iterable[Path], depth: int) -> dict[str, list[Path]]:
    """The files by every ending of their paths below `depth`, with and without the extension."""
    index = defaultdict(list)
    for file in files:
        for first in range(depth, len(file.parts)):
            ending = _key("/".join(file.parts[first:]))
            index[ending].append(file)
            index[ending.rpartition(".")[0]].append(file)
    return index


def _key(name: str) -> str:
    return clean_name(name).casefold()
