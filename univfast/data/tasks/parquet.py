"""Tasks stored as Parquet with image bytes: one file, or a folder of shards named by split."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from univfast.data.images.spool import Spool
from univfast.data.tasks.examples import (
    Example,
    clean_name,
    find_column,
    split_role,
    task_from_examples,
)
from univfast.data.tasks.manifests import IMAGE_COLUMNS, LABEL_COLUMNS
from univfast.data.tasks.task import Task

_BATCH_ROWS = 64


def parquet_shards(path: Path) -> list[Path]:
    """The file itself, or the Parquet files of a folder that has no folders of images."""
    entries = [e for e in path.iterdir() if e.name[0] != "."] if path.is_dir() else [path]
    if any(entry.is_dir() for entry in entries):
        return []
    return sorted(entry for entry in entries if entry.suffix.lower() == ".parquet")


def read_parquet(name: str, path: Path, seed: int) -> Task:
    """Images are bytes or Hugging Face's `{bytes, path}`. Lists of labels make it multi-label."""
    spool, multilabel = Spool(), False
    examples: dict[str, list[Example]] = defaultdict(list)
    for shard in parquet_shards(path):
        shard_split = re.split(r"[-_.]", shard.name)[0] if path.is_dir() else "train"
        for row, (image, label, split) in enumerate(_records(shard)):
            where = f"{shard}, row {row}"
            content = image.get("bytes") if isinstance(image, dict) else image
            if not isinstance(content, bytes):
                raise ValueError(f"{where}: the image must be bytes, got {content!r:.60}")
            multilabel |= isinstance(label, list)
            labels = label if isinstance(label, list) else [label]
            if None in labels:
                raise ValueError(f"{where}: the label is missing")
            role = split_role(shard_split if split is None else split, where)
            classes = [clean_name(str(label)) for label in labels]
            examples[role].append(Example(spool.add(where, content), classes))
    return task_from_examples(name, str(path), examples, multilabel, seed)


def _records(shard: Path) -> Iterator[tuple[Any, Any, str | None]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
            header = file.schema_arrow.names
            image = header[find_column(header, IMAGE_COLUMNS, shard)]
            label = header[find_column(header, LABEL_COLUMNS, shard)]
            split = [column for column in header if column.lower() == "split"][:1]
            names = _class_names(file.schema_arrow.metadata or {}, label)
            for batch in file.iter_batches(_BATCH_ROWS, columns=[image, label, *split]):
                for record in batch.to_pylist():
                    role = str(record[split[0]]) if split else None
                    yield record[image], _named(record[label], names), role
    except pyarrow.ArrowException as error:
        raise ValueError(f"{shard} is not a readable Parquet file: {error}") from error


def _class_names(metadata: dict[bytes, bytes], column: str) -> dict[int, str]:
    """The names that Hugging Face's `datasets` records for numbered classes."""
    info = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {})
    feature = info.get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return dict(enumerate(feature.get("names", ())))


def _named(label: Any, names: dict[int, str]) -> Any:
    if isinstance(label, list):
        return [_named(item, names) for item in label]
    return names.get(label) if names else label  # An unlabelled image has the number -1.
