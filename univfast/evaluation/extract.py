"""Compute a task's features under several encoders, passing each image through the network once.

Images go in chunks, which are the unit of caching and of sharing work between processes. The
chunks follow the order of the images' digests, so the first is a random sample of the training
images whatever the files are called. Only its maps wait in memory, for the vocabulary.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.devices import PRECISIONS
from univfast.common.records import Record, as_arrays, digest
from univfast.common.sampling import Rows
from univfast.evaluation.encoders import MIXTURE_ENCODERS, REGION_ENCODER, encode, fit_vocabulary
from univfast.evaluation.plan.models import Part
from univfast.evaluation.plan.scan import check_unchanged
from univfast.evaluation.plan.settings import Run, Settings
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.features import Backbone, Outputs
from univfast.features.encodings.vocabulary import Vocabulary, components_for

CHUNK_IMAGES = 256
MAX_HELD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Features:
    """A row for each training image and then each test image, and what was fitted for them."""

    rows: Tensor
    vocabulary: Vocabulary | None = None


def part_key(part: Part, settings: Settings) -> str:
    """All that decides a network's outputs, beside the image."""
    return digest(part.card, part.behaviour, settings.device.type)


class Extractor:
    """One part of a model at work, over any number of tasks."""

    def __init__(self, part: Part, run: Run) -> None:
        self.part, self.run = part, run
        self._key = part_key(part, run.settings)
        self._tuned: Backbone | None = None

    def features(self, prepared: PreparedTask, encoders: Sequence[str]) -> dict[str, Features]:
        """Return features by encoder name, from the cache as far as possible."""
        task = prepared.task
        if (name := self.part.ready_features) is not None:
            ready = np.concatenate([task.train.features[name], task.test.features[name]])
            return {"avg": Features(F.normalize(torch.from_numpy(ready)))}

        size = self._chunk_size()
        train, test = map(np.argsort, np.split(np.array(prepared.digests), [len(task.train)]))
        chunks = [
            _Chunk(prepared, rows[start : start + size])
            for rows in (train, len(train) + test)
            for start in range(0, len(rows), size)
        ]
        vocabulary = None
        if any(encoder in MIXTURE_ENCODERS for encoder in encoders):
            fitted = self.run.processes.broadcast(lambda: self._vocabulary(chunks[0], encoders))
            vocabulary = Vocabulary(**fitted.tensors("vocabulary")).to(self.run.settings.device)

        matrices: dict[str, Tensor] = {}
        records = self.run.processes.map(lambda c: self._codes(c, encoders, vocabulary), chunks)
        for chunk, record in zip(chunks, records, strict=True):
            for encoder, codes in record.arrays.items():
                if encoder not in matrices:
                    matrices[encoder] = torch.empty(len(train) + len(test), codes.shape[1])
                matrices[encoder].numpy()[chunk.rows] = codes
        return {
            encoder: Features(rows, vocabulary if encoder in MIXTURE_ENCODERS else None)
            for encoder, rows in matrices.items()
        }

    def _chunk_size(self) -> int:
        layer = self.part.card["map_layer"]
        cells = layer["channels"] * layer["height"] * layer["width"] if layer else 1
        return min(CHUNK_IMAGES, max(1, MAX_HELD_BYTES // (cells * torch.float32.itemsize)))

    def _vocabulary(self, sample: "_Chunk", encoders: Sequence[str]) -> Record:
        seed, components = self.run.settings.seed, components_for(len(sample.prepared.task.train))

        def fit() -> Record:
            sample.held = list(self._outputs(sample, encoders))
            return Record(as_arrays("vocabulary", fit_vocabulary(sample.held, seed, components)))

        key = "vocabulary", self._key, sample.key, seed, components
        return self.run.cache.get(key) or self.run.cache.put(key, fit())

    def _codes(
        self, chunk: "_Chunk", encoders: Sequence[str], vocabulary: Vocabulary | None
    ) -> Record:
        def key(encoder: str) -> object:
            fitted = vocabulary.state_dict() if vocabulary and encoder in MIXTURE_ENCODERS else None
            return "features", self._key, chunk.key, encoder, fitted

        held, chunk.held = chunk.held, []
        found = {e: record for e in encoders if (record := self.run.cache.get(key(e)))}
        if missing := [encoder for encoder in encoders if encoder not in found]:
            batches = held or self._outputs(chunk, missing)
            for encoder, codes in _encode_all(batches, missing, vocabulary).items():
                found[encoder] = self.run.cache.put(key(encoder), Record({"codes": codes.numpy()}))
        elif not held:
            self.run.progress.advance(len(chunk.rows) * self.run.processes.size)
        return Record({encoder: record.arrays["codes"] for encoder, record in found.items()})

    def _outputs(self, chunk: "_Chunk", encoders: Sequence[str]) -> Iterator[Outputs]:
        settings = self.run.settings
        if self._tuned is None:
            precision = self.part.card.get("precision", "float32")
            self._tuned = self.part.backbone().for_inference(PRECISIONS[precision])
            if self._tuned.owns_network:  # Then it need not travel back after each chunk.
                self._tuned.network.to(settings.device)
            self.part.release()
        regions = REGION_ENCODER in encoders
        batches = self._tuned.stream(chunk.images, settings.batch_size, settings.device, regions)
        with self._tuned.frozen_on(settings.device), closing(batches):
            for batch in batches:
                if not batch.pooled.isfinite().all():
                    task = chunk.prepared.task.name
                    raise ValueError(f"{self.part.name} gives NaN or infinite features on {task}")
                self.run.progress.advance(len(batch.pooled) * self.run.processes.size)
                yield batch
        for image, row in zip(chunk.images, chunk.rows, strict=True):
            check_unchanged(image, chunk.prepared.file_digests[row])


class _Chunk:
    def __init__(self, prepared: PreparedTask, rows: Rows) -> None:
        self.prepared, self.rows = prepared, rows
        self.images = [prepared.images[row] for row in rows]
        self.key = digest([prepared.digests[row] for row in rows])
        self.held: list[Outputs] = []


def _encode_all(
    batches: Iterable[Outputs], encoders: Sequence[str], vocabulary: Vocabulary | None
) -> dict[str, Tensor]:
    if not any(encoder in MIXTURE_ENCODERS for encoder in encoders):
        vocabulary = None
    codes = defaultdict(list)
    for batch in batches:
        for encoder, rows in encode(batch, encoders, vocabulary).items():
            codes[encoder].append(rows)
    return {encoder: torch.cat(rows).cpu() for encoder, rows in codes.items()}
