"""Tables with a vector for each class or word, and an exact search through one of any size."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from univfast.common.arrays import as_tensor, on_host
from univfast.data import WordVectors
from univfast.ops import knn, topk

_BLOCK_VALUES = 1 << 21


class Descriptions:
    """`WordVectors`, a `DataFrame` or dict by class, or an array whose row c describes class c.

    A `DataFrame`'s columns are put in the order of `columns`, if both have names.
    """

    def __init__(self, table: Any, columns: list[str] | None = None) -> None:
        self.columns = None
        if isinstance(table, Mapping):
            rows = {name: on_host(row) for name, row in table.items()}
            table = pd.DataFrame.from_dict(rows, orient="index")
        if isinstance(table, pd.DataFrame) and table.columns.inferred_type == "string":
            self.columns = table.columns.tolist()
            if columns not in (None, self.columns):
                if missing := [name for name in columns or () if name not in table]:
                    raise ValueError(f"the table lacks the column {missing[0]!r}, which fit had")
                table = table[columns]
        if isinstance(table, str | os.PathLike):
            raise TypeError(f"expected vectors, got a path: use WordVectors.read({str(table)!r})")
        self._words = table if isinstance(table, WordVectors) else None
        if self._words is not None:
            self.names = pd.Index(np.fromiter(self._words, object), dtype=object, copy=False)
            self.vectors = self._words.vectors
            return
        self.vectors = np.asarray(on_host(table))
        if self.vectors.dtype.kind not in "biuf":
            try:
                self.vectors = pd.DataFrame(table).astype(np.float32).to_numpy()
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"descriptions must be numbers, with any names in the index: {error}"
                ) from None
        if self.vectors.ndim != 2 or not self.vectors.size:
            raise ValueError(
                f"descriptions must have a row for each class, got shape {list(self.vectors.shape)}"
            )
        self.names = table.index if isinstance(table, pd.DataFrame) else pd.RangeIndex(len(table))
        if self.names.has_duplicates:
            twice = self.names[self.names.duplicated()].tolist()[0]
            raise ValueError(f"the class {twice!r} has two descriptions")

    def lookup(self, classes: NDArray[Any]) -> Tensor:
        if self._words is not None:
            return torch.from_numpy(self._words.lookup(classes.tolist()))
        rows = self.names.get_indexer(classes)
        check_classes(classes, rows < 0, "has no row in the descriptions")
        return torch.tensor(self.vectors[rows], dtype=torch.float32)

    def nearest(
        self, queries: Tensor, k: int, embed: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The k highest inner products with `embed(vectors)`, and their rows, block by block.

        The embeddings must be equally long, so that the nearest have the highest products. Those
        that are zero or not finite are passed over, and fewer than k come back if fewer are left.
        """
        scores = queries.new_empty(len(queries), 0)
        rows = scores.long()
        for embeddings, own in self._blocks(embed, queries.device):
            found, more = _max_inner_products(queries, embeddings, min(k, len(embeddings)))
            scores, rows = torch.cat([scores, found], 1), torch.cat([rows, own[more]], 1)
            scores, order = topk(scores, min(k, scores.shape[1]))
            rows = rows.gather(1, order)
        return scores, rows

    def _blocks(
        self, embed: Callable[[Tensor], Tensor], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        size = max(1, _BLOCK_VALUES // self.vectors.shape[1])
        for start in range(0, len(self.vectors), size):
            block = as_tensor("the descriptions", self.vectors[start : start + size])
            embeddings = embed(block.to(device, torch.float32))
            if len(usable := (embeddings.norm(dim=1) > 0).nonzero()[:, 0]):
                yield (
                    embeddings if len(usable) == len(embeddings) else embeddings[usable],
                    start + usable,
                )


def _max_inner_products(queries: Tensor, embeddings: Tensor, k: int) -> tuple[Tensor, Tensor]:
    distances, rows = knn(queries, embeddings, k)
    return (
        queries.square().sum(1, keepdim=True) + embeddings[0].square().sum() - distances
    ) / 2, rows


def check_classes(classes: NDArray[Any], invalid: NDArray[np.bool_] | Tensor, problem: str) -> None:
    if names := classes[on_host(invalid)].tolist():
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise ValueError(f"the class {names[0]!r}{more} {problem}")
