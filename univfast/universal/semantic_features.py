"""Semantic features: Semfeat, content-based sparsity, CLE and D-CL over a bank of concepts."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from univfast import ops
from univfast.common.arrays import Array, keeps_array_kind
from univfast.common.checks import check_choice, check_integer
from univfast.data import Hierarchy
from univfast.data.images.decoding import AnyImage
from univfast.data.images.preprocessing import Preprocessing
from univfast.features import Embedder
from univfast.features.backbones.embed_images import pooled_features
from univfast.features.backbones.embedder import ImageModel
from univfast.features.backbones.storage import StoredModule
from univfast.features.encodings.concepts import (
    content_k_max,
    fit_content_sparsity,
    region_crops,
    sparse_concepts,
)
from univfast.nn import ContentSparsity, TopK
from univfast.universal.concept_bank import ConceptBank, as_features
from univfast.universal.concept_levels import ConceptLevels
from univfast.universal.concept_threshold import ScoreThreshold

# A notice from torch that no caller can act on.
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)

_SCORES_AT_ONCE = 1 << 23
_LARGEST_DEFAULT_K = 50


class SemanticCode(StoredModule):
    """Maps features `[B, dim]` to sparse scores `[B, names]`; or by CLE, `[B, regions, dim]`.

    Args:
        bank: It is copied, so that the columns stay the same when the bank grows.
        k: How many concepts an image or a region keeps. By default a quarter, and at most 50.
        content_based: Whether `k` is only the mean, and each image gets a K of its own.
        rule: For that K. "entropy" is `ops.content_sparsity`, and "threshold" keeps the scores
            above a level that all images share.
        hierarchy: For D-CL. Then `k` counts subordinate concepts only.
        alpha: The rule's factor, or its threshold. By default it is fitted on the bank's negatives.
    """

    def __init__(
        self,
        bank: ConceptBank,
        k: int | None = None,
        *,
        content_based: bool = True,
        rule: str = "entropy",
        hierarchy: Hierarchy | ConceptLevels | None = None,
        alpha: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(bank, ConceptBank):
            raise TypeError(f"bank must be a ConceptBank, got {type(bank).__name__}")
        if not bank.names:
            raise ValueError("the bank has no concepts: add some first")
        if alpha is not None and not content_based:
            raise ValueError("a fixed K has no alpha: leave out alpha or content_based")
        self.rule = check_choice("rule", rule, ("entropy", "threshold"))
        if rule != "entropy" and not content_based:
            raise ValueError("a fixed K has no rule: leave out rule or content_based")
        self.bank = copy.deepcopy(bank)
        if not isinstance(hierarchy, ConceptLevels | None):
            hierarchy = ConceptLevels.of(hierarchy, bank.names).to(bank.weight.device)
        self.levels = hierarchy
        self.names = bank.names if hierarchy is None else hierarchy.names

        candidates = len(bank.names if hierarchy is None else hierarchy.subordinates)
        if k is None:
            k = max(1, min(candidates // 4, _LARGEST_DEFAULT_K))
        self.k = min(check_integer("k", k, 1), max(candidates, 1))
        self.content_based = content_based and candidates > 0
        self.sparsity: TopK | ContentSparsity | ScoreThreshold = TopK(self.k)
        if alpha is None:
            self.fit(bank.negatives)
        elif self.content_based:
            layer = ScoreThreshold if rule == "threshold" else ContentSparsity
            self.sparsity = layer(alpha, k_max=content_k_max(self.k))

    @torch.no_grad()
    def fit(self, features: Array) -> Self:
        """Refit alpha, so that K is `k` on average on these. A fixed K has nothing to fit."""
        rows = _checked(features).flatten(0, -2)
        if not len(rows):
            raise ValueError("features must have at least one row to fit on, got none")
        if self.content_based:
            count = min(len(rows), math.ceil(_SCORES_AT_ONCE / len(self.bank.names)))
            sample = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]
            scores = self.bank(rows[sample].to(self.bank.weight.device))
            if self.levels is not None:
                scores = scores[:, self.levels.subordinates]
            if self.rule == "threshold":
                self.sparsity = ScoreThreshold.fit(scores, self.k)
            else:
                self.sparsity = fit_content_sparsity(scores.square(), self.k)
        return self

    def forward(self, features: Tensor) -> Tensor:
        """The sparse scores in a dense tensor, with gradients."""
        _check_axes(features)
        return sparse_concepts(self.bank(features), self._sparsify)

    @torch.no_grad()
    def transform(self, features: Array) -> Array:
        """The codes as CSR, of the kind that `features` is. Only a few rows are ever dense."""
        return keeps_array_kind(self._as_csr)(features)

    @torch.no_grad()
    def top_concepts(self, features: Array, count: int = 5) -> list[dict[str, float]]:
        """Up to `count` of the names that each image keeps, with their scores, best first."""
        count = min(check_integer("count", count, 1), len(self.names))
        return [
            {self.names[column]: score for score, column in zip(*row, strict=True) if score > 0}
            for codes in map(self, self._chunks(_checked(features)))
            for row in zip(*(part.tolist() for part in ops.topk(codes, count)), strict=True)
        ]

    def settings(self) -> dict[str, Any]:
        return {
            "bank": self.bank,
            "k": self.k,
            "content_based": self.content_based,
            "rule": self.rule,
            "hierarchy": self.levels,
            "alpha": getattr(self.sparsity, "alpha", None),
        }

    def _sparsify(self, scores: Tensor) -> Tensor:
        return self._keep(scores) if self.levels is None else self.levels(scores, self._keep)

    def _keep(self, scores: Tensor) -> Tensor:
        """The bank's scores are soft, which makes better features than probabilities do.

        Their many small values would decide the entropy, so K comes from their squares.
        """
        if not isinstance(self.sparsity, ContentSparsity):
            return self.sparsity(scores)
        return scores * self.sparsity(scores.detach().square()).sign_()

    def _chunks(self, rows: Tensor) -> Iterator[Tensor]:
        width = len(self.names) + (0 if self.levels is None else self.levels.links.shape[1])
        size = math.ceil(_SCORES_AT_ONCE / (width * math.prod(rows.shape[1:-1])))
        return (chunk.to(self.bank.weight.device) for chunk in rows.split(size))

    def _chunk_as_csr(self, features: Tensor) -> Tensor:
        scores, rule = self.bank.transform(features), self.sparsity
        if scores.ndim == 3 or self.levels is not None or isinstance(rule, ScoreThreshold):
            return sparse_concepts(scores, self._sparsify).to_sparse_csr()
        if isinstance(rule, TopK):
            return ops.content_sparsity(scores, 0.0, rule.k, rule.k, sparse=True)
        squares = scores.square_()
        return ops.content_sparsity(squares, rule.alpha, k_max=rule.k_max, sparse=True).sqrt_()

    def _as_csr(self, features: Array) -> Tensor:
        rows = _checked(features)
        parts = [self._chunk_as_csr(chunk).to(rows.device) for chunk in self._chunks(rows)]
        counts = torch.cat([part.crow_indices().diff() for part in parts])
        return torch.sparse_csr_tensor(
            nn.functional.pad(counts.cumsum(0), (1, 0)),
            torch.cat([part.col_indices() for part in parts]),
            torch.cat([part.values() for part in parts]),
            (len(rows), len(self.names)),
            check_invariants=False,
        )


class SemanticFeatures(StoredModule):
    """Maps images `[B, 3, H, W]` to the sparse scores `[B, names]` of `code`.

    Args:
        model: The one whose features the bank learnt from: a name, a module or a `Backbone`.
        regions: CLE: also look at the four corners and the centre, at 2/3 of each side. Then
            `preprocessing` crops nothing off, so that they reach the image's edges.
    """

    preprocessing: Preprocessing  # A file restores its own, which in an early one does crop.
    has_map = False  # The network's would leave out the concepts.

    def __init__(self, model: ImageModel, code: SemanticCode, regions: bool = False) -> None:
        super().__init__()
        if not isinstance(code, SemanticCode):
            raise TypeError(f"code must be a SemanticCode, got {type(code).__name__}")
        self.embedder, self.code, self.regions = Embedder.of(model), copy.deepcopy(code), regions
        own = self.embedder.preprocessing
        self.preprocessing, self.names = own.with_edges() if regions else own, code.names
        if self.embedder.dim != code.bank.dim:
            raise ValueError(
                f"the model gives {self.embedder.dim} features, and the bank takes {code.bank.dim}"
            )
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """The sparse scores of a preprocessed batch in a dense tensor, with gradients."""
        if not self.regions:
            return self.code(self.embedder(images))
        views = [self.embedder(images), *map(self.embedder, region_crops(images))]
        return self.code(torch.stack(views, dim=1))

    def transform(self, images: Iterable[AnyImage]) -> Tensor:
        """The codes of images, as CSR."""
        return self.code.transform(self._features(images))

    def top_concepts(self, images: Iterable[AnyImage], count: int = 5) -> list[dict[str, float]]:
        """`SemanticCode.top_concepts` for images."""
        return self.code.top_concepts(self._features(images), count)

    def settings(self) -> dict[str, Any]:
        return {"model": self.embedder, "code": self.code, "regions": self.regions}

    def extra_repr(self) -> str:
        return f"regions={self.regions}"

    def _features(self, images: Iterable[AnyImage]) -> Tensor:
        backbone = self.embedder.backbone.with_preprocessing(self.preprocessing)
        return pooled_features(backbone, images, self.regions)


def _checked(features: Array) -> Tensor:
    _check_axes(rows := as_features(features))
    return rows


def _check_axes(features: Tensor) -> None:
    if features.ndim not in (2, 3) or 0 in features.shape[1:]:
        raise ValueError(
            "features must have shape [images, dim] or [images, regions, dim], "
            f"got {list(features.shape)}"
        )
