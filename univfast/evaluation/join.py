"""A model's features for a task: those of its parts side by side, or their experts fused."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from univfast.common.records import Record, as_arrays
from univfast.common.sampling import Rows
from univfast.evaluation.classifiers.heads import Head
from univfast.evaluation.encoders import FUSED, MIXTURE_ENCODERS, concatenate
from univfast.evaluation.extract import Extractor
from univfast.evaluation.fusion import Fusion
from univfast.evaluation.fusion.sample import draw_sample
from univfast.evaluation.plan.models import Part
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.features.encodings.vocabulary import Vocabulary

BLOCK_IMAGES = 2048  # Their experts are in memory at once.


@dataclass(frozen=True)
class Features:
    """A row for each training image and then each test image, and what was fitted for them."""

    rows: Tensor
    parts: Sequence[Part]
    vocabularies: Sequence[Vocabulary | None] = ()
    fusion: Fusion | None = None

    def notes(self) -> dict[str, object]:
        if not self.fusion:
            return {"dimension": self.rows.shape[1]}
        names, cards = [part.name for part in self.parts], [part.card for part in self.parts]
        return {"dimension": len(self.fusion.centre), "experts": self.fusion.describe(names, cards)}

    def stored_with(self, head: Head) -> Record:
        """All that a predictor needs beside the networks."""
        if self.fusion:
            return Record(self.fusion.absorbed_by(head, len(self.parts)), self.notes())
        arrays = as_arrays("head", head)
        for index, vocabulary in enumerate(self.vocabularies):
            arrays |= {} if vocabulary is None else as_arrays(f"vocabulary{index}", vocabulary)
        return Record(arrays, self.notes())


def model_features(
    extractors: Sequence[Extractor],
    task: PreparedTask,
    encoders: Sequence[str],
    whole: PreparedTask | None = None,
) -> dict[str, Features]:
    """By encoder, from the cache as far as possible.

    Args:
        whole: The task that vocabularies are fitted to, if `task` is another split of its images.
    """
    parts = [extractor.part for extractor in extractors]
    if FUSED not in encoders:
        by_part = [next(extractor.blocks(task, encoders, None, whole)) for extractor in extractors]
        tables = {e: _side_by_side(by_part, e) for e in encoders}
        fusion = None
    else:
        tables, fusion = _fused(extractors, task, encoders, whole)
    vocabularies = [extractor.vocabulary for extractor in extractors]
    return {
        e: Features(
            tables[e], parts, vocabularies * (e in MIXTURE_ENCODERS), fusion if e == FUSED else None
        )
        for e in encoders
    }


def _fused(
    extractors: Sequence[Extractor],
    task: PreparedTask,
    encoders: Sequence[str],
    whole: PreparedTask | None,
) -> tuple[dict[str, Tensor], Fusion]:
    """The landmarks come first, and then the other images' experts are narrowed block by block."""
    settings, train = extractors[0].run.settings, task.task.train
    landmarks, weighed = draw_sample(
        train.labels, train.groups, task.digests[: len(train)], settings.seed
    )
    blocks = [landmarks, *_other_blocks(task, landmarks)]
    streams = [extractor.blocks(task, encoders, blocks, whole) for extractor in extractors]
    tables: dict[str, Tensor] = {}
    for block in blocks:
        by_part = [next(stream) for stream in streams]
        experts = [own.pop(FUSED) for own in by_part]
        if block is landmarks:
            fusion, fused = Fusion.fit(
                experts,
                [extractor.part.card for extractor in extractors],
                train.labels[landmarks],
                weighed[:0] if task.episodes else weighed,
                is_sample=len(landmarks) < len(train),
                for_neighbors=settings.fused_probe == "knn" and not task.episodes,
                device=settings.device,
            )
        else:
            fused = fusion(experts)
        del experts
        others = {encoder: _side_by_side(by_part, encoder) for encoder in by_part[0]}
        for name, rows in {FUSED: fused, **others}.items():
            if name not in tables:
                tables[name] = rows.new_empty(len(task.digests), rows.shape[1])
            tables[name][torch.from_numpy(block)] = rows
    return tables, fusion


def _other_blocks(task: PreparedTask, landmarks: Rows) -> list[Rows]:
    """In the digests' order, as the cache's files are, so that a block needs few of those."""
    order = np.argsort(task.digests)
    others = order[~np.isin(order, landmarks)]
    return [others[start : start + BLOCK_IMAGES] for start in range(0, len(others), BLOCK_IMAGES)]


def _side_by_side(by_part: Sequence[dict[str, Tensor]], encoder: str) -> Tensor:
    return concatenate([own[encoder] for own in by_part])
