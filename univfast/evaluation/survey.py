"""Look at every image once before any model does: is it readable, and is it in both splits?"""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from univfast.common.records import Record, digest
from univfast.data import ImageSource, Split, Task, read_bytes, read_image
from univfast.data.images.preprocessing import decoding_threads
from univfast.evaluation.settings import Run

_IMAGES_PER_ENTRY = 256
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, eq=False)
class SurveyedTask:
    """A task without the test images that are also trained on, and what identifies its images."""

    task: Task
    digests: list[str]  # Of each image's pixels or ready features, training images first.
    file_digests: dict[ImageSource, str]
    left_out: dict[str, str]  # For each such test image, its twin in the training split.

    @cached_property
    def images(self) -> tuple[ImageSource, ...]:
        return self.task.train.images + self.task.test.images

    def digest(self) -> str:
        labels = self.task.train.labels, self.task.test.labels
        return digest(self.digests, labels, len(self.task.classes))

    def check_unchanged(self, images: Sequence[ImageSource]) -> None:
        """Raise if a file was edited since the survey, lest it be cached as what it was."""
        for image in images:
            if digest(read_bytes(image)) != self.file_digests[image]:
                raise ValueError(f"the image {image} changed during the run: run it again")


def survey(task: Task, run: Run) -> SurveyedTask:
    """Raises ValueError naming the unreadable images, if there are any."""
    files: dict[ImageSource, str] = {}
    if task.train.images:
        run.progress.start(f"checking {task.name}", len(task.train) + len(task.test))
        pixels = _pixel_digests(task.train.images + task.test.images, files, run)
        train, test = pixels[: len(task.train)], pixels[len(task.train) :]
    else:
        train, test = _feature_digests(task.train), _feature_digests(task.test)

    trained_on = {image: row for row, image in enumerate(train)}
    left_out = {
        _row_name(task.test, "test", row): _row_name(task.train, "train", trained_on[image])
        for row, image in enumerate(test)
        if image in trained_on
    }
    kept = np.flatnonzero([image not in trained_on for image in test])
    if not len(kept) or (task.multilabel and not (task.test.labels[kept] == 1).any()):
        raise ValueError(f"every labelled test image of {task.name} is also a training image")
    if left_out:
        warnings.warn(
            f"{task.name}: leaving out {len(test) - len(kept)} test image(s) identical to a "
            f"training image, such as {next(iter(left_out))}",
            stacklevel=2,
        )
        task = replace(task, test=task.test.take(kept))
    return SurveyedTask(task, train + [test[row] for row in kept], files, left_out)


def _pixel_digests(
    images: Sequence[ImageSource], files: dict[ImageSource, str], run: Run
) -> list[str]:
    """Also fills `files` with the digest of each image as it is stored."""
    problems: list[str] = []
    for image in images:
        try:
            files[image] = digest(read_bytes(image))
        except ValueError as error:
            problems.append(str(error))
    present = [image for image in images if image in files]
    if not problems:
        run.team.check_agreement(images=digest([files[image] for image in images]))

    def look(group: Sequence[ImageSource]) -> Record:
        key = "pixels", [files[image] for image in group]
        if record := run.cache.get(key):
            return record
        with ThreadPoolExecutor(decoding_threads(run.settings.device)) as pool:
            found = list(pool.map(_digest_or_problem, group))
        if failed := [str(item) for item in found if isinstance(item, ValueError)]:
            return Record(notes={"digests": [], "problems": failed})
        return run.cache.put(key, Record(notes={"digests": found, "problems": []}))

    digests = []
    groups = [present[i : i + _IMAGES_PER_ENTRY] for i in range(0, len(present), _IMAGES_PER_ENTRY)]
    # A process that lacks files has other groups than the rest, and so must work alone.
    for record in map(look, groups) if problems else run.team.map(look, groups):
        digests += record.notes["digests"]
        problems += record.notes["problems"]
        run.progress.advance(_IMAGES_PER_ENTRY)
    if problems:
        more = len(problems) - _PROBLEMS_SHOWN
        raise ValueError("; ".join(problems[:_PROBLEMS_SHOWN]) + f"; and {more} more" * (more > 0))
    return digests


def _digest_or_problem(source: ImageSource) -> str | ValueError:
    try:
        image = read_image(source)
    except ValueError as error:
        return error
    return digest(image.size, image.tobytes())


def _feature_digests(split: Split) -> list[str]:
    return [
        digest({name: matrix[row] for name, matrix in split.features.items()})
        for row in range(len(split))
    ]


def _row_name(split: Split, role: str, row: int) -> str:
    return str(split.images[row]) if split.images else f"{role} row {row}"
