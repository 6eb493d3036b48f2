"""Images that have no file of their own wait in one temporary file, and so take no memory."""

import io
import tempfile
import threading
import weakref
from dataclasses import dataclass


class Spool:
    """An unnamed file that lasts as long as any of its images."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, name: str, content: bytes) -> "SpooledImage":
        """Keep an encoded image, which messages will call `name`."""
        with self._lock:
            offset = self._file.seek(0, io.SEEK_END)
            self._file.write(content)
        return SpooledImage(name, self, offset, len(content))

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


@dataclass(frozen=True, slots=True)
class SpooledImage:
    name: str
    spool: Spool
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        return self.spool.read(self.offset, self.size)

    def __str__(self) -> str:
        return self.name
