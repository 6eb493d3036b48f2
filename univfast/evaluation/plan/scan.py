"""Read every image once before any model does: is it sound, how deep is it, what does it copy?"""

import json
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from univfast.common.processes import ProcessGroup
from univfast.common.records import Record, digest
from univfast.common.sampling import Rows
from univfast.common.threads import map_ahead
from univfast.data import ImageSource
from univfast.data.images import Levels, decode
from univfast.data.images.decoding import UnreadableImageError, read_bytes, unreadable
from univfast.data.images.metadata import quietly
from univfast.data.images.preprocessing import decoding_threads
from univfast.data.images.reduced import USUAL_SIDE
from univfast.data.tasks.copies.search import SIGNATURE_LENGTH, find_copies, signature
from univfast.data.tasks.copies.verdicts import Verdicts
from univfast.evaluation.cache import DIGEST
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.rows import RowTables

_IMAGES_PER_ENTRY = 256
_PROBLEMS_SHOWN = 20
_SUMMARY = np.dtype([("digest", DIGEST), ("levels", "S256"), ("signature", "u1", SIGNATURE_LENGTH)])
_VERDICT = np.dtype([("question", DIGEST), ("answer", "?")])


@dataclass(frozen=True, eq=False)
class Scan:
    """An entry for each image."""

    file_digests: list[str]
    pixel_digests: list[str]
    levels: list[Levels | None]
    originals: Rows  # Copies of one picture share a number.


