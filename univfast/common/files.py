"""Write files so that a reader, a crash or a full disk never meets half of one."""

import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

TEMPORARY_FILES = ".*.univfast-tmp"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def prepare_folder(folder: str | os.PathLike[str], purpose: str) -> Path:
    """Create the folder, and raise unless files can be written in it.

    What killed runs left half-written there over a day ago is removed.
    """
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trial = _temporary_file(folder)
        trial.touch()
        trial.unlink()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        refusal = OSError(f"cannot write {purpose} to {folder}: {cause}")
        refusal.errno = error.errno
        raise refusal from error
    for leftover in folder.glob(TEMPORARY_FILES):
        with suppress(OSError):  # Another run may finish or remove it first.
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                leftover.unlink()
    return folder


def check_overwritable(path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Raise unless the file can be written, and is new, empty or of that `kind` already."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_ours(path))):
        raise FileExistsError(
            f"{path} is not {kind}, and would be overwritten: choose another name"
        )
    prepare_folder(path.parent, path.name)


def write_atomically(contents: Mapping[Path, bytes], sync: bool = True) -> None:
    """Replace the files in order, once all of them are written."""
    temporaries = {path: _temporary_file(path.parent) for path in contents}
    try:
        for path, temporary in temporaries.items():
            with temporary.open("xb") as file:
                file.write(contents[path])
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        for path, temporary in temporaries.items():
            temporary.replace(path)
    except OSError as error:  # It would name the temporary file.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)


def _temporary_file(folder: Path) -> Path:
    # Not from tempfile, whose files only their owner may read.
    return folder / TEMPORARY_FILES.replace("*", uuid.uuid4().hex)
