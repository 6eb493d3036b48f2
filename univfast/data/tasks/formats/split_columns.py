"""A column that parts the rows under another name than `split`, as `subset` or `is_valid` do."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from univfast.data.tasks.cells import as_flag, as_text, bare
from univfast.data.tasks.examples import HUB_SPLIT_NAMES
from univfast.data.tasks.formats.table_files import Table

_NAMES = "|".join(HUB_SPLIT_NAMES)
_SPLIT = re.compile(f"(?:public|private)?({_NAMES})(?:set)?")
_FLAG = re.compile(f"is({_NAMES})(?:set|image|img)?")

_Read = Callable[[str], Sequence[Any]]


def guess_roles(table: Table, names: Iterable[str], read: _Read) -> tuple[str, list[str]] | None:
    """The column, among `names`, that gives every row a split, with these splits."""
    found = {name: roles for name in names if (roles := column_roles(table, name, read))}
    sides = {tuple(role == "train" for role in roles) for roles in found.values()}
    if len(sides) == 1 and all(map(all, found.values())):
        column, roles = next(iter(found.items()))
        warnings.warn(f"{table.path}: taking the column {column!r} as the split", stacklevel=2)
        return column, roles
    if found:
        message = (
            f"{table.path}: ignoring the splits in {', '.join(found)}. To use one, name it 'split' "
            "and give every row train, val or test"
        )
        warnings.warn(message, stacklevel=2)
    return None


def column_roles(table: Table, column: str, read: _Read) -> list[str]:
    """Each row's split, or "" if it has none. Nothing, unless there are `train` and another."""
    flag = _FLAG.fullmatch(bare(column))
    if not flag and not (isinstance(s := table.sample(column), str) and s.strip()[:1].isalpha()):
        return []
    texts = list(map(as_text, read(column)))
    if flag:
        role = HUB_SPLIT_NAMES[flag[1]]
        meaning: dict[int | None, str] = {1: role, 0: "test" if role == "train" else "train"}
        known = {text: meaning.get(as_flag(text), "") for text in set(texts)}
    else:
        known = {t: HUB_SPLIT_NAMES[m[1]] for t in set(texts) if (m := _SPLIT.fullmatch(bare(t)))}
    roles = [known.get(text, "") for text in texts]
    if flag and flag[1] == "valid" and roles.count("val") > roles.count("train"):
        return []  # Most images are valid, in the everyday sense.
    return roles if {"train"} < set(roles) - {""} else []
