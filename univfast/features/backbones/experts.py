"""Pool a network's stages as it runs, so that their maps are neither copied nor kept."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.features.backbones.grids import MapLayer
from univfast.features.encodings.stage_poolings import POOLINGS, StagePool

_ENOUGH_CELLS = 28  # a side


class Expert(NamedTuple):
    """One pooling of the stage with that index."""

    stage: int | None
    pooling: str


OUTPUT = Expert(None, "pooled")  # The network's own representation.


def every_expert(stages: int) -> list[Expert]:
    """In the order of their columns."""
    return [*(Expert(stage, name) for stage in range(stages) for name in POOLINGS), OUTPUT]


class ExpertReader(nn.Module):
    """Computes some of the experts of a network with these `stages`; by default, all."""

    def __init__(self, stages: Sequence[MapLayer], experts: Sequence[Expert] | None = None) -> None:
        super().__init__()
        self.experts = every_expert(len(stages)) if experts is None else list(experts)
        self.stages: list[tuple[MapLayer, int]] = []
        self.pools = nn.ModuleList()
        for index, stage in enumerate(stages):
            if poolings := [expert.pooling for expert in self.experts if expert.stage == index]:
                # An early stage has far more cells than its statistics need.
                spare = min(stage.height, stage.width) // _ENOUGH_CELLS
                step = max(1, spare) if index < len(stages) - 1 else 1
                sides = -(-stage.height // step), -(-stage.width // step)
                self.stages.append((stage, step))
                self.pools.append(StagePool(stage.channels, *sides, poolings))

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[dict[int, list[Tensor]]]:
        """Yield what `forward` needs, which is filled as the network runs."""
        found: dict[int, list[Tensor]] = {}

        def pool(index: int, _module: nn.Module, _inputs: object, output: Tensor) -> None:
            stage, step = self.stages[index]
            found[index] = self.pools[index](stage.view(output)[:, :, ::step, ::step])

        with ExitStack() as hooks:
            for index, (stage, _) in enumerate(self.stages):
                module = network.get_submodule(stage.name)
                hooks.enter_context(module.register_forward_hook(partial(pool, index)))
            yield found

    def forward(self, found: dict[int, list[Tensor]], pooled: Tensor) -> Tensor:
        """Each expert at unit length, side by side."""
        rows = [row for index in range(len(self.stages)) for row in found[index]]
        return torch.cat([*rows, F.normalize(pooled)] if OUTPUT in self.experts else rows, dim=1)
