"""The caller's images, clips or features, read a few rows at a time as a network's input."""

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor

from univfast.common.arrays import as_floats, as_tensor
from univfast.common.checks import check_shape, check_values
from univfast.features import Preprocessing
from univfast.training.images import Images, prepare

_BATCH_ELEMENTS, _MAX_BATCH = 2**22, 256


class InputDataset:
    """Images if there is a `preprocessing`, or else features. Clips add an axis of frames."""

    def __init__(
        self, source: Any, preprocessing: Preprocessing | None, clips: bool, device: torch.device
    ) -> None:
        self._preprocessing, self.device = preprocessing, device
        frames = ["frames"] if clips else []
        self._source: Any
        if preprocessing is None:
            self._source = as_floats("features", source).detach()
            check_shape("features", self._source, "items", *frames, "D")
            check_values("features", self._source, -math.inf)
        elif clips:
            self._source = as_tensor("clips", source)
            check_shape("clips", self._source, "items", "frames", 3, "H", "W")
            self._frames = Images(self._source.flatten(0, 1))
        else:
            self._source = source if isinstance(source, Images) else Images(source)
        if not len(self):
            raise ValueError("expected at least one item, got none")
        self.batch_size = batch_size_for(self[torch.arange(1)])

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Normalised float32 inputs, with the axes of `rows` in front."""
        stored = self.stored(rows.flatten()).to(self.device)
        if self._preprocessing is None:
            return stored.float().unflatten(0, rows.shape)
        images = prepare(stored.flatten(0, -4), self._preprocessing)
        return images.unflatten(0, (*rows.shape, *stored.shape[1:-3]))

    def stored(self, rows: Tensor) -> Tensor:
        """A compact copy of some rows, from which `InputDataset` gives the same inputs."""
        if self._preprocessing is None:
            return self._source[rows.cpu()]
        if isinstance(self._source, Images):
            return self._source.read(rows.tolist(), self._preprocessing)
        length = self._source.shape[1]
        frames = (rows.cpu()[:, None] * length + torch.arange(length)).flatten().tolist()
        return self._frames.read(frames, self._preprocessing).unflatten(0, (len(rows), length))

    def map(self, function: Callable[[Tensor], Tensor], rows: Tensor | None = None) -> Tensor:
        """Apply `function` to the inputs of `rows`, or of all, in batches."""
        rows = torch.arange(len(self)) if rows is None else rows
        return torch.cat([function(self[batch]) for batch in rows.split(self.batch_size)])

    @cached_property
    def fingerprints(self) -> Tensor:
        """A number for each item, which equal inputs share."""
        on_cpu = copy.copy(self)  # Another device would round the same pixels differently.
        on_cpu.device = torch.device("cpu")
        return on_cpu.map(_fingerprints).to(self.device)

    def as_pixels(self, inputs: Tensor) -> Tensor:
        """Undo the normalisation."""
        return self._preprocessing.as_pixels(inputs) if self._preprocessing else inputs

    def as_inputs(self, pixels: Tensor) -> Tensor:
        return self._preprocessing.as_inputs(pixels) if self._preprocessing else pixels


def batch_size_for(inputs: Tensor) -> int:
    """How many rows like these to put through a network at once."""
    return max(1, min(_BATCH_ELEMENTS // max(1, inputs[0].numel()), _MAX_BATCH))


def in_batches(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For a function that treats rows one by one: the same result in less memory."""
    size = batch_size_for(inputs[0])
    batches = zip(*(tensor.split(size) for tensor in inputs), strict=True)
    return torch.cat([function(*batch) for batch in batches])


def _fingerprints(inputs: Tensor) -> Tensor:
    rows = inputs.flatten(1).contiguous().numpy()
    return torch.tensor([xxhash.xxh3_64_intdigest(row.data) >> 1 for row in rows])
