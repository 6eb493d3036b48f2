"""Compute a task's features under several encoders, with one forward pass for each new image.

A vocabulary is fitted to the training images with the lowest digests: a random sample, whatever the
files are called, which few edits change. Only its maps wait in memory.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.records import Record, as_arrays, digest
from univfast.common.sampling import Rows
from univfast.data.images.reduced import ReducedImage
from univfast.evaluation.encoders import (
    FUSED,
    MIXTURE_ENCODERS,
    REGION_ENCODER,
    encode,
    fit_vocabulary,
)
from univfast.evaluation.plan.models import Part
from univfast.evaluation.plan.settings import Run, Settings
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.evaluation.rows import RowTables
from univfast.features import Backbone, Outputs
from univfast.features.backbones.experts import ExpertReader
from univfast.features.encodings.vocabulary import Vocabulary, components_for

CHUNK_IMAGES = 256  # The unit of caching, and of exchange between processes.
MAX_HELD_BYTES = 256 * 2**20


class _Held(NamedTuple):
    """The images that a vocabulary was fitted to, with their codes if they met the network."""

    digests: list[str]
    codes: Record


def part_key(part: Part, settings: Settings) -> str:
    """All that decides a network's outputs, beside the image."""
    return digest(part.card, part.behaviour, settings.device.type)


