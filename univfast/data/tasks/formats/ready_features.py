"""Tasks of ready features: a folder of `.npy` files, or one safetensors file.

The arrays are `train_labels`, `test_labels` and, for each representation, `train_<name>` and
`test_<name>`. Without a split they are `labels` and `<name>`. `groups` mark related rows.
"""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from univfast.data.tasks.examples import clean_name, label_array, report_one_class
from univfast.data.tasks.groups import NO_GROUP, guess_group, is_group_name, with_groups
from univfast.data.tasks.labels.classes import BLANK, Labels, read_labels, read_matrix
from univfast.data.tasks.labels.unlabelled import check_whole_numbers, is_multilabel, labelled_rows
from univfast.data.tasks.splits import task_from_splits
from univfast.data.tasks.task import GroupColumn, Split, Task

EMBEDDED = "univfast-features"  # The format of what `univfast embed` writes.

_Arrays = dict[str, NDArray[Any]]


def holds_arrays(path: Path) -> bool:
    if path.is_dir():
        return (path / "labels.npy").exists() or (path / "train_labels.npy").exists()
    return path.suffix.lower() == ".safetensors"


def read_arrays(name: str, path: Path, seed: int, group: str | None) -> Task:
    """Labels are numbers or text, or a matrix of 0 and 1 for a multi-label task."""
    arrays = _load(path)
    prefixes = {r: f"{r}_" for r in ("train", "val", "test") if f"{r}_labels" in arrays}
    prefixes = prefixes or {"train": ""}
    first = next(iter(prefixes.values()))
    names = [key.removeprefix(first) for key in arrays if key.startswith(first)]
    grouping = [name for name in names if _marks_groups(name, arrays[first + name])]
    group_column = _group_column(path, arrays, list(prefixes.values()), group, grouping)
    names = [name for name in names if name not in ("labels", group, *grouping)]
    if f"{first}labels" not in arrays or not names:
        raise ValueError(
            f"{path} needs the arrays train_labels, test_labels, train_<name> and test_<name>, "
            f"and has {', '.join(arrays)}"
        )

    labels = _read_labels(path, [arrays[f"{prefix}labels"] for prefix in prefixes.values()])
    sizes = {role: len(arrays[f"{prefix}labels"]) for role, prefix in prefixes.items()}
    roles = [role for role, size in sizes.items() for _ in range(size)]
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    kept = labelled_rows(
        labels, roles, str(path), lambda row: f"{path}, {roles[row]} row {row - starts[roles[row]]}"
    )
    chosen = {
        role: [label for row in rows if (label := labels[row])] for role, rows in kept.items()
    }
    floats = arrays[f"{first}labels"].dtype.kind == "f"
    check_whole_numbers((label for own in chosen.values() for label in own), str(path), floats)
    different = {label for own in chosen.values() for label in own}
    classes = _in_order(
        {name for label in different for name in (*label.classes, *label.difficult)}
    )

    splits, groups = {}, []
    for role, rows in kept.items():
        prefix, size, own = prefixes[role], sizes[role], np.array(rows) - starts[role]
        features = {n: _features(path, arrays, prefix + n, size, like=first + n) for n in names}
        splits[role] = Split(
            (),
            label_array(chosen[role], classes, is_multilabel(different)),
            features if len(own) == size else {n: matrix[own] for n, matrix in features.items()},
            stored_rows=None if len(own) == size else own,
        )
        if group_column:
            groups += _groups(path, arrays, prefix + group_column.name, size)[own].tolist()
    report_one_class(str(path), splits, classes)
    splits = with_groups(splits, groups) if group_column else splits
    return task_from_splits(clean_name(name), str(path), classes, splits, seed, group_column)


