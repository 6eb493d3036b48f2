"""Seeded draws of rows, class by class and in whole groups: shots, test splits and folds."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Labels = NDArray[np.int64]  # A class for each row, or a matrix in which 1 marks a label.

NEVER_HELD_OUT = -1
_LEAST_GROUPS = 16  # in a sample


def memberships(labels: Labels) -> tuple[Rows, ...]:
    """The row and the class of every label that is given."""
    return np.nonzero(labels == 1) if labels.ndim == 2 else (np.arange(len(labels)), labels)


def first_of_each(
    labels: Labels,
    count: int,
    seed: int,
    groups: Rows | None = None,
    digests: Sequence[str] | None = None,
) -> Rows:
    """The rows that are among the first `count` of one of their classes, in a seeded order.

    A class takes a second row from a group only once it has one from each. With each row's
    digest, the order does not depend on the rows' own.
    """
    order = np.random.default_rng(seed).permutation(len(labels))
    order = _lots(digests, seed)[:, 0].argsort(kind="stable") if digests else order
    rows, classes = memberships(labels[order])
    if groups is not None:
        turns = _places(classes * (groups.max() + 1) + groups[order[rows]]).argsort(kind="stable")
        rows, classes = rows[turns], classes[turns]
    return np.unique(order[rows[_places(classes) < count]])


def in_turns(
    labels: Labels, count: int, seed: int, groups: Rows | None, digests: Sequence[str]
) -> Rows:
    """All the rows, in a seeded order in which the classes take turns to give `count` each.

    As in `first_of_each`, a class gives one row of each group first. A row with several labels
    counts for its rarest.
    """
    order = _lots(digests, seed)[:, 0].argsort(kind="stable")
    classes = _Groups.of(labels, None).strata
    if groups is not None:
        repeats = _places((classes[order] + 1) * (groups.max() + 1) + groups[order])
        order = order[repeats.argsort(kind="stable")]
    _, first, classes = np.unique(classes[order], return_index=True, return_inverse=True)
    return order[np.lexsort((first[classes], _places(classes) // count))]


def hold_out(
    labels: Labels,
    share: float,
    seed: int,
    groups: Rows | None = None,
    digests: Sequence[str] | None = None,
) -> NDArray[np.bool_]:
    """Mark about `share` of each class, and never all of one.

    With each row's digest, a row's luck does not depend on its place, nor on the other rows.
    """
    grouped = _Groups.of(labels, groups, _lots(digests, seed) if digests else None)
    generator, held = np.random.default_rng(seed), np.zeros(len(grouped.sizes), bool)
    # A group counts for its rows of its rarest class, unless it is large enough to tip the whole.
    rows, classes = memberships(labels)
    holders = grouped.of_row[rows]
    own = np.bincount(holders[classes == grouped.strata[holders]], minlength=len(held))
    weights = np.where((own == 0) | (grouped.sizes > share * len(labels)), grouped.sizes, own)
    for members in runs(grouped.strata):
        members = members if digests else generator.permutation(members)
        held[members] = _about(share, weights[members])
    _give_each_class_both_sides(held, grouped)
    return held[grouped.of_row]


def stratified_folds(labels: Labels, count: int, seed: int, groups: Rows | None = None) -> Rows:
    """Each row's fold, or `NEVER_HELD_OUT` in a class's only group.

    Unlike StratifiedGroupKFold, this deals out classes of any size.
    """
    grouped = _Groups.of(labels, groups)
    chances = np.random.default_rng(seed).random(len(grouped.sizes))
    folds = np.empty_like(grouped.sizes)
    folds[np.lexsort((chances, -grouped.sizes, grouped.strata))] = np.arange(len(folds)) % count
    folds[grouped.holders[np.bincount(grouped.classes)[grouped.classes] == 1]] = NEVER_HELD_OUT
    return folds[grouped.of_row]


def validation_folds(labels: Labels, count: int, seed: int, groups: Rows | None = None) -> Rows:
    """`stratified_folds` for choosing a setting. Nothing is held out unless most classes are.

    Validating on the few larger classes alone would reward a setting that ignores all the others.
    """
    strata = np.zeros(len(labels), np.int64) if labels.ndim == 2 else labels
    folds = stratified_folds(strata, count, seed, groups)
    enough = 2 * len(np.unique(strata[folds != NEVER_HELD_OUT])) > len(np.unique(strata))
    return folds if enough else np.full_like(folds, NEVER_HELD_OUT)


def some_groups(rows: Rows, most: int, seed: int, groups: Rows | None = None) -> Rows:
    """At most `most` of the rows, ascending: whole groups, but for parts of very large ones."""
    if len(rows) <= most:
        return rows
    generator = np.random.default_rng(seed)
    rows = generator.permutation(rows)
    if groups is not None:
        own = np.unique_inverse(groups[rows]).inverse_indices
        own = generator.permutation(own.max() + 1)[own]
        rows = rows[np.lexsort((own, _places(own) // -(-most // _LEAST_GROUPS)))]
    return np.sort(rows[:most])


def balancing_weights(labels: Rows) -> NDArray[np.float64]:
    """A weight for each row, of mean 1, that gives every class the same total."""
    sizes = np.bincount(labels)
    return len(labels) / np.count_nonzero(sizes) / sizes[labels]


class _Groups(NamedTuple):
    of_row: Rows
    sizes: Rows
    strata: Rows  # The rarest class in each group, or -1 if it has none.
    holders: Rows  # With `classes`: every group and class that meet, once.
    classes: Rows

    @classmethod
    def of(cls, labels: Labels, groups: Rows | None, lots: Any = None) -> Self:
        """With `lots [rows, 2]`, groups are numbered in a random order that those decide."""
        of_row = np.arange(len(labels)) if groups is None else np.unique_inverse(groups)[1]
        if lots is not None:
            # One lot picks the member whose other lot counts, lest large groups always come first.
            by_lot = lots[:, 0].argsort()
            picked = by_lot[np.unique(of_row[by_lot], return_index=True)[1]]
            of_row = lots[picked, 1].argsort(kind="stable").argsort()[of_row]
        sizes, (rows, classes) = np.bincount(of_row), memberships(labels)
        width = classes.max(initial=0) + 1
        holders, classes = np.divmod(np.unique(of_row[rows] * width + classes), width)
        by_rarity = np.lexsort((classes, np.bincount(classes)[classes]))
        labelled, first = np.unique(holders[by_rarity], return_index=True)
        strata = np.full(len(sizes), -1)
        strata[labelled] = classes[by_rarity[first]]
        return cls(of_row, sizes, strata, holders, classes)


def _about(share: float, sizes: Rows) -> NDArray[np.bool_]:
    """Take each group in turn that brings the total nearer to the share: some, but never all."""
    wanted, totals = round(share * sizes.sum()), sizes.cumsum()
    taken = totals - sizes / 2 < wanted
    wanted -= sizes[taken].sum()
    for group in np.flatnonzero(~taken & (sizes < 2 * wanted)):
        taken[group] = sizes[group] < 2 * wanted
        wanted -= sizes[group] * taken[group]
    taken[sizes.argmin()] |= not taken.any()
    taken[sizes.argmax()] &= not taken.all()
    return taken


def _lots(digests: Sequence[str], seed: int) -> NDArray[np.uint64]:
    content = b"".join(xxhash.xxh3_128_digest(own.encode(), seed) for own in digests)
    return np.frombuffer(content, "<u8").reshape(-1, 2)


def _give_each_class_both_sides(held: NDArray[np.bool_], grouped: _Groups) -> None:
    """Groups of several classes can leave one of them all on one side. Training comes first."""
    holders, classes = grouped.holders, grouped.classes
    for side in (False, True):
        for pairs in runs(classes):
            own = holders[pairs]
            if (held[own] == side).any() or (side and len(own) == 1):
                continue
            opposite = held[holders] != side
            last = np.bincount(classes, opposite)[classes] == 1
            spare = np.setdiff1d(own, holders[opposite & last])
            if len(spare) or not side:
                movable = spare if len(spare) else own
                held[movable[grouped.sizes[movable].argmin()]] = side


def runs(keys: Rows) -> list[Rows]:
    """The positions of each distinct key, in ascending order of both."""
    order = keys.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def _places(keys: Rows) -> Rows:
    """How many equal keys come before each."""
    order = keys.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places
