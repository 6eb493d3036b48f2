"""D-CL, diverse concept-level features: each level of a hierarchy is treated in its own way."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from univfast.data.semantics.hierarchy import Hierarchy, check_hierarchy
from univfast.features.backbones.storage import StoredModule


class ConceptLevels(StoredModule):
    """Widens scores to `names`: the concepts, then the levels above them that have no classifier.

    A superordinate is the maximum of its own score and all under it. A basic concept keeps its own
    score, or without one takes that maximum. Only subordinates are sparsified, afterwards.

    Args:
        links: `[2, links]`: a column of `names`, and a concept whose score it may take.
        subordinates: The columns to sparsify.
    """

    links: Tensor
    subordinates: Tensor

    def __init__(self, names: Sequence[str], links: Tensor, subordinates: Tensor) -> None:
        super().__init__()
        self.names = tuple(names)
        self.register_buffer("links", links)
        self.register_buffer("subordinates", subordinates)

    @classmethod
    def of(cls, hierarchy: Hierarchy, concepts: Sequence[str]) -> Self:
        check_hierarchy(hierarchy)
        if missing := [name for name in concepts if name not in hierarchy]:
            raise ValueError(
                f"the hierarchy lacks {len(missing)} of the concepts, such as {missing[0]!r}"
            )
        levels = [hierarchy.level(name) for name in concepts]
        above = {
            hierarchy.at_level(name, level)
            for name in concepts
            for level in ("basic", "superordinate")
        }
        added = sorted(above - {hierarchy.node(name) for name in concepts})
        names = [*concepts, *added]

        takers: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            if column >= len(concepts) or levels[column] == "superordinate":
                takers.setdefault(hierarchy.node(name), []).append(column)
        links = [
            (column, concept)
            for concept, name in enumerate(concepts)
            for ancestor in hierarchy.ancestors(name)
            for column in takers.get(ancestor, ())
        ]
        subordinates = [column for column, level in enumerate(levels) if level == "subordinate"]
        return cls(names, _indices(links).reshape(-1, 2).T.contiguous(), _indices(subordinates))

    def forward(self, scores: Tensor, sparsity: Callable[[Tensor], Tensor]) -> Tensor:
        takers, givers = self.links
        given = scores[..., givers]
        wide = torch.nn.functional.pad(scores, (0, len(self.names) - scores.shape[-1]))
        raised = wide.scatter_reduce(-1, takers.expand_as(given), given, "amax")
        return raised.index_copy(-1, self.subordinates, sparsity(scores[..., self.subordinates]))

    def settings(self) -> dict[str, Any]:
        return {"names": self.names, "links": self.links, "subordinates": self.subordinates}


def _indices(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64)