class Scanner:
    """The first pass over the images of a run's tasks."""

    def __init__(self, run: Run) -> None:
        self._run, self._threads = run, decoding_threads(run.settings.device)
        self._early_digests: dict[ImageSource, str] = {}
        self._early_summaries: dict[str, NDArray] = {}  # By the file's digest.

    @contextmanager
    def head_start(self, images: Iterable[ImageSource]) -> Iterator[Callable[[], bool]]:
        """Let the other cores begin the pass, for as long as the caller is busy importing.

        They only save `scan` some work: they stop at any failure, for it to meet and report. What
        is yielded waits to tell whether some image is new to the cache.
        """
        if self._run.processes.size > 1:  # They fill the cores, and must agree on the shares.
            yield lambda: False
            return
        cached, left = self._run.cache.row_digests("scan"), iter(list(images))
        new, decided, stopped = (threading.Event() for _ in range(3))

        def work() -> None:
            with suppress(Exception):
                while not stopped.is_set() and (image := next(left, None)):
                    file = self._early_digests[image] = digest(read_bytes(image))
                    place = cached.searchsorted(key := file.encode())
                    if key not in cached[place : place + 1] and file not in self._early_summaries:
                        new.set()
                        decided.set()
                        self._early_summaries[file] = self._summarise(image, file)
            stopped.set()
            decided.set()

        # Quiet throughout, since an import may put back the filters that it found.
        with quietly(), ThreadPoolExecutor(helpers := max(1, self._threads - 1)) as pool:
            try:
                for _ in range(helpers):
                    pool.submit(work)
                yield lambda: decided.wait() and new.is_set()
            finally:
                stopped.set()

    def scan(self, images: Sequence[ImageSource]) -> Scan:
        """Raises ValueError naming the unreadable images, if there are any."""
        with ThreadPoolExecutor(self._threads) as pool:
            files, summaries = self._read(images, pool)
        pixels = summaries["digest"].astype(str).tolist()
        levels = [json.loads(text) if text else None for text in summaries["levels"]]
        distinct, first, inverse = np.unique(
            summaries["digest"], return_index=True, return_inverse=True
        )

        def read(row: int) -> Image.Image:
            return decode(images[first[row]], file_digest=files[first[row]]).shown()

        def search() -> Record:
            self._run.progress.start("looking for copies")
            with self._verdicts(distinct) as verdicts:
                signatures, names = summaries["signature"][first], distinct.astype(str).tolist()
                return Record({"originals": find_copies(signatures, read, names, verdicts)})

        originals = self._run.cached(("copies", distinct), search).arrays["originals"]
        return Scan(files, pixels, levels, originals[inverse])

    def _read(
        self, images: Sequence[ImageSource], pool: ThreadPoolExecutor
    ) -> tuple[list[str], NDArray]:
        """The files' digests, and their summaries."""
        run = self._run
        unread = [image for image in images if image not in self._early_digests]
        outcomes = map_ahead(pool, _file_digest, unread, _IMAGES_PER_ENTRY)
        read_files = [self._early_digests.get(image) or next(outcomes) for image in images]
        problems = [str(item) for item in read_files if isinstance(item, ValueError)]
        present = [i for i, own in zip(images, read_files, strict=True) if isinstance(own, str)]
        files = [item for item in read_files if isinstance(item, str)]
        if not problems:
            run.processes.check_agreement(images=digest(files))

        def look(row: int) -> Record:
            try:
                if (summary := self._early_summaries.pop(files[row], None)) is None:
                    summary = self._summarise(present[row], files[row])
            except UnreadableImageError as error:
                return Record(notes={"problem": error.cause})
            return Record({"summary": summary})

        def look_at_all(rows: Rows, _names: list[str]) -> Generator[Record, None, None]:
            with closing(map_ahead(pool, look, rows, _IMAGES_PER_ENTRY)) as records:
                for record in records:
                    run.progress.advance(run.processes.size)
                    yield record

        # A process that lacks files has other rows than the rest, and so must work alone.
        processes = ProcessGroup() if problems else run.processes
        tables = RowTables({"summary": "scan"}, files, run.cache, processes)
        damaged = tables.fill(look_at_all, _IMAGES_PER_ENTRY, run.progress)
        causes = {files[row]: cause for row, cause in damaged}  # Of equal files, one was decoded.
        problems += [
            str(unreadable(image, causes[file]))
            for image, file in zip(present, files, strict=True)
            if file in causes
        ]
        if problems:
            more = len(problems) - _PROBLEMS_SHOWN
            shown = "; ".join(problems[:_PROBLEMS_SHOWN])
            raise ValueError(shown + f"; and {more} more" * (more > 0))
        return files, tables["summary"].view(_SUMMARY)[:, 0]

    def _summarise(self, image: ImageSource, file_digest: str) -> NDArray[np.uint8]:
        """The one decode of a large image. A deep one is not kept: its range is yet to come."""
        decoded = decode(image, USUAL_SIDE, file_digest)
        shown, pixels, levels = decoded.shown(), decoded.digest(), decoded.levels
        if decoded.factor > 1 and not levels:
            self._run.pixels.put((pixels, USUAL_SIDE), shown)
        summary = pixels, json.dumps(levels) if levels else "", signature(shown, decoded.size)
        return np.array([[summary]], _SUMMARY).view(np.uint8)

    @contextmanager
    def _verdicts(self, digests: NDArray) -> Iterator[Verdicts]:
        """The cached ones on these images. Those that are added are stored, even if interrupted."""
        cache = self._run.cache
        verdicts = {
            (digests[place].decode(), question.decode()): answer
            for found in cache.get_rows("verdicts", digests)
            for place, (question, answer) in zip(
                found.arrays["places"],
                found.arrays["values"].view(_VERDICT)[:, 0].tolist(),
                strict=True,
            )
        }
        known = len(verdicts)
        try:
            yield verdicts
        finally:
            if new := list(islice(verdicts.items(), known, None)):
                images = np.array([image for (image, _), _ in new], DIGEST)
                values = np.array([[(question, answer)] for (_, question), answer in new], _VERDICT)
                cache.put_rows("verdicts", images, values.view(np.uint8))


def _file_digest(image: ImageSource) -> str | ValueError:
    try:
        return digest(read_bytes(image))
    except ValueError as error:
        return error
