"""Read every image once before any model does: is it sound, how deep is it, what does it copy?"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from univfast.common.processes import ProcessGroup
from univfast.common.records import Record, digest
from univfast.common.sampling import Rows
from univfast.common.threads import map_ahead
from univfast.data import ImageSource
from univfast.data.images import Levels, decode
from univfast.data.images.decoding import read_bytes
from univfast.data.images.preprocessing import decoding_threads
from univfast.data.images.reduced import USUAL_SIDE, PixelStore
from univfast.data.tasks.copies.search import SIGNATURE_LENGTH, find_copies, signature
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.rows import RowTables

_IMAGES_PER_ENTRY = 256
_PROBLEMS_SHOWN = 20
_SUMMARY = np.dtype([("digest", "S32"), ("levels", "S256"), ("signature", "u1", SIGNATURE_LENGTH)])


@dataclass(frozen=True, eq=False)
class Scan:
    """An entry for each image."""

    file_digests: list[str]
    pixel_digests: list[str]
    levels: list[Levels | None]
    originals: Rows  # Copies of one picture share a number.


def scan_images(images: Sequence[ImageSource], run: Run) -> Scan:
    """Raises ValueError naming the unreadable images, if there are any."""
    with ThreadPoolExecutor(decoding_threads(run.settings.device)) as pool:
        read_files = list(map_ahead(pool, _file_digest, images, _IMAGES_PER_ENTRY))
        problems = [str(item) for item in read_files if isinstance(item, ValueError)]
        present = [i for i, own in zip(images, read_files, strict=True) if isinstance(own, str)]
        files = [item for item in read_files if isinstance(item, str)]
        if not problems:
            run.processes.check_agreement(images=digest(files))

        def look(rows: Rows, _names: list[str]) -> Record:
            found = list(pool.map(lambda row: _summarise(present[row], run.pixels), rows))
            run.progress.advance(len(rows) * run.processes.size)
            failed = {
                int(r): str(e)
                for r, e in zip(rows, found, strict=True)
                if isinstance(e, ValueError)
            }
            if failed:
                return Record(notes={"problems": list(failed.items())})
            return Record({"summary": np.array(found, _SUMMARY)[:, None].view(np.uint8)})

        # A process that lacks files has other chunks than the rest, and so must work alone.
        processes = ProcessGroup() if problems else run.processes
        tables = RowTables({"summary": "scan"}, files, run.cache, processes)
        damaged = dict(tables.fill(look, _IMAGES_PER_ENTRY, run.progress))
    if damaged:  # Of equal files, only one was decoded.
        causes = {files[row]: (str(present[row]), text) for row, text in damaged.items()}
        for image, file in zip(present, files, strict=True):
            if file in causes:
                problems.append(causes[file][1].replace(causes[file][0], str(image), 1))
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        raise ValueError("; ".join(problems[:_PROBLEMS_SHOWN]) + f"; and {more} more" * (more > 0))

    summaries = tables["summary"].view(_SUMMARY)[:, 0]
    pixels = summaries["digest"].astype(str).tolist()
    levels = [json.loads(text) if text else None for text in summaries["levels"]]
    distinct, first, inverse = np.unique(pixels, return_index=True, return_inverse=True)

    def read(row: int) -> Image.Image:
        check_unchanged(images[first[row]], files[first[row]])
        return decode(images[first[row]]).shown()

    def search() -> Record:
        run.progress.start("looking for copies")
        signatures = summaries["signature"][first]
        return Record({"originals": find_copies(signatures, read)})

    originals = run.cached(("copies", distinct), search).arrays["originals"]
    return Scan(files, pixels, levels, originals[inverse])


def check_unchanged(image: ImageSource, file_digest: str) -> None:
    """Raise if a file was edited since the scan, lest it be cached as what it was."""
    if digest(read_bytes(image)) != file_digest:
        raise ValueError(f"the image {image} changed during the run: run it again")


def _file_digest(image: ImageSource) -> str | ValueError:
    try:
        return digest(read_bytes(image))
    except ValueError as error:
        return error


def _summarise(image: ImageSource, store: PixelStore) -> tuple[str, str, NDArray] | ValueError:
    """The one decode of a large image. A deep one is not kept, since its range is yet to come."""
    try:
        decoded = decode(image, USUAL_SIDE)
        shown, pixels, levels = decoded.shown(), decoded.digest(), decoded.levels
    except ValueError as error:
        return error
    if decoded.factor > 1 and not levels:
        store.put((pixels, USUAL_SIDE), shown)
    return pixels, json.dumps(levels) if levels else "", signature(shown, decoded.size)
