"""Which rows are related, such as one patient's, and so must stay on one side of a split."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from univfast.data.tasks.task import GroupColumn

NO_GROUP = "none"
GROUP_COLUMNS = (
    "group",
    "group_id",
    "patient",
    "patient_id",
    "subject",
    "subject_id",
    "video",
    "video_id",
)


def find_group(header: Sequence[str], group: str | None, source: object) -> GroupColumn | None:
    if group == NO_GROUP:
        return None
    found = [
        c for c in header if c.strip().lower() in ([group.lower()] if group else GROUP_COLUMNS)
    ]
    if group and not found:
        raise ValueError(f"{source} has no column {group!r} for --group")
    if len(found) > 1:
        raise ValueError(f"{source} has the columns {', '.join(found)}: pick one with --group")
    return GroupColumn(found[0], guessed=group is None) if found else None


def number_groups(names: Sequence[str]) -> NDArray[np.int64]:
    """A row without a name is a group of its own."""
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(n or row, len(numbers)) for row, n in enumerate(names)])
