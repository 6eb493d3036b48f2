"""Decide what a task is tested on, so that no test image is related to a training image."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from univfast.common.sampling import Rows, hold_out, memberships
from univfast.data.tasks.task import GroupColumn, Split, Task

TEST_SHARE = 0.3
_CLASSES_NAMED = 5
# A picture that turns up in more groups than this is a blank or a placeholder, and relates none.
_MOST_GROUPS_JOINED = 2


def task_from_splits(
    name: str,
    source: str,
    classes: Sequence[str],
    splits: Mapping[str, Split],
    seed: int,
    group_column: GroupColumn | None = None,
) -> Task:
    """Test on `test` or `val`, or else on a stratified draw from `train`.

    With a `group_column`, every split has groups.
    """
    if "train" not in splits:
        raise ValueError(f"{source} has no training images")
    train = splits["train"]
    role = next((role for role in ("test", "val") if role in splits), None)
    test = splits[role] if role else train.take(np.arange(0))
    if role == "test" and "val" in splits:  # Only under `every_split`.
        test = join_splits(test, splits["val"])
    task = Task(name, source, tuple(classes), train, test, group_column=group_column)

    trained = _present(train, task)
    if trained.sum() < 2:
        raise ValueError(f"{source} has one class to train on, and a task needs at least two")
    if not trained.all():
        unseen = ", ".join(np.array(classes)[~trained])
        raise ValueError(f"{source} has test classes with no training image: {unseen}")
    if role:
        plain = task = replace(task, tested_on=f"its {role} split")
    else:
        plain = _split(
            task, replace(train, groups=None), hold_out(train.labels, TEST_SHARE, seed), seed
        )
    if not _present(plain.test, task).any():
        raise ValueError(f"{source} has too few labelled images to keep any for testing")
    if group_column is None:
        return plain

    if role:
        assert train.groups is not None
        assert test.groups is not None
        twins = _twins(np.concatenate([train.groups, test.groups]), len(train))
        task = _leave_out(task, twins)
    else:
        task = _split(task, train, hold_out(train.labels, TEST_SHARE, seed, train.groups), seed)
    _check_classes_kept(plain, task, group_column)
    if not role and abs(len(task.test) / len(train) - TEST_SHARE) > TEST_SHARE / 2:
        message = (
            f"{name}: by {group_column.name} the groups are so few or uneven that it is tested"
        )
        warnings.warn(f"{message} on {len(task.test)} of its {len(train)} images", stacklevel=2)
    _report_left_out(task, {}, f"whose {group_column.name} is also trained on")
    return task


def separate_copies(
    task: Task, originals: Rows, digests: Sequence[str] | None = None
) -> tuple[Task, Rows]:
    """Make copies one group. Splits that were drawn are drawn again, and given ones lose tests.

    `originals` has a number for each training and then each test row, which copies share. The
    rows that come back say where those of the new task stood in that order. With their `digests`
    the draw follows those, and so is repeated even if there is no copy.
    """
    rows = np.arange(len(originals))
    before, count, groups = task, len(task.train), originals
    has_copies = len(np.unique(originals)) < len(originals)
    if task.train.groups is not None and task.test.groups is not None:
        given = np.concatenate([task.train.groups, task.test.groups])
        groups = _join(given, originals) if has_copies else given
    if has_copies:
        train = replace(task.train, groups=groups[:count])
        task = replace(task, train=train, test=replace(task.test, groups=groups[count:]))
    if task.split_seed is not None and (has_copies or digests):
        every = join_splits(task.train, task.test)
        held = hold_out(every.labels, TEST_SHARE, task.split_seed, groups, digests)
        task = _split(task, every, held, task.split_seed)
        rows, count = held.argsort(kind="stable"), len(task.train)

    copied = _twins(originals[rows], count)
    twins = np.where(copied >= 0, copied, _twins(groups[rows], count))
    task = _leave_out(task, twins)
    if not _present(task.test, task).any():
        raise ValueError(f"every labelled test image of {task.name} is a copy of a training image")
    _report_left_out(task, before.left_out, "that copy a training image")
    _report_untested(before, task, "copies")
    return task, np.delete(rows, count + np.flatnonzero(twins >= 0))


def settle_groups(task: Task, originals: Rows) -> Task:
    """The groups as a manifest of these rows would give them, since folds follow their numbers."""
    if task.train.groups is None or task.test.groups is None:
        return task
    groups, count = np.concatenate([task.train.groups, task.test.groups]), len(task.train)
    # With some of its copies left out, a picture may be rare enough to join the groups that remain.
    while task.group_column and len(np.unique(originals)) < len(originals):
        before, groups = groups, _join(groups, originals)
        if len(np.unique(groups)) == len(np.unique(before)):
            break
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    groups = first.argsort().argsort()[inverse]
    train = replace(task.train, groups=groups[:count])
    return replace(task, train=train, test=replace(task.test, groups=groups[count:]))


def _split(task: Task, every: Split, held: NDArray[np.bool_], seed: int) -> Task:
    share = f"{TEST_SHARE:.0%}" if every.groups is None else f"{held.mean():.0%} in whole groups"
    return replace(
        task,
        train=every.take(np.flatnonzero(~held)),
        test=every.take(np.flatnonzero(held)),
        tested_on=f"a stratified {share}, drawn with seed {seed}",
        split_seed=seed,
    )


def _twins(keys: Rows, trained: int) -> Rows:
    """For each row after the first `trained`, one among those with the same key, or -1."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    twins = first[inverse[trained:]]
    return np.where(twins < trained, twins, -1)


