"""Make a task ready for the models: no copy across its split, its shots, its grey range."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from univfast.common.records import digest, row_digests
from univfast.common.sampling import Rows, first_of_each
from univfast.data import ImageSource, Split, Task
from univfast.data.images import GreyRange, fit_grey_range, with_grey_range
from univfast.data.images.decoding import read_bytes
from univfast.data.images.reduced import PixelStore, ReducedImage
from univfast.data.tasks.splits import separate_copies, settle_groups
from univfast.evaluation.episodes import Episodes
from univfast.evaluation.plan.episodes import task_episodes
from univfast.evaluation.plan.scan import Scanner
from univfast.evaluation.plan.settings import Run, Settings

_PAIRS_NAMED = 10


@dataclass(frozen=True, eq=False)
class PreparedTask:
    """Lists have an entry for each training row, and then for each test row."""

    task: Task
    digests: list[str]  # Of what a model is given: the pixels as shown, or the ready features.
    file_digests: list[str]
    grey_range: GreyRange
    episodes: Episodes | None

    @property
    def name(self) -> str:
        return self.task.name

    @cached_property
    def images(self) -> tuple[ImageSource, ...]:
        return self.task.train.images + self.task.test.images

    @cached_property
    def digest(self) -> str:
        splits = [(split.labels, split.groups) for split in (self.task.train, self.task.test)]
        return digest(self.digests, splits, len(self.task.classes))

    def with_training(self, rows: Rows) -> "PreparedTask":
        """The same test images, and only these training ones."""
        train = self.task.train
        kept = [*rows, *range(len(train), len(self.digests))]
        digests = [self.digests[row] for row in kept]
        files = [self.file_digests[row] for row in kept if self.file_digests]
        task = replace(self.task, train=train.take(rows))
        return replace(self, task=task, digests=digests, file_digests=files)

    def reduced(self, row: int, side: int, store: PixelStore | None = None) -> ReducedImage:
        """A row's image, which refuses to be read if its file has changed since the scan."""
        image = self.images[row]
        return ReducedImage(image, side, store, self.digests[row], self.file_digests[row])


def surely_read(task: Task, settings: Settings) -> tuple[ImageSource, ...]:
    """The images that `prepare_task` reads, whichever shots it draws."""
    return (
        task.test.images
        if _reads_only_shots(task, settings)
        else task.train.images + task.test.images
    )


def prepare_task(task: Task, run: Run, scanner: Scanner | None = None) -> PreparedTask:
    """Raises ValueError naming the unreadable images, if there are any."""
    settings = run.settings
    shots = None if settings.episodes else settings.shots
    if shots and _reads_only_shots(task, settings):
        train = task.train
        kept = first_of_each(train.labels, shots, settings.seed, train.groups, _identities(train))
        task, shots = replace(task, train=train.take(kept)), None

    def settle(originals: Rows, digests: list[str] | None = None) -> tuple[Task, Rows]:
        settled, rows = separate_copies(task, originals, digests)
        if not shots:
            return settled, rows
        train = settled.train
        own = digests and [digests[row] for row in rows[: len(train)]]
        kept = first_of_each(train.labels, shots, settings.seed, train.groups, own)
        return replace(settled, train=train.take(kept)), np.r_[rows[kept], rows[len(train) :]]

    grey_range, files = GreyRange(), []
    if images := task.train.images + task.test.images:
        run.progress.start(f"checking {task.name}", len(images))
        scan = (scanner or Scanner(run)).scan(images)
        task = replace(task, notes=(*task.notes, *_contradictions(task, scan.pixel_digests)))
        task, rows = settle(scan.originals, scan.pixel_digests)
        task = settle_groups(task, scan.originals[rows])
        levels, count = [scan.levels[row] for row in rows], len(task.train)
        grey_range = fit_grey_range(levels[:count], levels[count:]) or grey_range
        # Where a task has blank or outlying images of its own, its predictor must take them too.
        strict = not any(map(grey_range.fault_of, filter(None, levels)))
        grey_range = replace(grey_range, strict=strict)
        train, test = _shown(task.train, grey_range), _shown(task.test, grey_range)
        task = replace(task, train=train, test=test)
        files = [scan.file_digests[row] for row in rows]
        digests = [
            digest(pixels, deep["type"], grey_range.spans) if deep else pixels
            for pixels, deep in zip((scan.pixel_digests[row] for row in rows), levels, strict=True)
        ]
    else:
        every = row_digests(task.train.features) + row_digests(task.test.features)
        task, rows = settle(np.unique_inverse(every).inverse_indices)
        digests = [every[row] for row in rows]
    episodes = task_episodes(task, settings.episodes, settings) if settings.episodes else None
    return PreparedTask(task, digests, files, grey_range, episodes)


def _contradictions(task: Task, pixels: list[str]) -> list[str]:
    """A note on equal images with different labels, of which at least one must be wrong."""
    _, first, inverse = np.unique(pixels, return_index=True, return_inverse=True)
    labels, twins = np.concatenate([task.train.labels, task.test.labels]), first[inverse]
    rows = np.flatnonzero((labels != labels[twins]).reshape(len(labels), -1).any(axis=1))
    pairs = [f"{task.row_name(twins[row])} and {task.row_name(row)}" for row in rows[:_PAIRS_NAMED]]
    more = f"; and {len(rows) - len(pairs)} more" * (len(rows) > len(pairs))
    return [f"equal images have different labels: {'; '.join(pairs)}{more}"] if pairs else []


def _shown(split: Split, grey_range: GreyRange) -> Split:
    return replace(split, images=tuple(with_grey_range(i, grey_range) for i in split.images))


def _reads_only_shots(task: Task, settings: Settings) -> bool:
    """Copies cannot move a given split, so its other training images do not matter."""
    return bool(settings.shots) and not settings.episodes and task.split_seed is None


def _identities(split: Split) -> list[str]:
    """Digests that need no file read: of its folder and name, or else of what a table held."""
    sources = (with_grey_range(image, None) for image in split.images)
    return [
        digest(source.parts[-2:] if isinstance(source, Path) else read_bytes(source))
        for source in sources
    ] or row_digests(split.features)
