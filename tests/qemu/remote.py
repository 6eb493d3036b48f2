"""A CPU backend whose kernels run in another process: server.cpp."""

import ctypes
import functools
import mmap
import subprocess
import tempfile
import threading

import pytest
import torch

ARENA_BYTES = 1 << 31
CACHE_LINE = 64
# In the order of Dtype.
DTYPES = "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64"


class RemoteKernels:
    def __init__(self, command):
        self.called = set()
        self._lock = threading.Lock()
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(ARENA_BYTES)
            self._arena = mmap.mmap(file.fileno(), ARENA_BYTES)
            self._server = subprocess.Popen(
                [*command, file.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            self.instruction_sets = self._server.stdout.readline().split()

    def __getattr__(self, kernel):
        return functools.partial(self._run, kernel)

    def _run(self, kernel, call, *arguments):
        with self._lock:
            self.called.add(kernel)
            self._arena.seek(0)
            copies = {}
            words = [word for argument in arguments for word in self._encode(argument, copies)]
            print(kernel, call.place[0], *words, file=self._server.stdin, flush=True)
            if not (answer := self._server.stdout.readline()):
                status = self._server.wait()
                pytest.exit(f"{kernel} crashed, with status {status}", pytest.ExitCode.TESTS_FAILED)
            if answer.startswith("!"):
                raise ValueError(answer[1:].strip())
            for (address, size), offset in copies.items():
                content = self._arena[offset : offset + size]
                if content != ctypes.string_at(address, size):  # An input may be read-only.
                    ctypes.memmove(address, content, size)
            return int(answer) if answer.strip() else None

    def _encode(self, value, copies):
        if isinstance(value, list | tuple):
            return [len(value), *(word for item in value for word in self._encode(item, copies))]
        if not isinstance(value, torch.Tensor):
            return [int(bool(value)) if value is None or isinstance(value, bool) else value]
        storage = value.untyped_storage()
        block = address, size = storage.data_ptr(), storage.nbytes()
        if block not in copies:  # Aligned as it was, and shared by its views.
            self._arena.seek((address - self._arena.tell()) % CACHE_LINE, 1)
            copies[block] = self._arena.tell()
            self._arena.write(ctypes.string_at(address, size))
        return [
            id(value),
            DTYPES.split().index(str(value.dtype).removeprefix("torch.")),
            copies[block] + value.storage_offset() * value.itemsize,
            *self._encode(value.shape, copies),
            *self._encode(value.stride(), copies),
        ]
