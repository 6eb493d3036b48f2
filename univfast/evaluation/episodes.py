"""Seeded N-way K-shot episodes, as arrays of row numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_integer
from univfast.common.labels import as_labels, check_disjoint
from univfast.common.sampling import Rows


@dataclass(frozen=True, eq=False)
class Episodes:
    """An episode labels its classes 0 to `ways - 1`, and lists its items class by class.

    Attributes:
        classes: [episodes, ways]: what those labels stand for.
        support: Row numbers, [episodes, ways * shots].
        queries: Row numbers, [episodes, ways * queries].
    """

    classes: NDArray[Any]
    support: Rows
    queries: Rows

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, which: slice) -> Self:
        if not isinstance(which, slice):
            raise TypeError(f"episodes take a slice, got {type(which).__name__}")
        parts = {name: part[which] for name, part in vars(self).items()}
        return replace(self, **parts)

    @property
    def ways(self) -> int:
        """The number of classes in an episode."""
        return self.classes.shape[1]

    @property
    def sizes(self) -> dict[str, int]:
        """The arguments of `draw_episodes` that give episodes of this shape."""
        shots, queries = (rows.shape[1] // self.ways for rows in (self.support, self.queries))
        return {"count": len(self), "ways": self.ways, "shots": shots, "queries": queries}

    @property
    def support_labels(self) -> Rows:
        """`[ways * shots]`, the same in every episode."""
        return np.arange(self.ways).repeat(self.sizes["shots"])

    @property
    def query_labels(self) -> Rows:
        """`[ways * queries]`, the same in every episode."""
        return np.arange(self.ways).repeat(self.sizes["queries"])

    def check_rows(self, count: int) -> None:
        """Refuse episodes that were drawn from more than `count` items."""
        for rows in (self.support, self.queries):
            if rows.size and not 0 <= rows.min() <= rows.max() < count:
                wrong = rows.min() if rows.min() < 0 else rows.max()
                raise ValueError(f"the episodes name row {wrong}, but there are {count} items")

    def accuracy(self, predictions: Array) -> NDArray[np.float64]:
        """Each episode's accuracy in percent, from the labels predicted for its queries."""
        predictions = np.asarray(on_host(predictions))
        if predictions.shape != self.queries.shape:
            raise ValueError(
                f"predictions must have shape {list(self.queries.shape)}, "
                f"got {list(predictions.shape)}"
            )
        if predictions.dtype.kind not in "iuf" or (predictions >= self.ways).any():
            raise ValueError(
                f"predictions must number an episode's classes from 0 to {self.ways - 1}, "
                "as `support_labels` does"
            )
        return 100 * (predictions == self.query_labels).mean(axis=1)


def draw_episodes(
    labels: Array,
    count: int,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    *,
    seed: int | Sequence[int] = 0,
    query_labels: Array | None = None,
    base: Array | None = None,
) -> Episodes:
    """Draw `count` episodes. No item appears twice in one, and a longer draw extends a shorter.

    Args:
        labels: The class of each item, as a number or a name.
        queries: Per class, like `shots`.
        query_labels: The classes of a second set of items, such as a test split. The queries
            then come from that set, and the support from the first.
        base: The classes that were trained on, none of which may be in `labels`.
    """
    count, ways = check_integer("the number of episodes", count, 1), check_integer("ways", ways, 2)
    shots, queries = check_integer("shots", shots, 1), check_integer("queries", queries, 1)
    labels = as_labels("labels", labels)
    if base is not None:
        check_disjoint(base=base, novel=labels)
    second = labels[:0] if query_labels is None else as_labels("query_labels", query_labels)
    classes = np.union1d(labels, second)
    if len(classes) < ways:
        raise ValueError(f"{ways}-way episodes need {ways} classes, got {len(classes)}")

    chances = np.random.default_rng(seed).random((count, ways, 1 + shots + queries))
    chosen = _distinct(chances[..., 0], np.array(len(classes)))
    if query_labels is None:
        items = _draw_items(labels, classes, chosen, chances[..., 1:], "shots and queries")
        support, asked = items[..., :shots], items[..., shots:]
    else:
        support = _draw_items(labels, classes, chosen, chances[..., 1 : 1 + shots], "shots")
        asked = _draw_items(second, classes, chosen, chances[..., 1 + shots :], "queries")
    return Episodes(classes[chosen], support.reshape(count, -1), asked.reshape(count, -1))


def _draw_items(
    labels: NDArray[Any], classes: NDArray[Any], chosen: Rows, chances: NDArray[Any], purpose: str
) -> Rows:
    codes = np.searchsorted(classes, labels)
    sizes, needed = np.bincount(codes, minlength=len(classes)), chances.shape[-1]
    if sizes.min() < needed:
        raise ValueError(
            f"the class {classes.tolist()[sizes.argmin()]!r} has {sizes.min()} images to draw "
            f"{purpose} from, and an episode needs {needed}"
        )
    starts = sizes.cumsum() - sizes
    return codes.argsort(kind="stable")[starts[chosen, None] + _distinct(chances, sizes[chosen])]


def _distinct(chances: NDArray[Any], sizes: Rows) -> NDArray[Any]:
    """Turn uniform `chances [..., k]` into k distinct numbers below `sizes [...]`.

    Draw j picks among the `size - j` numbers left, and then steps over the earlier draws. Unlike a
    shuffle, this costs the same however large a class is.
    """
    left = sizes[..., None] - np.arange(chances.shape[-1])
    picks = np.moveaxis(chances * left, -1, 0).astype(np.min_scalar_type(sizes.max()), order="C")
    for earlier in reversed(range(len(picks) - 1)):
        picks[earlier + 1 :] += picks[earlier + 1 :] >= picks[earlier]
    return np.moveaxis(picks, 0, -1)
