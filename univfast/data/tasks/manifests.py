"""Tasks listed in a CSV file: a column of image paths, one of labels, and perhaps one of splits."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

from univfast.common.spreadsheets import read_sheet
from univfast.data.images.decoding import ImageSource
from univfast.data.tasks.examples import (
    Example,
    clean_name,
    find_column,
    split_role,
    task_from_examples,
)
from univfast.data.tasks.groups import find_group
from univfast.data.tasks.task import Task

IMAGE_COLUMNS = ("image", "path", "file", "filename", "file_name", "filepath", "image_path", "img")
LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label")
_LABEL_SEPARATOR = re.compile("[;|,]")


def read_manifest(
    name: str, path: Path, seed: int, label: str | None, group: str | None, images: Path | None
) -> Task:
    """Paths start at the manifest's folder.

    The task is multi-label if the column is `labels`, or if rows give one image different labels.
    """
    sheet = read_sheet(path, (*IMAGE_COLUMNS, *LABEL_COLUMNS))
    names = [cell.strip().lower() for cell in sheet.header]
    image_column = find_column(sheet.header, IMAGE_COLUMNS, path)
    label_column = find_column(sheet.header, [label.lower()] if label else LABEL_COLUMNS, path)
    group_column = find_group(sheet.header, group, path)
    split_column = find_column(sheet.header, ["split"], path) if "split" in names else None
    lists_labels = names[label_column] == "labels"

    examples: dict[str, list[Example]] = defaultdict(list)
    for line, row in sheet.rows.items():
        where = f"{path}, line {line}"
        image, label = row[image_column].strip(), row[label_column].strip()
        if not image or not (label or lists_labels):
            raise ValueError(f"{where}: the {'label' if image else 'image'} is empty")
        if "\n" in image + label:
            raise ValueError(f"{where}: a cell runs over several lines; is a quote left open?")
        labels = _LABEL_SEPARATOR.split(label) if lists_labels else [label]
        classes = [clean_name(label.strip()) for label in labels if label.strip()]
        role = "train" if split_column is None else split_role(row[split_column], where)
        related = row[sheet.header.index(group_column.name)].strip() if group_column else ""
        file = (images or path.parent) / image.replace("\\", "/")
        examples[role].append(Example(file, classes, group=related))

    merged = {role: _one_per_image(split) for role, split in examples.items()}
    several = next((e for split in merged.values() for e in split if len(e.classes) > 1), None)
    if several and not lists_labels:
        listed = ", ".join(several.classes)
        warnings.warn(f"{path} is multi-label, as {several.image} has {listed}", stacklevel=2)
    multilabel = several is not None or any(not e.classes for s in merged.values() for e in s)
    return task_from_examples(
        name, str(path), merged if multilabel else examples, multilabel, seed, group_column
    )


def _one_per_image(examples: list[Example]) -> list[Example]:
    classes: dict[ImageSource, set[str]] = defaultdict(set)
    for example in examples:
        classes[example.image].update(example.classes)
    groups = {example.image: example.group for example in examples}
    return [
        Example(image, sorted(labels), group=groups[image]) for image, labels in classes.items()
    ]
