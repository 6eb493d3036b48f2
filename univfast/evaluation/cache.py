"""Records on disk, named by a digest of everything that decides them.

Entries are never changed, only replaced whole by equal ones, so runs share a cache without locks.
"""

import os
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path

import univfast
from univfast.common.files import prepare_folder, write_atomically
from univfast.common.records import Record, digest

_LIBRARIES = ("univfast", "torch", "torchvision", "timm", "scikit-learn", "numpy", "pillow")


class Cache:
    """A key is anything that `digest` takes. The code and library versions are added to it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = prepare_folder(folder, "the cache")
        self._warned = False

    def get(self, key: object) -> Record | None:
        """Return the entry, or None if it is absent or damaged."""
        path = self._path(key)
        try:
            record = Record.from_bytes(path.read_bytes())
        except (OSError, ValueError):
            return None
        return record if record.notes.pop("entry", None) == path.stem else None

    def put(self, key: object, record: Record) -> Record:
        """Store the record if there is room, and return it."""
        path = self._path(key)
        entry = Record(record.arrays, {**record.notes, "entry": path.stem})
        try:  # No need to wait for the disk: after a power cut, the checksum tells.
            write_atomically({path: entry.to_bytes()}, sync=False)
        except OSError as error:
            if not self._warned:
                message = f"cannot add to the cache {self.folder}, and going on without: {error}"
                warnings.warn(message, stacklevel=2)
            self._warned = True
        return record

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest(_software(), key)}.safetensors"


@cache
def versions() -> dict[str, str]:
    """Of the libraries that can change a score."""
    return {library: version(library) for library in _LIBRARIES}


@cache
def _software() -> str:
    """With the package's own source, since a checkout changes while its version stays."""
    sources = sorted(Path(univfast.__file__).parent.rglob("*.py"))
    return digest(versions(), [source.read_bytes() for source in sources])
