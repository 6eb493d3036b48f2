"""Twins of `univfast.ops.regions`, for valid boxes [R, 5]."""

import torch
from torch import Tensor

from univfast.ops.reference import real_type

Span = tuple[int, int]


def region_pool(
    features: Tensor, boxes: Tensor, rows: int, columns: int, scale: float, average: bool
) -> Tensor:
    maps = features.to(real_type(features.dtype)).unbind()
    bins = [
        _pool(maps[image][:, top:bottom, left:right].flatten(1), average)
        for image, row_spans, column_spans in _bins(features, boxes, rows, columns, scale)
        for top, bottom in row_spans
        for left, right in column_spans
    ]
    return _stack(bins, features).unflatten(0, (len(boxes), rows, columns)).permute(0, 3, 1, 2)


def background_pool(features: Tensor, boxes: Tensor, scale: float, average: bool) -> Tensor:
    maps = features.to(real_type(features.dtype)).unbind()
    backgrounds = []
    for image, [(top, bottom)], [(left, right)] in _bins(features, boxes, 1, 1, scale):
        outside = features.new_ones(features.shape[2:], dtype=torch.bool)
        outside[top:bottom, left:right] = False
        backgrounds.append(_pool(maps[image][:, outside], average))
    return _stack(backgrounds, features)


def roi_align(
    features: Tensor,
    boxes: Tensor,
    scale: float,
    rows: int,
    columns: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    maps, boxes = features.to(real_type(features.dtype)).unbind(), boxes.detach().cpu()
    corners = (boxes[:, 1:] * boxes.new_tensor(scale)).clamp(-(2**30), 2**30) - 0.5 * aligned
    starts, lengths = corners[:, :2], corners[:, 2:] - corners[:, :2]
    lengths = lengths if aligned else lengths.clamp(min=1)
    pooled = []
    for image, (left, top), (width, height) in zip(boxes[:, 0], starts, lengths, strict=True):
        lines = _sample(maps[int(image)].mT, top, height, rows, sampling_ratio)
        pooled.append(_sample(lines.mT, left, width, columns, sampling_ratio).flatten(1).T)
    bins = torch.cat(pooled).to(features.dtype) if pooled else _stack([], features)
    return bins.unflatten(0, (len(boxes), rows, columns)).permute(0, 3, 1, 2)


def _sample(cells: Tensor, start: Tensor, length: Tensor, bins: int, ratio: int) -> Tensor:
    """Turns the last axis into bins, each the mean of evenly spaced linear interpolations.

    A sample within a cell of the map takes the value at its edge, and one further off counts as 0.
    """
    size, bin_size = cells.shape[-1], length / bins
    count = ratio if ratio > 0 else min(max(0, int(bin_size.ceil())), 4 * size + 4096)
    middles = torch.arange(count, dtype=start.dtype) + 0.5
    places = start + torch.arange(bins)[:, None] * bin_size + middles * bin_size / count
    counted = (places >= -1) & (places <= size) & (size > 0)
    owners, places = counted.nonzero()[:, 0], places[counted].clamp(0, size - 1)
    low, high = places.long(), (places.long() + 1).clamp(max=size - 1)
    fraction = (places - low).to(cells)
    samples = (1 - fraction) * cells[..., low] + fraction * cells[..., high]
    sums = cells.new_zeros(*cells.shape[:-1], bins).index_add(-1, owners.to(cells.device), samples)
    return sums / max(count, 1)


def _bins(
    features: Tensor, boxes: Tensor, rows: int, columns: int, scale: float
) -> list[tuple[int, list[Span], list[Span]]]:
    """Each box's image, and the cells that its bins span down and across."""
    boxes = boxes.detach().cpu()
    scaled = (boxes[:, 1:] * boxes.new_tensor(scale)).double().clamp(-(2**30), 2**30)
    whole = scaled.trunc()
    left, top, right, bottom = (whole + (2 * (scaled - whole)).trunc()).long().T  # halves go out

    def spans(first: Tensor, last: Tensor, count: int, size: int) -> list[list[Span]]:
        bin_size = (last - first + 1).clamp(min=1).to(boxes.dtype) / count
        edges = bin_size[:, None] * torch.arange(count + 1)
        offsets = torch.stack([edges[:, :-1].floor(), edges[:, 1:].ceil()], -1).long()
        return (first[:, None, None] + offsets).clamp(0, size).tolist()

    height, width = features.shape[2:]
    down, across = spans(top, bottom, rows, height), spans(left, right, columns, width)
    return list(zip(boxes[:, 0].long().tolist(), down, across, strict=True))


def _pool(cells: Tensor, average: bool) -> Tensor:
    """Pools [C, cells] to [C]. As in torchvision, a maximum skips NaN and is never -inf."""
    if cells.shape[1] == 0:
        return cells.sum(1)
    if average:
        return cells.mean(1)
    lowest = torch.finfo(cells.dtype).min
    return torch.where(cells > lowest, cells, lowest).max(1).values  # ties go to the first


def _stack(pooled: list[Tensor], features: Tensor) -> Tensor:
    if not pooled:
        return features[:0].sum((2, 3))
    return torch.stack(pooled).to(features.dtype)
