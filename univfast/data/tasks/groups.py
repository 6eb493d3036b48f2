"""Which rows are related, such as one patient's, and so must stay on one side of a split."""

import re
import shlex
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from univfast.data.tasks.cells import (
    NOT_A_NUMBER,
    as_text,
    bare,
    plain_number,
    plain_spellings,
)
from univfast.data.tasks.task import Split

NO_GROUP = "none"

_ENDING = "s?(u?ids?|instanceuid|no|nr|num|number|name|code)?"
_GROUP = re.compile(f"(group|patient|subject|video){_ENDING}")
# These have several images as a rule, but may as well describe the picture.
_UNIT = re.compile(
    "(lesion|case|slide|study|participant|series|exam|scan|specimen|donor|session|sequence|clip)"
    + _ENDING
)
_NOBODY = NOT_A_NUMBER | {"-1", "-", "--", "?", "none", "unknown", "unk", "missing"}


def is_group_name(name: str) -> bool:
    return bool(_GROUP.fullmatch(bare(name)))


def is_id_name(name: str) -> bool:
    return bare(name).endswith("id") or bool(_UNIT.fullmatch(bare(name)))


def guess_group(names: Iterable[str], source: object) -> str | None:
    """The one name that says it holds groups. `patient_name` gives way to `patient_id`."""
    words = {name: match[1] for name in names if (match := _GROUP.fullmatch(bare(name)))}
    plain = {name: word for name, word in words.items() if bare(name) in (word, f"{word}id")}
    found = [name for name, word in words.items() if name in plain or word not in plain.values()]
    if len(found) > 1:
        raise ValueError(
            f"{source} has the columns {', '.join(found)}, any of which may mark related images: "
            "pick one with --group COLUMN, or pass --group none"
        )
    return found[0] if found else None


def group_names(cells: Iterable[Any]) -> list[str]:
    """One spelling for each group, and none for a placeholder such as `unknown`."""
    texts = list(map(as_text, cells))
    spelling = plain_spellings({t for t in set(texts) if plain_number(t).lower() not in _NOBODY})
    return [spelling.get(text, "") for text in texts]


def check_uncrossed(
    source: object, column: str, names: Sequence[str], labels: Sequence[Hashable], trained: int
) -> None:
    """Speak up if a column that is not the group has ids in the first `trained` rows and after."""
    crossing = set(names[:trained]).intersection(names[trained:]) - {""}
    pairs = {(label, name) for label, name in zip(labels, names, strict=True) if name}
    # Two values are an attribute, and one value a class is only another name for the class.
    if not crossing or len({*names} - {""}) <= 2 or len(pairs) == len(dict(pairs)):
        return
    message = (
        f"{source}: {len(crossing)} value(s) of {column!r}, such as {min(crossing)!r:.60}, are on "
        "both sides of the split. If the column marks related images, which would inflate the "
        f"scores, pass --group {shlex.quote(column)}. If it does not, pass --group none"
    )
    if _UNIT.fullmatch(bare(column)):
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def with_groups(splits: Mapping[str, Split], cells: Sequence[Any]) -> dict[str, Split]:
    """Number the groups that `cells` name, split after split. An empty cell is a group alone."""
    numbers: dict[str | int, int] = {}
    groups = [
        numbers.setdefault(n or row, len(numbers)) for row, n in enumerate(group_names(cells))
    ]
    ends = np.cumsum([len(split) for split in splits.values()])
    parts = np.split(np.array(groups, np.int64), ends[:-1])
    return {r: replace(s, groups=own) for (r, s), own in zip(splits.items(), parts, strict=True)}
