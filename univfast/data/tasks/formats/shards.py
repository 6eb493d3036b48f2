"""The split and the configuration that a table's path tells of, and whether a shard is missing."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from univfast.data.tasks.examples import HUB_SPLIT_NAMES, SPLIT_NAMES, roles_in

METADATA = "metadata"
_COUNTED = re.compile(r"(.*?)[-_.]?(\d+)[-_]of[-_](\d+).*")
_NUMBERED = re.compile(r"(.*?)[-_. ]?(?:part|shard)?[-_]?(\d+)(?:[-.].*)?")
# The Hub's conversions cut large splits short, or into several folders; Spark names the column.
_SPLIT_FOLDER = re.compile(r"(?:partial-|split=)?(.*?)(?:-part\d+)?", re.DOTALL)
_NAMELESS = ("", "data", "part", "shard", METADATA)


class Place(NamedTuple):
    """A file's configuration, as a path, and the name of its split. Either may be empty."""

    config: str
    split: str


def place_of(file: Path, root: Path) -> Place:
    folders = list(file.relative_to(root).parts[:-1])
    names = [match[1] for folder in folders if (match := _SPLIT_FOLDER.fullmatch(folder))]
    match = _COUNTED.fullmatch(file.stem) or _NUMBERED.fullmatch(file.stem)
    split = match[1] if match else file.name.partition(".")[0]
    depth = next((d for d, name in enumerate(names) if name.lower() in HUB_SPLIT_NAMES), None)
    if depth is None and split in _NAMELESS:
        depth = len(folders) - 1 if folders and folders[-1] != "data" else None
        split = ""
    if depth is not None:
        folders, split = folders[:depth], names[depth]
    return Place("/".join(folders).removesuffix("/data") if folders != ["data"] else "", split)


def assign_roles(names: Collection[str], source: Path) -> dict[str, str]:
    """The splits to use, with their roles. `test_contrast` is not `test`; `pets_test` may be."""
    roles: dict[str, str] = {}
    for known in (SPLIT_NAMES, HUB_SPLIT_NAMES):
        taken = set(roles.values())
        for name in sorted(names):
            if (role := known.get(name.lower())) and role not in taken:
                if other := next((n for n in roles if roles[n] == role), None):
                    raise ValueError(f"{other} and {name} in {source} are both the {role} split")
                roles[name] = role
    exact = set(roles.values())
    for role in ("train",) if exact - {"train"} else ("train", "val", "test"):
        if role in exact:
            continue
        loose = [name for name in names if roles_in(name) == {role}]
        # Beside a plain `train`, a word after `test_` makes another split.
        if "train" in exact:
            loose = [n for n in loose if not re.match(r"[a-z]+_(?!(set|data|labels)$)", n, re.I)]
        if role == "train" or len({name.partition("-")[0] for name in loose}) == 1:
            roles |= dict.fromkeys(loose, role)
    return roles


def report_ignored(names: Iterable[str], source: Path) -> None:
    if listed := ", ".join(sorted(names)):
        message = f"ignoring {listed} in {source}: splits are named train, test or val"
        warnings.warn(message, stacklevel=2)


def check_complete(files: Iterable[Path]) -> None:
    """Refuse a split whose numbered shards have a gap, or are left over from two exports."""
    counted, numbered = defaultdict(list), defaultdict(list)
    for file in files:
        if match := _COUNTED.fullmatch(file.stem):
            counted[file.parent, match[1]].append((file, match))
        elif match := _NUMBERED.fullmatch(file.stem):
            numbered[file.parent, match[1]].append((file, match))
    for shards in counted.values():
        totals = {int(match[3]) for _, match in shards}
        numbers = {int(match[2]) for _, match in shards}
        if len(totals) > 1 or len(numbers) < len(shards):
            names = ", ".join(file.name for file, _ in shards[:4])
            raise ValueError(f"{shards[0][0].parent} mixes shards of several exports: {names}")
        total = totals.pop()
        first = int(total in numbers)
        _check_numbers(numbers, range(first, first + total), *shards[0])
    for (_, prefix), shards in numbered.items():
        numbers = {int(match[2]) for _, match in shards}
        if min(numbers) <= 1 or shards[0][1][2].startswith("0"):  # Otherwise years, perhaps.
            first = min(*numbers, 1) if prefix else 0
            _check_numbers(numbers, range(first, max(numbers)), *shards[0])


def _check_numbers(numbers: set[int], expected: range, file: Path, match: re.Match[str]) -> None:
    if (missing := next((n for n in expected if n not in numbers), None)) is not None:
        start, end = match.span(2)
        name = f"{file.name[:start]}{missing:0{end - start}}{file.name[end:]}"
        raise ValueError(f"the shard {name} is missing from {file.parent}")
