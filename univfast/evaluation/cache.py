"""Records on disk, named by a digest of everything that decides them.

Entries are never changed, only replaced whole by equal ones, so runs share a cache without locks,
on a network file system too. That rules out SQLite and LMDB. Images' rows are kept some hundreds
to a file, beside their digests.
"""

import errno
import json
import os
import re
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import gettempdir, mkdtemp

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

import univfast
from univfast.common.files import prepare_folder, write_atomically
from univfast.common.records import Record, digest

DEFAULT_GIGABYTES = 20
DIGEST = np.dtype("S32")

_LIBRARIES = "univfast torch torchvision timm scikit-learn numpy pillow tifffile imagecodecs"
_ENTRY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?\.safetensors")
_SPARE_BYTES = 64 * 2**20  # Of the disk, for everything else on it.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Cache:
    """A key is anything that `digest` takes. The code and library versions are added to it.

    A folder that cannot be written to is only read. What is new then waits in a temporary one,
    since a run asks for some rows twice.
    """

    def __init__(
        self, folder: str | os.PathLike[str], gigabytes: float = DEFAULT_GIGABYTES
    ) -> None:
        if not gigabytes >= 0:
            raise ValueError(f"the cache's size must be at least 0, got {gigabytes}")
        self.folder, self._limit = Path(folder), gigabytes * 1e9
        self._warned, self._untrimmed_bytes = False, 0
        self._refusal: OSError | None = None
        try:
            prepare_folder(folder, "the cache")
        except OSError as error:
            if not (self.folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
                raise
            self._refusal = error
        self._added = Path(mkdtemp(prefix="univfast-")) if self._refusal else self.folder
        if self._refusal:
            weakref.finalize(self, shutil.rmtree, self._added, ignore_errors=True)

    @property
    def scratch_folder(self) -> Path:
        """For large unnamed files. The folder for temporary ones is often in memory."""
        return Path(gettempdir()) if self._refusal else self.folder

    def get(self, key: object) -> Record | None:
        """Return the entry, or None if it is absent or damaged."""
        return _read(self.folder / f"{_name(key)}.safetensors")

    def put(self, key: object, record: Record) -> Record:
        """Store the record if there is room, and return it."""
        self._write(_name(key), record)
        return record

    def get_rows(
        self, key: object, digests: NDArray, wanted: NDArray[np.bool_] | None = None
    ) -> Iterator[Record]:
        """Yield `values` for the sorted `digests`, and their `places`.

        That is one row for each that is `wanted`, or else all the rows that they have.
        """
        left = np.ones(len(digests), bool) if wanted is None else wanted.copy()
        for path, own in self._row_entries(key) if left.any() else ():
            places = np.searchsorted(digests, own).clip(max=len(digests) - 1)
            hits = (digests[places] == own) & left[places]
            if hits.any() and (record := _read(path)):
                left[places[hits]] = wanted is None
                yield Record({"places": places[hits], "values": record.arrays["values"][hits]})
                if not left.any():
                    return

    def row_digests(self, key: object) -> NDArray:
        """Those that have a row, unless it turns out damaged. They are sorted."""
        return np.sort(
            np.concatenate([np.empty(0, DIGEST), *dict(self._row_entries(key)).values()])
        )

    def put_rows(self, key: object, digests: NDArray, values: NDArray) -> None:
        record = Record({"digests": digests.view(np.uint8), "values": values})
        self._write(f"{_name(key)}-{record.checksum()}", record)

    def trim(self) -> None:
        """Delete what was used longest ago, until the rest is within the limit."""
        self._untrimmed_bytes = 0
        self._evict(cache_bytes(self.folder) - self._limit)

    def yield_room(self, folder: Path, write: Callable[[], object]) -> None:
        """Call `write`, and again with ever fewer entries for as long as `folder` has no room."""
        wanted = _SPARE_BYTES
        while True:
            try:
                write()
            except OSError as error:
                if not (error.errno in _NO_ROOM and self._shares_disk(folder)):
                    raise
                if not self._evict(wanted):
                    raise
                wanted *= 2
            else:
                return

    def _row_entries(self, key: object) -> Iterator[tuple[Path, NDArray]]:
        pattern = f"{_name(key)}-*.safetensors"
        for path in sorted(p for own in {self.folder, self._added} for p in own.glob(pattern)):
            if (own := _stored_digests(path)) is not None:
                yield path, np.frombuffer(own.tobytes(), DIGEST, own.nbytes // DIGEST.itemsize)

    def _write(self, name: str, record: Record) -> None:
        if self._refusal:
            self._warn(f"{self._refusal}; it is only read")
        entry = Record(record.arrays, {**record.notes, "entry": name}).to_bytes()
        try:
            if shutil.disk_usage(self._added).free < len(entry) + _SPARE_BYTES:
                raise OSError("its disk is nearly full")
            # No need to wait for the disk: after a power cut, the checksum tells.
            write_atomically({self._added / f"{name}.safetensors": entry}, sync=False)
        except OSError as error:
            self._warn(f"cannot add to the cache {self.folder}, and going on without: {error}")
        self._untrimmed_bytes += len(entry)
        if self._untrimmed_bytes > self._limit / 16:
            self.trim()

    def _warn(self, message: str) -> None:
        if not self._warned:
            warnings.warn(message, stacklevel=4)
        self._warned = True

    def _shares_disk(self, folder: Path) -> bool:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        return nearest.stat().st_dev == self.folder.stat().st_dev

    def _evict(self, wanted: float) -> int:
        """Return the bytes freed."""
        freed = 0
        for _, size, path in (
            sorted(_entries(self.folder)) if wanted > 0 and not self._refusal else []
        ):
            if freed < wanted and not _is_someone_elses(path):
                with suppress(OSError):  # It may be another user's, or gone already.
                    path.unlink()
                    freed += size
        return freed


def cache_bytes(folder: Path) -> int:
    return sum(size for _, size, _ in _entries(folder))


def _entries(folder: Path) -> Iterator[tuple[int, int, Path]]:
    """The time of last use, the size and the path."""
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # Another run may be evicting.
            if _ENTRY.fullmatch(path.name):
                status = path.stat()
                yield status.st_mtime_ns, status.st_size, path


def _read(path: Path) -> Record | None:
    try:
        record = Record.from_bytes(path.read_bytes())
    except (OSError, ValueError):
        return None
    with suppress(OSError):  # Access times are mostly turned off.
        os.utime(path)
    return record if record.notes.pop("entry", None) == path.stem else None


def _stored_digests(path: Path) -> NDArray | None:
    """Without reading the rows, and so unchecked."""
    with suppress(OSError, SafetensorError, TypeError), safe_open(path, "numpy") as file:
        return file.get_tensor("digests")
    return None


def _is_someone_elses(path: Path) -> bool:
    """Other files are named by a digest too, such as a results folder's. A damaged one may go."""
    try:
        with safe_open(path, "numpy") as file:
            if "header" not in file.keys():  # noqa: SIM118
                return True
            return "entry" not in json.loads(file.get_tensor("header").tobytes())["notes"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return False


def _name(key: object) -> str:
    return digest(_software(), key)


@cache
def versions() -> dict[str, str]:
    """Of the libraries that can change a score."""
    return {library: version(library) for library in _LIBRARIES.split()}


@cache
def _software() -> str:
    """With our own code and kernels, since a checkout changes while its version stays."""
    sources = sorted(Path(univfast.__file__).parent.rglob("*.py"))
    if (kernels := find_spec("univfast._C")) and kernels.origin:
        sources += sorted(Path(kernels.origin).parent.glob("_C*.so"))  # One for each ISA too.
    return digest(versions(), [source.read_bytes() for source in sources])
