"""torchvision's data sets as tasks, with the splits that transfer studies use."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from univfast.common.locations import cache_home
from univfast.common.sampling import first_of_each
from univfast.data.images.spool import Spool
from univfast.data.tasks.examples import Example, task_from_examples
from univfast.data.tasks.formats.class_folders import class_examples
from univfast.data.tasks.task import Task

PREFIX = "torchvision/"
_CALTECH_SHOTS = 30

_Open = Callable[..., Any]  # A torchvision class that knows its root.
_Examples = dict[str, list[Example]]


def read_published(source: str, seed: int) -> Task:
    """Read `torchvision/<name>=<root>` where it lies, or download `torchvision/<name>` once."""
    from torchvision import datasets

    name, _, folder = source.removeprefix(PREFIX).partition("=")
    name = name.lower().replace("-", "")
    if name not in _DATA_SETS:
        raise ValueError(f"unknown data set {source!r}: expected one of {', '.join(_DATA_SETS)}")
    class_name, read = _DATA_SETS[name]
    root = Path(folder).expanduser().absolute() if folder else cache_home() / "datasets" / name
    # torchvision would unpack some archives on every call, and take half of others for the whole.
    complete = root / ".complete"
    download = not folder and not complete.exists()
    try:
        examples = read(partial(getattr(datasets, class_name), root, download=download))
    except (RuntimeError, OSError, ElementTree.ParseError) as error:
        cause = str(error).partition(" You can use download")[0]
        verb = "download" if download else "read"
        raise OSError(f"cannot {verb} {PREFIX}{name} in {root}: {cause}") from error
    if download:
        complete.touch()
    return task_from_examples(name, source, examples, multilabel=name == "voc07", seed=seed)


def _voc07(open_split: _Open) -> _Examples:
    def example(image: str, annotation: str) -> Example:
        clear: list[str] = []
        difficult: list[str] = []
        for item in ElementTree.parse(annotation).iterfind("object"):
            is_difficult = item.findtext("difficult", "0").strip() == "1"
            (difficult if is_difficult else clear).append(item.findtext("name", "").strip())
        return Example(Path(image), clear, difficult)

    splits = {"train": open_split("2007", "trainval"), "test": open_split("2007", "test")}
    return {role: list(map(example, s.images, s.annotations)) for role, s in splits.items()}


def _caltech101(open_split: _Open) -> _Examples:
    """It has no split; the custom is 30 training images of each class, and no background class."""
    data = open_split()
    found = class_examples(Path(data.root) / "101_ObjectCategories")
    examples = [example for example in found if example.classes[0] in data.categories]
    _, labels = np.unique([example.classes[0] for example in examples], return_inverse=True)
    chosen = set(first_of_each(labels, _CALTECH_SHOTS, seed=0))
    return {
        "train": [example for row, example in enumerate(examples) if row in chosen],
        "test": [example for row, example in enumerate(examples) if row not in chosen],
    }


def _files(training_splits: tuple[str, ...], open_split: _Open) -> _Examples:
    def examples(split: str) -> list[Example]:
        data = open_split(split=split, loader=Path)  # This loader yields paths, and opens nothing.
        return [Example(path, [data.classes[label]]) for path, label in data]

    train = [example for split in training_splits for example in examples(split)]
    return {"train": train, "test": examples("test")}


def _cifar(open_split: _Open) -> _Examples:
    spool = Spool()

    def examples(role: str) -> list[Example]:
        data = open_split(train=role == "train")
        ppm_header = b"P6 32 32 255\n"
        return [
            Example(
                spool.add(f"{role} {row}", ppm_header + pixels.tobytes()), [data.classes[label]]
            )
            for row, (pixels, label) in enumerate(zip(data.data, data.targets, strict=True))
        ]

    return {role: examples(role) for role in ("train", "test")}


_DATA_SETS: dict[str, tuple[str, Callable[[_Open], _Examples]]] = {
    "caltech101": ("Caltech101", _caltech101),
    "cifar10": ("CIFAR10", _cifar),
    "cifar100": ("CIFAR100", _cifar),
    "dtd": ("DTD", partial(_files, ("train", "val"))),
    "flowers102": ("Flowers102", partial(_files, ("train", "val"))),
    "food101": ("Food101", partial(_files, ("train",))),
    "voc07": ("VOCDetection", _voc07),
}
