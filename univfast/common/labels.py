"""Classes as the few-shot methods take them: numbers or names, in any container."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from univfast.common.arrays import Array, on_host


def as_labels(name: str, labels: Any, count: int | None = None) -> NDArray[Any]:
    """An array of numbers or of strings, with `count` entries if that is given."""
    if isinstance(labels, str):
        raise TypeError(f"{name} must be a list of classes, got the one string {labels!r}")
    labels = on_host(labels)
    if isinstance(labels, set | frozenset):
        labels = sorted(labels)
    if isinstance(labels, np.ndarray) and labels.dtype != object:
        given = labels
    else:
        given = np.array(labels if hasattr(labels, "shape") else [*map(on_host, labels)], object)
    if given.ndim != 1 or count not in (None, len(given)):
        each = "an item" if count is None else f"for each of {count} items"
        raise ValueError(f"{name} must hold one class {each}, got shape {list(given.shape)}")
    if (missing := pd.isna(given)).any():
        raise ValueError(f"in {name}, the label of item {missing.argmax()} is missing")
    return np.array(given.tolist()) if given.dtype == object else given


def check_disjoint(**groups: Array) -> None:
    """Refuse a class that is in two groups, as in `check_disjoint(base=..., novel=...)`."""
    classes = {name: set(np.unique(as_labels(name, own)).tolist()) for name, own in groups.items()}
    for first, second in itertools.combinations(classes, 2):
        if shared := sorted(classes[first] & classes[second]):
            more = f", as are {len(shared) - 1} more" if len(shared) > 1 else ""
            raise ValueError(f"the class {shared[0]!r} is both {first} and {second}{more}")
