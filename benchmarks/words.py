"""Reading word vectors, and naming items from a vocabulary of 300,000."""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from benchmarks.harness import Case
from univfast.data import WordVectors
from univfast.fewshot import SSVoc

WORDS, DIM, K = 300_000, 300, 5


def word_file(device: torch.device) -> Iterator[Case]:
    """No word here holds a space, which the peers could not read."""
    for count, dim in [(20_000, 50), (30_000, 300)] if device.type == "cpu" else []:
        rows = [" ".join(f"{v:.5g}" for v in row) for row in torch.randn(1000, dim).tolist()]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "glove.txt"
            path.write_text("".join(f"word{i} {rows[i % len(rows)]}\n" for i in range(count)))
            fields = [("word", object), ("vector", np.float32, dim)]
            yield Case(
                f"{count:,} x {dim}",
                lambda: WordVectors.read(path),
                {
                    "pandas": lambda: pd.read_csv(
                        path, sep=" ", header=None, quoting=csv.QUOTE_NONE, na_filter=False
                    ),
                    "numpy": lambda: np.loadtxt(path, fields, comments=None, delimiter=" "),
                },
                path.stat().st_size + 4 * count * dim,
            )


def vocabulary_search(device: torch.device) -> Iterator[Case]:
    vectors = torch.randn(WORDS, DIM)
    words = WordVectors(map(str, range(WORDS)), vectors.numpy())
    labels = torch.arange(50).repeat(20)
    items = (vectors[labels] + torch.randn(len(labels), DIM)).to(device)
    model = SSVoc().fit(items, labels, vectors[:50])
    centre = torch.from_numpy(model.centre_).to(device)

    def whole_vocabulary(rows: torch.Tensor) -> object:
        bank = F.normalize(F.normalize(vectors.to(device)).sub_(centre))
        return [(some @ bank.T).topk(K) for some in model.transform(rows).split(256)]

    for count in (10, 500):
        yield Case(
            f"{count:,} x {WORDS:,} words, {DIM} dimensions",
            lambda: model.search(items[:count], words, K),
            {"torch": lambda: whole_vocabulary(items[:count])},
            vectors.nbytes,
            2 * count * vectors.numel(),
        )
