"""Images that have no file of their own wait in one temporary file, and so take no memory."""

import io
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import IO, Any


class Spool:
    """An unnamed file that lasts as long as any of its images. Child processes can read it."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, name: str, content: bytes) -> "SpooledImage":
        """Keep an encoded image, which messages will call `name`."""
        with self._lock:
            offset = self._file.seek(0, io.SEEK_END)
            self._file.write(content)
            self._file.flush()
        return SpooledImage(name, self, offset, len(content))

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)  # Processes share the file's position.


def _send(spool: Spool) -> tuple[Any, ...]:
    """For a child that is not forked, and so inherits no open file."""
    return _receive, (DupFd(spool._file.fileno()),)


def _receive(descriptor: Any) -> Spool:
    return Spool(os.fdopen(descriptor.detach(), "rb"))


ForkingPickler.register(Spool, _send)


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
