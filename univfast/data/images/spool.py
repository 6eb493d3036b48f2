"""Images that have no file of their own wait in one temporary file, and so take no memory."""

import errno
import math
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import IO, Any


class Spool:
    """An unnamed file that lasts as long as any of its images. Child processes can read it.

    Args:
        file: By default a new one, in the folder for temporary files.
        room: The most bytes that it takes.
    """

    def __init__(self, file: IO[bytes] | None = None, room: float = math.inf) -> None:
        self._file = file or tempfile.TemporaryFile()  # noqa: SIM115
        self._room, self._end, self._lock = room, 0, threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, name: str, content: bytes) -> "SpooledImage":
        """Keep an image, which messages will call `name`. Raises OSError if there is no room."""
        with self._lock:
            if (offset := self._end) + len(content) > self._room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._end += len(content)
        done = 0
        while done < len(content):
            done += os.pwrite(self._file.fileno(), content[done:], offset + done)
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