def _load(path: Path) -> _Arrays:
    if path.is_dir():
        return {file.stem: _load_npy(file) for file in sorted(path.glob("[!.]*.npy"))}
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from error
    # float64 stays, since groups may be numbered beyond float32's whole numbers.
    narrow = {k for k, t in tensors.items() if t.is_floating_point() and t.itemsize < 4}
    arrays = {k: (t.float() if k in narrow else t).numpy() for k, t in tensors.items()}
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    if metadata.get("format") == EMBEDDED and "classes" in metadata and "labels" in arrays:
        classes = np.array(json.loads(metadata["classes"]))
        if np.isin(arrays["labels"], range(len(classes))).all():
            arrays["labels"] = classes[arrays["labels"].astype(int)]
    return arrays


def _load_npy(file: Path) -> NDArray[Any]:
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        hint = " Save text from pandas with .to_numpy().astype(str)" * (
            "object" in str(error).lower()
        )
        raise ValueError(f"{file} is not an array of numbers or text: {error}{hint}") from error


def _read_labels(path: Path, parts: list[NDArray[Any]]) -> Labels:
    parts = [part[:, 0] if part.shape[1:] == (1,) else part for part in parts]
    shapes = [part.shape for part in parts]
    if len({shape[1:] for shape in shapes}) > 1 or any(len(s) not in (1, 2) for s in shapes):
        raise ValueError(f"{path}: labels must be [rows] or [rows, classes], got {shapes}")
    if parts[0].ndim == 1:
        return read_labels([cell for part in parts for cell in part.tolist()], f"{path}: labels")
    every = np.concatenate(parts)
    blank = every != every
    if not (np.isin(every, (-1, 0, 1)) | blank).all():
        raise ValueError(f"{path}: a matrix of labels must hold only 0 and 1")
    return read_matrix(np.where(blank, BLANK, every), list(map(str, range(every.shape[1]))))


def _in_order(classes: set[str]) -> list[str]:
    numbered = all(name.removeprefix("-").isdecimal() for name in classes)
    return sorted(sorted(classes), key=int) if numbered else sorted(classes)


def _group_column(
    path: Path, arrays: _Arrays, prefixes: list[str], group: str | None, grouping: list[str]
) -> GroupColumn | None:
    if group == NO_GROUP:
        return None
    name = group or "groups"
    if any(_is_column(arrays.get(prefix + name)) for prefix in ("", *prefixes)):
        return GroupColumn(name, guessed=False)
    if group:
        raise ValueError(f"{path} has no array {prefixes[0]}{group} for --group")
    guess = guess_group(grouping, path)
    return GroupColumn(guess, guessed=True) if guess else None


def _marks_groups(name: str, array: NDArray[Any]) -> bool:
    """A matrix named `video` is a representation."""
    return is_group_name(name) and _is_column(array) and (array.ndim == 1 or name == "groups")


def _is_column(array: NDArray[Any] | None) -> bool:
    return array is not None and array.shape[1:] in ((), (1,))


def _groups(path: Path, arrays: _Arrays, key: str, rows: int) -> NDArray[Any]:
    if not _is_column(arrays.get(key)) or arrays[key].size != rows:
        raise ValueError(f"{path} needs an array {key} with a group for each of {rows} labels")
    return arrays[key].reshape(rows)


def _features(path: Path, arrays: _Arrays, key: str, rows: int, like: str) -> NDArray[np.float32]:
    if key not in arrays:
        raise ValueError(f"{path} has {like}, but no {key}")
    matrix = arrays[key]
    if matrix.ndim != 2 or matrix.shape != (rows, arrays[like].shape[1]) or not matrix.size:
        raise ValueError(
            f"{path}: {key} must have a row for each of {rows} labels, and the same columns in "
            f"every split; got the shape {matrix.shape}"
            + ". If it marks related rows, name it with --group"
            * (matrix.ndim == 1)
        )
    if matrix.dtype.kind not in "biuf" or not np.isfinite([matrix.min(), matrix.max()]).all():
        raise ValueError(f"{path}: {key} must hold only finite numbers")
    return np.asarray(matrix, np.float32)
