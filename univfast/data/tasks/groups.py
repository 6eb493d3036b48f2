"""Which rows are related, such as one patient's, and so must stay on one side of a split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from univfast.data.tasks.cells import as_text, plain_spellings
from univfast.data.tasks.task import Split

NO_GROUP = "none"


def with_groups(splits: Mapping[str, Split], cells: Sequence[Any]) -> dict[str, Split]:
    """Number the groups that `cells` name, split after split. An empty cell is a group alone."""
    texts = list(map(as_text, cells))
    spelling = plain_spellings(set(texts))
    numbers: dict[str | int, int] = {}
    groups = [numbers.setdefault(spelling[t] or row, len(numbers)) for row, t in enumerate(texts)]
    ends = np.cumsum([len(split) for split in splits.values()])
    parts = np.split(np.array(groups, np.int64), ends[:-1])
    return {r: replace(s, groups=own) for (r, s), own in zip(splits.items(), parts, strict=True)}
