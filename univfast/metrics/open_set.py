"""Open-set metrics, in percent: naming an item from a large vocabulary, or rejecting it.

For rejection, `confidence [n]` is high for items that seem known, and `known [n]` is the truth.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from univfast.metrics._checks import as_scores, check_comparable, check_count
from univfast.metrics.aggregates import Floats


def vocabulary_accuracy(ranked: ArrayLike, labels: ArrayLike, k: int = 1) -> float:
    """The share of items whose label is in the first k of their `ranked [n, k or more]` words.

    `ranked` may be the indices from `ops.knn`, so that no `[n, vocabulary]` table is needed.
    """
    check_count("k", k)
    words, truth = np.asarray(ranked), np.asarray(labels)
    if words.ndim != 2 or words.shape[1] < k or truth.shape != words.shape[:1] or not len(truth):
        raise ValueError(
            f"ranked must have {k} or more words for each of at least one label, "
            f"got shapes {list(words.shape)} and {list(truth.shape)}"
        )
    check_comparable("ranked", words, truth)
    return 100 * float((words[:, :k] == truth[:, None]).any(1).mean())


def auroc(confidence: ArrayLike, known: ArrayLike) -> float:
    """How often a known item is more confident than an unknown one. A tie counts half."""
    return _area(*_acceptance(confidence, known))


def fpr_at_tpr(confidence: ArrayLike, known: ArrayLike, tpr: float = 95) -> float:
    """The share of unknown items accepted by the highest threshold that accepts `tpr`% of known."""
    if not 1 <= tpr <= 100:
        raise ValueError(f"tpr must be a percentage from 1 to 100, got {tpr!r}")
    false, true = _acceptance(confidence, known)
    return float(false[np.searchsorted(true, tpr)])


def oscr(confidence: ArrayLike, known: ArrayLike, correct: ArrayLike) -> float:
    """The area under known items accepted and `correct`, against unknown items accepted."""
    return _area(*_acceptance(confidence, known, correct))


def openness(train: int, test: int, target: int | None = None) -> float:
    """`100 (1 - sqrt(2 train / (test + target)))`, from numbers of classes.

    `target` counts the classes to be recognised: by default those trained on.
    """
    target = train if target is None else target
    for name, count in (("train", train), ("test", test), ("target", target)):
        check_count(name, count)
    return 100 * (1 - math.sqrt(2 * train / (test + target)))


def _acceptance(
    confidence: ArrayLike, known: ArrayLike, correct: ArrayLike | None = None
) -> tuple[Floats, Floats]:
    """The shares of unknown and of (correct) known items that a falling threshold accepts."""
    scores = as_scores(confidence, 1)
    is_known = _as_flags("known", known, len(scores))
    if is_known.all() or not is_known.any():
        raise ValueError("known must mark at least one item as known and one as unknown")
    hits = is_known if correct is None else is_known & _as_flags("correct", correct, len(scores))
    _, step = np.unique(-scores, return_inverse=True)
    false, true = (np.append(0, np.bincount(step, own).cumsum()) for own in (~is_known, hits))
    return 100 * false / false[-1], 100 * true / is_known.sum()


def _area(x: Floats, y: Floats) -> float:
    return float(np.diff(x) @ (y[1:] + y[:-1]) / 200)


def _as_flags(name: str, flags: ArrayLike, count: int) -> NDArray[np.bool_]:
    given = np.asarray(flags)
    if given.shape != (count,) or not np.isin(given, (0, 1)).all():
        raise ValueError(f"{name} must be {count} booleans, one an item")
    return given.astype(bool)
