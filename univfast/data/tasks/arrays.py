"""Tasks of ready features: a folder of `.npy` files, or one safetensors file.

The arrays are `train_labels`, `test_labels` and, for each representation, `train_<name>` and
`test_<name>`. Without a split they are `labels` and `<name>`.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from univfast.data.tasks.examples import clean_name, without_spare_split
from univfast.data.tasks.splits import task_from_splits
from univfast.data.tasks.task import Split, Task

_Arrays = dict[str, NDArray[Any]]


def holds_arrays(path: Path) -> bool:
    if path.is_dir():
        return (path / "labels.npy").exists() or (path / "train_labels.npy").exists()
    return path.suffix.lower() == ".safetensors"


def read_arrays(name: str, path: Path, seed: int) -> Task:
    """Labels are numbers or text, or a matrix of 0 and 1 for a multi-label task."""
    arrays = _load(path)
    prefixes = {r: f"{r}_" for r in ("train", "val", "test") if f"{r}_labels" in arrays}
    prefixes = dict(without_spare_split(str(path), prefixes)) or {"train": ""}
    first = next(iter(prefixes.values()))
    names = [key.removeprefix(first) for key in arrays if key.startswith(first)]
    if "labels" not in names or len(names) < 2:
        raise ValueError(
            f"{path} needs the arrays train_labels, test_labels, train_<name> and test_<name>, "
            f"and has {', '.join(arrays)}"
        )
    names.remove("labels")

    classes, labels = _number_classes(path, [arrays[f"{p}labels"] for p in prefixes.values()])
    splits = {}
    for (role, prefix), split_labels in zip(prefixes.items(), labels, strict=True):
        features = {
            name: _features(path, arrays, prefix + name, len(split_labels), like=first + name)
            for name in names
        }
        splits[role] = Split((), split_labels, features)
    return task_from_splits(clean_name(name), str(path), classes, splits, seed)


def _load(path: Path) -> _Arrays:
    if path.is_dir():
        return {file.stem: _load_npy(file) for file in sorted(path.glob("[!.]*.npy"))}
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from error
    return {k: (t.float() if t.is_floating_point() else t).numpy() for k, t in tensors.items()}


def _load_npy(file: Path) -> NDArray[Any]:
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is not an array of numbers or text: {error}") from error


def _number_classes(
    path: Path, labels: list[NDArray[Any]]
) -> tuple[list[str], list[NDArray[np.int64]]]:
    labels = [part[:, 0] if part.shape[1:] == (1,) else part for part in labels]
    shapes = [part.shape for part in labels]
    if len({shape[1:] for shape in shapes}) > 1 or any(len(s) not in (1, 2) for s in shapes):
        raise ValueError(f"{path}: labels must be [rows] or [rows, classes], got {shapes}")
    every = np.concatenate(labels)
    if every.ndim == 2:
        if not np.isin(every, (0, 1)).all():
            raise ValueError(f"{path}: a matrix of labels must hold only 0 and 1")
        return [str(c) for c in range(every.shape[1])], [part.astype(np.int64) for part in labels]
    if every.dtype.kind == "f" and (every != every.round()).any():
        raise ValueError(f"{path}: labels must be whole numbers or text")
    classes, numbers = np.unique(every, return_inverse=True)
    return classes.astype(str).tolist(), np.split(numbers, np.cumsum(shapes)[:-1])


def _features(path: Path, arrays: _Arrays, key: str, rows: int, like: str) -> NDArray[np.float32]:
    if key not in arrays:
        raise ValueError(f"{path} has {like}, but no {key}")
    matrix = arrays[key]
    if matrix.ndim != 2 or matrix.shape != (rows, arrays[like].shape[1]) or not matrix.size:
        raise ValueError(
            f"{path}: {key} must have a row for each of {rows} labels, and the same columns in "
            f"every split; got the shape {matrix.shape}"
        )
    if matrix.dtype.kind not in "biuf" or not np.isfinite(matrix).all():
        raise ValueError(f"{path}: {key} must hold only finite numbers")
    return np.asarray(matrix, np.float32)
