"""Read every image once before any model does: is it sound, how deep is it, what does it copy?"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from univfast.common.records import Record, digest
from univfast.common.sampling import Rows
from univfast.data import ImageSource
from univfast.data.images import Levels, decode
from univfast.data.images.decoding import read_bytes
from univfast.data.images.preprocessing import decoding_threads
from univfast.data.tasks.copies import find_copies, signature
from univfast.evaluation.plan.settings import Run

_IMAGES_PER_ENTRY = 256
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, eq=False)
class Scan:
    """An entry for each image."""

    file_digests: list[str]
    pixel_digests: list[str]
    levels: list[Levels | None]
    originals: Rows  # Copies of one picture share a number.


def scan_images(images: Sequence[ImageSource], run: Run) -> Scan:
    """Raises ValueError naming the unreadable images, if there are any."""
    files: dict[ImageSource, str] = {}
    problems: list[str] = []
    for image in images:
        try:
            files[image] = digest(read_bytes(image))
        except ValueError as error:
            problems.append(str(error))
    present = [image for image in images if image in files]
    if not problems:
        run.processes.check_agreement(images=digest([files[image] for image in images]))

    def look(batch: Sequence[ImageSource]) -> Record:
        key = "pixels", [files[image] for image in batch]
        if record := run.cache.get(key):
            return record
        with ThreadPoolExecutor(decoding_threads(run.settings.device)) as pool:
            found = list(pool.map(_summarise, batch))
        if failed := [str(item) for item in found if isinstance(item, ValueError)]:
            return Record(notes={"problems": failed})
        digests, levels, signatures = zip(*found, strict=True)
        notes = {"digests": digests, "levels": levels}
        return run.cache.put(key, Record({"signatures": np.stack(signatures)}, notes))

    records, size = [], _IMAGES_PER_ENTRY
    batches = [present[start : start + size] for start in range(0, len(present), size)]
    # A process that lacks files has other batches than the rest, and so must work alone.
    for record in map(look, batches) if problems else run.processes.map(look, batches):
        records.append(record)
        problems += record.notes.get("problems", [])
        run.progress.advance(size)
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        raise ValueError("; ".join(problems[:_PROBLEMS_SHOWN]) + f"; and {more} more" * (more > 0))

    pixels, levels = ([x for r in records for x in r.notes[name]] for name in ("digests", "levels"))
    distinct, first, inverse = np.unique(pixels, return_index=True, return_inverse=True)

    def read(row: int) -> Image.Image:
        image = images[first[row]]
        check_unchanged(image, files[image])
        return decode(image).shown()

    def search() -> Record:
        run.progress.start("looking for copies")
        signatures = np.concatenate([record.arrays["signatures"] for record in records])[first]
        return run.cache.put(key, Record({"originals": find_copies(signatures, read)}))

    key = "copies", distinct
    originals = run.processes.broadcast(lambda: run.cache.get(key) or search()).arrays["originals"]
    return Scan([files[image] for image in images], pixels, levels, originals[inverse])


def check_unchanged(image: ImageSource, file_digest: str) -> None:
    """Raise if a file was edited since the scan, lest it be cached as what it was."""
    if digest(read_bytes(image)) != file_digest:
        raise ValueError(f"the image {image} changed during the run: run it again")


def _summarise(image: ImageSource) -> tuple[str, Levels | None, NDArray[np.uint8]] | ValueError:
    try:
        decoded = decode(image)
        return decoded.digest(), decoded.levels, signature(decoded.shown())
    except ValueError as error:
        return error
