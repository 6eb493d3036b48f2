"""Two sets of 28 x 28 grey images, light on black, that are large enough to learn from scratch."""

import gzip
import io
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from PIL import Image

SIDE = 28
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


class Labelled(NamedTuple):
    images: np.ndarray  # bytes [n, SIDE, SIDE]
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.images[rows], self.labels[rows])


class Splits(NamedTuple):
    train: Labelled
    held_out: Labelled
    test: Labelled


def fashion_mnist(quick: bool) -> Splits:
    """The training and held-out images are the first of the 60,000."""

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((FASHION_MNIST / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header).copy()

    known, test = (
        Labelled(
            read(f"{part}-images-idx3", 16).reshape(-1, SIDE, SIDE),
            read(f"{part}-labels-idx1", 8).astype(np.int64),
        )
        for part in ("train", "t10k")
    )
    train, others = (2000, 1500) if quick else (20_000, 10_000)
    held_out = known.take(slice(train, train + others))
    return Splits(known.take(slice(train)), held_out, test.take(slice(others)))


def omniglot(data: Path, quick: bool) -> Splits:
    """Of each character's twenty drawings, ten train, five are held out and five test."""
    table = pd.read_parquet(data / "hierarchy" / "omniglot.parquet")
    table["label"] = table.label.factorize()[0]
    table = table[table.label < 100] if quick else table
    drawings = (Image.open(io.BytesIO(png)).convert("L") for png in table.image)
    images = 255 - np.array([own.resize((SIDE, SIDE), Image.Resampling.BOX) for own in drawings])
    everything = Labelled(images, table.label.to_numpy())
    parts = np.digitize(table.groupby("label").cumcount(), [10, 15])
    return Splits(*(everything.take(parts == part) for part in range(3)))