class Extractor:
    """One part of a model at work, over any number of tasks."""

    def __init__(self, part: Part, run: Run) -> None:
        self.part, self.run = part, run
        self._key = part_key(part, run.settings)
        self._tuned: Backbone | None = None
        self._experts: ExpertReader | None = None
        self.vocabulary: Vocabulary | None = None

    def blocks(
        self,
        prepared: PreparedTask,
        encoders: Sequence[str],
        blocks: Sequence[Rows] | None,
        whole: PreparedTask | None,
    ) -> Iterator[dict[str, Tensor]]:
        """Yield features by encoder for each block of rows, or for all of them at once.

        `vocabulary` is then the one that was fitted, to `whole` if that is given.
        """
        if (name := self.part.ready_features) is not None:
            task = prepared.task
            ready = np.concatenate([task.train.features[name], task.test.features[name]])
            rows = torch.from_numpy(ready)
            F.normalize(rows, out=rows)  # In place, so that this is the only copy.
            for own in (rows[block] for block in blocks) if blocks else [rows]:
                yield dict.fromkeys(encoders, own)
            return

        job, later, held = (self.part, prepared.name), len(prepared.digests), _Held([], Record())
        self.vocabulary = None
        if any(encoder in MIXTURE_ENCODERS for encoder in encoders):
            with self.run.progress.job(job, later):
                self.vocabulary, held = self._vocabulary(whole or prepared, encoders)
        for block in blocks or [np.arange(len(prepared.digests))]:
            later -= len(block)
            with self.run.progress.job(job, later):
                tables = self._tables(prepared, encoders, block, held)
            yield tables

    def _tables(
        self, prepared: PreparedTask, encoders: Sequence[str], block: Rows, held: _Held
    ) -> dict[str, Tensor]:
        run, vocabulary = self.run, self.vocabulary
        fitted = dict.fromkeys(MIXTURE_ENCODERS, vocabulary and vocabulary.state_dict())
        keys = {e: ("features", self._key, e, fitted.get(e)) for e in encoders}
        digests = [prepared.digests[row] for row in block]
        tables = RowTables(keys, digests, run.cache, run.processes)
        if held.codes.arrays:
            _, rows, places = np.intersect1d(digests, held.digests, return_indices=True)
            if len(rows):
                tables.add(rows, Record({e: own[places] for e, own in held.codes.arrays.items()}))

        def compute(rows: Rows, names: list[str]) -> Generator[Record, None, None]:
            with closing(self._outputs(prepared, block[rows], names)) as batches:
                yield from (_encode_all([batch], names, vocabulary) for batch in batches)

        tables.fill(
            compute, CHUNK_IMAGES, run.progress, lambda r: self._image(prepared, block[r]).is_kept
        )
        return {encoder: torch.from_numpy(tables[encoder]) for encoder in encoders}

    def _sample(self, prepared: PreparedTask) -> Rows:
        layer = self.part.card["map_layer"]
        cells = layer["channels"] * layer["height"] * layer["width"] if layer else 1
        size = min(CHUNK_IMAGES, max(1, MAX_HELD_BYTES // (cells * torch.float32.itemsize)))
        return np.argsort(prepared.digests[: len(prepared.task.train)])[:size]

    def _vocabulary(
        self, prepared: PreparedTask, encoders: Sequence[str]
    ) -> tuple[Vocabulary, _Held]:
        run, components = self.run, components_for(len(prepared.task.train))
        sample = self._sample(prepared)
        digests = [prepared.digests[row] for row in sample]
        key = "vocabulary", self._key, digests, run.settings.seed, components
        held: list[Outputs] = []

        def fit() -> Record:
            held.extend(self._outputs(prepared, sample, encoders))
            fitted = fit_vocabulary(held, run.settings.seed, components)
            return Record(as_arrays("vocabulary", fitted))

        record = run.cached(key, fit)
        vocabulary = Vocabulary(**record.tensors("vocabulary")).to(run.settings.device)
        codes = run.processes.broadcast(lambda: _encode_all(held, encoders, vocabulary))
        return vocabulary, _Held(digests, codes)

    def _image(self, prepared: PreparedTask, row: int) -> ReducedImage:
        side = self.part.card["preprocessing"]["least_side"]
        return prepared.reduced(row, side, self.run.pixels)

    def _outputs(
        self, prepared: PreparedTask, rows: Rows, encoders: Sequence[str]
    ) -> Generator[Outputs, None, None]:
        run = self.run
        device = run.settings.device
        if self._tuned is None:
            self._tuned = self.part.tuned()
            if self._tuned.owns_network:  # Then it need not travel back after each task.
                self._tuned.network.to(device)
            self.part.release()
        if FUSED in encoders and self._experts is None:
            self._experts = ExpertReader(self._tuned.stages).to(device)
        reading = self._tuned.with_experts(self._experts if FUSED in encoders else None)
        images = [self._image(prepared, row) for row in rows]
        batches = _stream(reading, images, encoders, run.settings)
        with self._tuned.frozen_on(device), closing(batches):
            for batch in batches:
                if not (batch.pooled if batch.experts is None else batch.experts).isfinite().all():
                    name = self.part.name
                    raise ValueError(f"{name} gives NaN or infinite features on {prepared.name}")
                run.progress.advance(len(batch.pooled) * run.processes.size)
                yield batch


def _stream(
    backbone: Backbone, images: Sequence[ReducedImage], encoders: Sequence[str], settings: Settings
) -> Generator[Outputs, None, None]:
    """Regions reach the image's edges, and so need another framing than the other encoders."""
    how = settings.batch_size, settings.device
    if REGION_ENCODER not in encoders:
        yield from backbone.stream(images, *how)
        return
    whole = backbone.with_experts(None).with_edges()
    if len(encoders) == 1:
        yield from whole.stream(images, *how, True)
    else:  # In turns, since a stream takes all the cores.
        for start in range(0, len(images), CHUNK_IMAGES):
            chunk = images[start : start + CHUNK_IMAGES]
            regions = [batch.region_logits for batch in whole.stream(chunk, *how, True)]
            with closing(backbone.stream(chunk, *how)) as batches:
                for batch, logits in zip(batches, regions, strict=True):
                    yield replace(batch, region_logits=logits)


def _encode_all(
    batches: Iterable[Outputs], encoders: Sequence[str], vocabulary: Vocabulary | None
) -> Record:
    if not any(encoder in MIXTURE_ENCODERS for encoder in encoders):
        vocabulary = None
    codes = defaultdict(list)
    for batch in batches:
        for encoder, rows in encode(batch, encoders, vocabulary).items():
            codes[encoder].append(rows)
    return Record({encoder: torch.cat(rows).numpy(force=True) for encoder, rows in codes.items()})
