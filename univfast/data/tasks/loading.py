"""Tell what kind of task a path or name is, and read it."""

import os
from pathlib import Path

from univfast.data.tasks.arrays import holds_arrays, read_arrays
from univfast.data.tasks.folders import read_folders
from univfast.data.tasks.manifests import read_manifest
from univfast.data.tasks.parquet import parquet_shards, read_parquet
from univfast.data.tasks.published import PREFIX, read_published
from univfast.data.tasks.task import Task


def load_task(
    source: str | os.PathLike[str],
    seed: int = 0,
    *,
    label: str | None = None,
    group: str | None = None,
    images: str | os.PathLike[str] | None = None,
) -> Task:
    """List the images of a task, without decoding them.

    Args:
        source: Class folders, a CSV manifest, Parquet, ready features, or `torchvision/<name>`.
        seed: Decides the test images of a task that names none.
    """
    path = Path(os.path.abspath(source))  # noqa: PTH100  # resolve() would rename a link.
    if not path.exists():
        if str(source).startswith(PREFIX):
            return read_published(str(source), seed)
        raise ValueError(f"the task {source} does not exist")
    name = path.name if path.is_dir() else path.stem
    if holds_arrays(path):
        return read_arrays(name, path, seed)
    if parquet_shards(path):
        return read_parquet(name, path, seed)
    if path.is_dir():
        return read_folders(name, path, seed)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_manifest(
            name, path, seed, label, group, Path(images).absolute() if images else None
        )
    raise ValueError(f"the task {source} is not a folder, or a .csv, .parquet or .safetensors file")
