"""Folders of tables, as Hugging Face's `datasets` and competitions lay them out."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from univfast.data.tasks.examples import HUB_SPLIT_NAMES, SPLIT_NAMES, roles_in
from univfast.data.tasks.formats import columns
from univfast.data.tasks.formats.class_folders import holds_classes, is_visible, lacks_classes
from univfast.data.tasks.formats.columns import Choices
from univfast.data.tasks.formats.dataset_cards import ClassNames, read_card
from univfast.data.tasks.formats.metadata_folders import with_folder_columns
from univfast.data.tasks.formats.shards import (
    METADATA,
    assign_roles,
    check_complete,
    place_of,
    report_ignored,
)
from univfast.data.tasks.formats.table_files import Table, open_table
from univfast.data.tasks.groups import NO_GROUP

_DEPTH = 3  # As in `config/data/train/0000.parquet`.
# Of a folder with several kinds of table, the first kind is read.
_BINARY = (".parquet", ".arrow")
_KINDS = (*_BINARY, ".jsonl", ".csv", ".tsv")
_SPLIT_SHARD = "data/*-of-*.parquet"

_Splits = Mapping[str, Sequence[Path]]  # The files, by the name of their split.


def names_config(path: Path) -> bool:
    """Whether `path` is `<repository>/<configuration>`, which need be no folder."""
    return bool(read_card(path.parent).patterns.get(path.name))


def find_tables(path: Path, choices: Choices) -> list[Table]:
    """The tables of a file, folder or configuration, with their splits. Class folders have none."""
    if path.is_file():
        return _with_card_names([open_table(path, choices.header_words)], None)
    root, config, splits = _declared(path) or _discovered(path, choices)
    roles = assign_roles(splits, path)
    tables, ignored = [], set()
    for split, files in splits.items():
        if split in roles or not roles:
            check_complete(files)
        for file in files:
            if roles and split not in roles and roles_in(split):
                ignored.add(split)
            elif split in roles or not roles or _has_split_column(file):
                table = open_table(file, choices.header_words)
                tables.append(replace(table, role=roles.get(split)))
            else:
                ignored.add(split or file.name)
    if not roles and len(splits) > 1 and len({frozenset(t.header) for t in tables}) > 1:
        raise _several_configs(root, [str(table.path.relative_to(root)) for table in tables])
    tables = _with_card_names(tables, config)
    if tables and all(table.path.stem == METADATA for table in tables):
        tables = with_folder_columns(tables, root, choices)
    report_ignored(ignored, path)
    return tables


def find_listing(folder: Path) -> Path | None:
    """The table, such as `labels.csv`, that labels the images where no folder does."""
    files = (f for f in sorted(folder.glob("[!.]*")) if f.suffix.lower() in _KINDS and f.is_file())
    found = [file for file in files if "submission" not in file.name.lower()]
    if not found or not lacks_classes(folder):
        return None
    if len(found) > 1:
        raise ValueError(
            f"{folder} has no class folders, and the tables {', '.join(f.name for f in found)}: "
            f"name the one with the labels, as in {found[0]} --images {folder}"
        )
    return found[0]


def _has_split_column(file: Path) -> bool:
    return file.suffix == ".parquet" and bool(columns.find(open_table(file, ()), "split"))


def _declared(path: Path) -> tuple[Path, str, _Splits] | None:
    """The files that the repository's card lists, if they are tables."""
    root = path.parent if names_config(path) else path
    card = read_card(root)
    if not any(card.patterns.values()):
        return None
    if root != path:
        config = path.name
    elif len(card.patterns) == 1:
        (config,) = card.patterns
    elif (config := card.default) in card.patterns:
        others = ", ".join(name for name in card.patterns if name != config)
        warnings.warn(f"reading {config}, the default of {root}, and not {others}", stacklevel=2)
    else:
        raise _several_configs(root, list(card.patterns))
    matches = {split: list(_matches(root, own)) for split, own in card.patterns[config].items()}
    splits = {s: [f for f in files if f.suffix.lower() in _KINDS] for s, files in matches.items()}
    if not any(splits.values()):
        return None
    for split, files in matches.items():
        if not files and split in HUB_SPLIT_NAMES:
            raise ValueError(
                f"{root} is missing the shards of its {split} split, which its README.md gives "
                f"as {', '.join(card.patterns[config][split])}"
            )
    return root, config, splits


def _matches(root: Path, patterns: Sequence[str]) -> Iterator[Path]:
    for pattern in patterns:
        if not Path(pattern).is_absolute():
            found = root.glob(f"{pattern}/*" if pattern.endswith("**") else pattern)
            yield from sorted(file for file in found if is_visible(file.name) and not file.is_dir())


