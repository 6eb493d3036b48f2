"""Find the layers of any network that hold local descriptors, by watching one forward pass.

Its map is a transformer's last patch tokens, or else the late stage nearest to stride 16. Its
stages are a few such layers, from early to last.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from univfast.features.backbones.grids import GridReader, MapLayer, is_scrambled
from univfast.features.backbones.layers import declared_stages
from univfast.features.backbones.readout import is_weight_layer

_WANTED_STRIDE = 16
_STAGES, _RESOLUTIONS = 6, 4


@dataclass(frozen=True)
class _Grid:
    layer: MapLayer
    depth: int  # How many modules' calls it is within.
    progress: int  # How many weight layers have run.
    in_place: bool


class Trace:
    """What a network's layers put out while `run` gives its representation of `probe_images`."""

    def __init__(self, network: nn.Module, run: Callable[[Tensor], Any], images: Tensor) -> None:
        self._network, self._batch, self._side = network, len(images), images.shape[2]
        self._reader = GridReader(images)
        self._grids: dict[str, _Grid] = {}  # In the order that they finish.
        self._declared: dict[str, _Grid | None] = dict.fromkeys(declared_stages(network))
        self._ranks: dict[str, set[int | None]] = {}
        self._calls: Counter[str] = Counter()
        self._depth = self._progress = 0
        self._last_weight_layer: nn.Module | None = None
        with ExitStack() as hooks:
            for name, module in network.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                    hooks.enter_context(module.register_forward_pre_hook(self._enter))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            self._result = run(images)

    def result_grid(self, name: str) -> MapLayer | None:
        """The representation as the map of the layer `name`, if its cells are in place."""
        grid = self._read(name, self._result)
        return grid.layer if grid and grid.in_place else None

    def pooling_problem(self) -> str | None:
        """Describe the representation, if it is not clear how to make one vector an image of it."""
        result = self._result
        if isinstance(result, Mapping):
            return f"the entries {', '.join(map(repr, result))}"
        if not isinstance(result, Tensor):
            return f"one {type(result).__name__}"
        if result.ndim in (2, 3) and len(result) == self._batch:
            return None
        if result.ndim == 4 and len(result) == self._batch:
            is_vector = (1, 1) in (result.shape[1:3], result.shape[2:])
            # Pooling and stripes leave a map's channels, but windows and attention heads do not.
            latest = [grid.layer for grid in self._grids.values()][-1:]
            is_map = all((g.layout, g.channels) == ("NCHW", result.shape[1]) for g in latest)
            convolved = isinstance(self._last_weight_layer, nn.Conv2d) and (
                self._last_weight_layer.out_channels == result.shape[1]
            )
            if is_vector or is_map or convolved or self.result_grid(""):
                return None
        return str(list(result.shape))

    def has_channels_last(self) -> bool:
        """Whether the representation has its places before its channels, as tokens do."""
        if grid := self.result_grid(""):
            return grid.layout not in ("NCHW", "NCL")
        return self._result.ndim == 3 or self._result.shape[1:3] == (1, 1)

    def map_layer(self) -> MapLayer | None:
        """The layer that encoders of local descriptors read."""
        # A layer that serves both maps and vectors, such as a head's dropout, is no stage.
        grids = [grid for name, grid in self._grids.items() if len(self._ranks[name]) == 1]
        if not grids:
            return None
        if _last_outermost(grids).layer.is_sequence:
            chosen = _end_of(grids)
        else:
            stages = self._late_stages(self._without_inner_grids(grids))
            chosen = min(reversed(stages), key=lambda stage: abs(self._octave(stage)))
        return chosen.layer if chosen.in_place else None

    def stages(self) -> tuple[MapLayer, ...]:
        """The ends of the last resolutions, and then blocks that halve the longest gaps."""
        once = [grid for name, grid in self._grids.items() if self._calls[name] == 1]
        grids = [grid for grid in self._without_inner_grids(once) if grid.in_place]
        stages = self._resolution_ends(grids)[-_RESOLUTIONS:]
        while len(stages) < _STAGES and (middle := _middle_of_longest_gap(stages, grids)):
            stages = sorted([*stages, middle], key=grids.index)
        return tuple(stage.layer for stage in stages)

    def _resolution_ends(self, grids: list[_Grid]) -> list[_Grid]:
        octaves = dict.fromkeys(map(self._octave, grids))
        ends = [_end_of([grid for grid in grids if self._octave(grid) == o]) for o in octaves]
        return sorted(ends, key=grids.index)

    def _without_inner_grids(self, grids: list[_Grid]) -> list[_Grid]:
        """What looks finer than a stage before it, deep in a block, is attention or the like."""
        coarsest: dict[int, int] = {}  # so far, by depth
        kept = []
        for grid in grids:
            octave = self._octave(grid)
            if all(octave >= outer for depth, outer in coarsest.items() if depth < grid.depth):
                kept.append(grid)
                coarsest[grid.depth] = max(octave, coarsest.get(grid.depth, octave))
        return kept

    def _late_stages(self, grids: list[_Grid]) -> list[_Grid]:
        """The end of each resolution, but for those that come before most of the network."""
        octaves = dict.fromkeys(map(self._octave, grids))
        stages = list(map(self._as_declared, self._resolution_ends(grids)))

        def is_late(stage: _Grid) -> bool:
            coarser = sum(octave > self._octave(stage) for octave in octaves)
            return stage.progress >= grids[-1].progress * (1 / 2 if coarser > 1 else 1 / 4)

        return list(filter(is_late, stages))

    def _as_declared(self, stage: _Grid) -> _Grid:
        """Tokens beside a stage that timm names, but of another shape, are a head's states."""
        for grid in filter(None, self._declared.values()):
            if stage.layer.is_sequence and self._octave(grid) == self._octave(stage):
                shapes = {(g.layer.channels, g.layer.height) for g in (grid, stage)}
                return stage if len(shapes) == 1 else grid
        return stage

    def _octave(self, grid: _Grid) -> int:
        return round(math.log2(self._side / grid.layer.height / _WANTED_STRIDE))

    def _enter(self, _module: nn.Module, inputs: tuple[object, ...]) -> None:
        self._depth += 1
        self._reader.notice(inputs[0] if inputs else None)

    def _leave(self, name: str, module: nn.Module, _inputs: object, output: object) -> None:
        self._depth -= 1
        self._calls[name] += 1
        if is_weight_layer(module):
            self._progress, self._last_weight_layer = self._progress + 1, module
        self._ranks.setdefault(name, set()).add(getattr(output, "ndim", None))
        self._grids.pop(name, None)  # Of a reused layer, only the last output can be read later.
        if name in self._declared and isinstance(output, tuple):
            self._declared[name] = self._read(name, output[0])
        scores_tokens = isinstance(module, nn.Linear) and name.endswith("head")
        if not scores_tokens and (grid := self._read(name, output)):
            self._grids[name] = grid

    def _read(self, name: str, output: Any) -> _Grid | None:
        layer = self._reader.read(name, output, _hiera_order(self._network, name, output))
        if layer is None:
            return None
        return _Grid(layer, self._depth, self._progress, not is_scrambled(layer, output))