def _leave_out(task: Task, twins: Rows) -> Task:
    if (twins < 0).all():
        return task
    dropped = {
        task.row_name(len(task.train) + row): task.row_name(int(twins[row]))
        for row in np.flatnonzero(twins >= 0).tolist()
    }
    kept = task.test.take(np.flatnonzero(twins < 0))
    return replace(task, test=kept, left_out={**task.left_out, **dropped})


def _join(given: Rows, originals: Rows) -> Rows:
    """The groups, merged where they share a picture."""
    from scipy.sparse import coo_array, csgraph

    _, groups, sizes = np.unique(given, return_inverse=True, return_counts=True)
    pictures = np.unique_inverse(originals)[1]
    pictures, holders = np.unique([pictures, groups], axis=1)
    telling = np.bincount(pictures, sizes[holders] > 1)[pictures] <= _MOST_GROUPS_JOINED
    ends, nodes = (holders[telling], len(sizes) + pictures[telling]), len(sizes) + len(originals)
    graph = coo_array((np.ones(telling.sum()), ends), shape=(nodes, nodes))
    return csgraph.connected_components(graph, directed=False)[1][groups].astype(np.int64)


def join_splits(first: Split, second: Split) -> Split:
    def join(one: NDArray | None, other: NDArray | None) -> NDArray | None:
        return None if one is None or other is None else np.concatenate([one, other])

    return Split(
        first.images + second.images,
        np.concatenate([first.labels, second.labels]),
        {
            name: np.concatenate([own, second.features[name]])
            for name, own in first.features.items()
        },
        join(first.groups, second.groups),
        join(first.stored_rows, second.stored_rows),
    )


def _check_classes_kept(plain: Task, grouped: Task, column: GroupColumn) -> None:
    """A column called `subject` may as well say what is in the picture as whose it is."""
    lost = _untested(plain, grouped)
    if lost and column.guessed:
        raise ValueError(
            f"{grouped.source}: the column {column.name!r} can be read in two ways. If it marks "
            f"related images, which must stay on one side of the split, no test image is left "
            f"for {lost}: pass --group {column.name} to go on without scoring them. If it does "
            "not, pass --group none"
        )
    if not _present(grouped.test, grouped).any():
        raise ValueError(
            f"{grouped.source} has no test image left once each {column.name} is kept on one side "
            "of the split: it needs more groups, or --group none"
        )
    _report_untested(plain, grouped, f"each {column.name}")


def _untested(before: Task, after: Task) -> str:
    lost = np.array(before.classes)[_present(before.test, before) & ~_present(after.test, after)]
    more = len(lost) - _CLASSES_NAMED
    return ", ".join(lost[:_CLASSES_NAMED]) + f" and {more} more classes" * (more > 0)


def _report_untested(before: Task, after: Task, related: str) -> None:
    if lost := _untested(before, after):
        message = f"{after.name}: keeping {related} on one side leaves no test image for {lost}"
        warnings.warn(message, stacklevel=2)


def _report_left_out(task: Task, known: Mapping[str, str], reason: str) -> None:
    if new := [image for image in task.left_out if image not in known]:
        message = f"{task.name}: leaving out {len(new)} test image(s) {reason}, such as {new[0]}"
        warnings.warn(message, stacklevel=2)


def _present(split: Split, task: Task) -> NDArray[np.bool_]:
    return np.isin(np.arange(len(task.classes)), memberships(split.labels)[1])
