"""Records on disk, named by a digest of everything that decides them.

Entries are never changed, only replaced whole by equal ones, so runs share a cache without locks.
"""

import errno
import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import univfast
from univfast.common.files import prepare_folder, write_atomically
from univfast.common.records import Record, digest

_LIBRARIES = "univfast torch torchvision timm scikit-learn numpy pillow tifffile imagecodecs"
_SPARE_BYTES = 64 * 2**20  # Of the disk, for everything else on it.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Cache:
    """A key is anything that `digest` takes. The code and library versions are added to it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = prepare_folder(folder, "the cache")
        self._warned = False

    def get(self, key: object) -> Record | None:
        """Return the entry, or None if it is absent or damaged."""
        return _read(self._path(key))

    def put(self, key: object, record: Record) -> Record:
        """Store the record if there is room, and return it."""
        path = self._path(key)
        entry = Record(record.arrays, {**record.notes, "entry": path.stem}).to_bytes()
        try:
            if shutil.disk_usage(self.folder).free < len(entry) + _SPARE_BYTES:
                raise OSError("its disk is nearly full")
            # No need to wait for the disk: after a power cut, the checksum tells.
            write_atomically({path: entry}, sync=False)
        except OSError as error:
            if not self._warned:
                message = f"cannot add to the cache {self.folder}, and going on without: {error}"
                warnings.warn(message, stacklevel=2)
            self._warned = True
        return record

    def yield_room(self, folder: Path, write: Callable[[], object]) -> None:
        """Call `write`, and again with ever fewer entries for as long as `folder` has no room."""
        wanted = _SPARE_BYTES
        while True:
            try:
                write()
            except OSError as error:
                if error.errno not in _NO_ROOM or not self._evict(wanted, folder):
                    raise
                wanted *= 2
            else:
                return

    def _evict(self, wanted: int, folder: Path) -> int:
        """Delete the oldest entries, if they share the folder's disk. Return the bytes freed."""
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if nearest.stat().st_dev != self.folder.stat().st_dev:
            return 0
        entries, freed = [], 0
        for path in self.folder.glob("*.safetensors"):
            with suppress(OSError):  # Another run may be evicting too.
                entries.append((path.stat().st_mtime, path.stat().st_size, path))
        for _, size, path in sorted(entries):
            if freed < wanted and _read(path):
                path.unlink(missing_ok=True)
                freed += size
        return freed

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest(_software(), key)}.safetensors"


def _read(path: Path) -> Record | None:
    try:
        record = Record.from_bytes(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if record.notes.pop("entry", None) == path.stem else None


@cache
def versions() -> dict[str, str]:
    """Of the libraries that can change a score."""
    return {library: version(library) for library in _LIBRARIES.split()}


@cache
def _software() -> str:
    """With our own code and kernels, since a checkout changes while its version stays."""
    sources = sorted(Path(univfast.__file__).parent.rglob("*.py"))
    if (kernels := find_spec("univfast._C")) and kernels.origin:
        sources.append(Path(kernels.origin))
    return digest(versions(), [source.read_bytes() for source in sources])