def _last_outermost(grids: list[_Grid]) -> _Grid:
    """A whole stage is called from further out than the blocks inside it or the next one."""
    return min(reversed(grids), key=lambda grid: grid.depth)


def _end_of(grids: list[_Grid]) -> _Grid:
    """A stem may be called from further out still, but most of the work comes after it."""
    return _last_outermost([g for g in grids if 2 * g.progress > grids[-1].progress] or grids)


def _middle_of_longest_gap(stages: list[_Grid], grids: list[_Grid]) -> _Grid | None:
    """Gaps are counted in weight layers, and later ones count for more."""
    gaps = pairwise([0, *(stage.progress for stage in stages)])
    for start, end in sorted(gaps, key=lambda gap: (gap[0] - gap[1]) * gap[1]):
        middle, reach = (start + end) / 2, (end - start) / 4
        near = [g for g in grids if start < g.progress < end and abs(g.progress - middle) <= reach]
        if near:
            return min(reversed(near), key=lambda grid: (grid.depth, abs(grid.progress - middle)))
    return None


def _hiera_order(network: nn.Module, name: str, output: object) -> list[int] | None:
    """timm's Hiera keeps its tokens in the order in which it will pool them, and can undo that."""
    owner, in_blocks, _ = f".{name}.".partition(".blocks.")
    if not (in_blocks and isinstance(output, Tensor) and output.ndim == 3):
        return None
    reroll: Any = getattr(network.get_submodule(owner[1:]), "reroll", None)
    for block, (_, size) in getattr(reroll, "schedule", {}).items():
        if math.prod(size) == output.shape[1]:
            tokens = torch.arange(output.shape[1]).view(1, -1, 1)
            return reroll.forward(tokens, block).flatten().tolist()
    return None