def _discovered(root: Path, choices: Choices) -> tuple[Path, str | None, _Splits]:
    configs: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in _table_files(root, choices):
        place = place_of(file, root)
        configs[place.config][place.split].append(file)
    # Tables that belong to no split, such as a list of classes, make no configuration.
    with_splits = {c: splits for c, splits in configs.items() if assign_roles(splits, root)}
    chosen = with_splits or configs
    if len(chosen) > 1:
        raise _several_configs(root, [config or "data" for config in chosen])
    config, splits = next(iter(chosen.items()), ("", {}))
    shards = [file for files in splits.values() for file in files if file.stem != METADATA]
    if not with_splits and len(folders := {file.parent for file in shards}) > 1:
        raise _several_configs(root, sorted(str(folder.relative_to(root)) for folder in folders))
    return root, config or None, _with_whole_train(splits, choices)


def _with_whole_train(splits: _Splits, choices: Choices) -> _Splits:
    """To `datasets`, `train_b` is more of `train`, unless its shards are named as a split's are."""
    train = next((name for name in splits if SPLIT_NAMES.get(name.lower()) == "train"), None)
    if train is None:
        return splits

    def header(name: str) -> set[str]:
        return set(open_table(splits[name][0], choices.header_words).header)

    more = [
        name
        for name, files in splits.items()
        if roles_in(name) == {"train"}
        and name.lower() not in SPLIT_NAMES
        and not files[0].match(_SPLIT_SHARD)
        and header(name) == header(train)
    ]
    if more:
        warnings.warn(f"reading {', '.join(more)} as part of {splits[train][0]}", stacklevel=2)
    whole = [file for name in (train, *more) for file in splits[name]]
    return {name: files for name, files in splits.items() if name not in more} | {train: whole}


def _table_files(root: Path, choices: Choices) -> list[Path]:
    """The tables that make up the task. Stray ones abound, and class folders come before them."""
    files = sorted(_walk(root))
    metadata = [file for file in files if file.stem == METADATA]
    shards = [file for file in files if file.stem != METADATA]
    in_splits = [f for f in shards if roles_in(f.stem) or roles_in(place_of(f, root).split)]
    wants_columns = choices.label or choices.group not in (None, NO_GROUP)
    if shards and not (in_splits and wants_columns) and holds_classes(root):
        shards = [file for file in shards if file.match(_SPLIT_SHARD)]
        passed_over = [file.name for file in in_splits if roles_in(file.stem)]
        if passed_over and not shards and not metadata:
            message = f"reading the class folders of {root}; to read {passed_over[0]}, pass --label"
            warnings.warn(message, stacklevel=2)
    kinds = {file.suffix.lower() for file in in_splits}
    return (
        _of_one_kind(shards, kinds.intersection(_BINARY))
        or _of_one_kind(metadata, _KINDS)
        or _of_one_kind(shards, kinds)
        or _of_one_kind(shards, _BINARY)
    )


def _walk(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root, followlinks=True):
        deep = len(Path(folder).relative_to(root).parts) >= _DEPTH
        children[:] = [] if deep else filter(is_visible, children)
        files = (Path(folder, n) for n in names if n.lower().endswith(_KINDS) and is_visible(n))
        # `datasets` caches what it computes beside what it saved.
        yield from (file for file in files if not file.match("cache-*.arrow"))


def _of_one_kind(files: Sequence[Path], kinds: Collection[str]) -> list[Path]:
    by_kind = ([f for f in files if f.suffix.lower() == kind] for kind in _KINDS if kind in kinds)
    return next(filter(None, by_kind), [])


def _several_configs(root: Path, names: Sequence[str]) -> ValueError:
    return ValueError(
        f"{root} holds several data sets ({', '.join(names)}): name one, as in {root / names[0]}"
    )


def _with_card_names(tables: Sequence[Table], config: str | None) -> list[Table]:
    names = _card_names(tables[0].path, config) if tables else {}
    return [replace(table, class_names={**names, **table.class_names}) for table in tables]


def _card_names(file: Path, config: str | None) -> ClassNames:
    """The class names in the nearest card above `file`, if that card is about it."""
    for root in file.parents[: _DEPTH + 1]:
        card = read_card(root)
        if not card.names:
            continue
        own = place_of(file, root).config
        declaring = (
            name
            for name, splits in card.patterns.items()
            if any(file in _matches(root, patterns) for patterns in splits.values())
        )
        if config is None or config not in card.names:
            config = next(declaring, own.rpartition("/")[2])
        if config in card.names:
            return card.names[config]
        if len(card.names) == 1 and not own:
            return next(iter(card.names.values()))
    return {}
