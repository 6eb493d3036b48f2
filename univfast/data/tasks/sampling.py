"""Seeded draws of rows, class by class: a few shots of each, or a share to hold out."""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Labels = NDArray[np.int64]  # A class for each row, or a matrix in which 1 marks a label.


def memberships(labels: Labels) -> tuple[Rows, ...]:
    """The row and the class of every label that is given."""
    return np.nonzero(labels == 1) if labels.ndim == 2 else (np.arange(len(labels)), labels)


def first_of_each(labels: Labels, count: int, seed: int, groups: Rows | None = None) -> Rows:
    """The rows that are among the first `count` of one of their classes, in a seeded order.

    A class takes a second row from a group only once it has one from each.
    """
    order = np.random.default_rng(seed).permutation(len(labels))
    rows, classes = memberships(labels[order])
    if groups is not None:
        turns = _places(classes * (groups.max() + 1) + groups[order[rows]]).argsort(kind="stable")
        rows, classes = rows[turns], classes[turns]
    return np.unique(order[rows[_places(classes) < count]])


def hold_out(
    labels: Labels, share: float, seed: int, groups: Rows | None = None
) -> NDArray[np.bool_]:
    """Mark about `share` of each class, in whole groups, and never all of a class.

    A group counts for its rarest class.
    """
    group_of = np.unique_inverse(np.arange(len(labels)) if groups is None else groups)[1]
    sizes, (rows, classes) = np.bincount(group_of), memberships(labels)
    # Each group's classes, once each.
    width = classes.max(initial=0) + 1
    holders, classes = np.divmod(np.unique(group_of[rows] * width + classes), width)
    by_rarity = np.lexsort((classes, np.bincount(classes)[classes]))
    holders, classes = holders[by_rarity], classes[by_rarity]
    strata = np.full(len(sizes), -1)
    labelled, first = np.unique(holders, return_index=True)
    strata[labelled] = classes[first]

    generator, held = np.random.default_rng(seed), np.zeros(len(sizes), bool)
    for members in _runs(strata):
        members = generator.permutation(members)
        middles = sizes[members].cumsum() - sizes[members] / 2
        count = np.searchsorted(middles, round(share * sizes[members].sum()))
        held[members[: min(max(count, 1), len(members) - 1)]] = True
    _give_each_class_both_sides(held, holders, classes, generator)
    return held[group_of]


def _give_each_class_both_sides(
    held: NDArray[np.bool_], holders: Rows, classes: Rows, generator: np.random.Generator
) -> None:
    """Groups of several classes can leave one of them all on one side. Training comes first."""
    for side in (False, True):
        for pairs in _runs(classes):
            own = holders[pairs]
            if (held[own] == side).any() or (side and len(own) == 1):
                continue
            opposite = held[holders] != side
            last = np.bincount(classes, opposite)[classes] == 1
            spare = np.setdiff1d(own, holders[opposite & last])
            if len(spare) or not side:
                held[generator.choice(spare if len(spare) else own)] = side


def _runs(keys: Rows) -> list[Rows]:
    """The positions of each distinct key, in ascending order of both."""
    order = keys.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def _places(keys: Rows) -> Rows:
    """How many equal keys come before each."""
    order = keys.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places
