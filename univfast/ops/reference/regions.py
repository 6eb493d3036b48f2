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
