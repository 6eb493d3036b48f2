"""Read any backbone's stages as maps, and run it on from a stage whose output was replaced."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from univfast.features import Embedder
from univfast.features.backbones.layers import check_layer_name
from univfast.training.settings import seeded

_TOLERANCE = 1e-2


def read_stages(embedder: Embedder, stages: Sequence[str], images: Tensor) -> list[Tensor]:
    """Each stage's output as `[B, C, H, W]`. Tokens make one column, and a vector one cell."""
    outputs: dict[str, list[object]] = {stage: [] for stage in stages}
    with ExitStack() as hooks:
        for stage, found in outputs.items():

            def keep(_layer: object, _inputs: object, output: object, found: list = found) -> None:
                # What follows may work in place.
                found.append(output.clone() if isinstance(output, Tensor) else output)

            hooks.enter_context(embedder.network.get_submodule(stage).register_forward_hook(keep))
        embedder(images)
    return [_as_map(stage, outputs[stage]) for stage in stages]


def forward_from(embedder: Embedder, stage: str, maps: Tensor) -> Tensor:
    """The features that the backbone would give if `stage` had put out `maps`."""

    def replace(_layer: object, _inputs: object, output: Tensor) -> Tensor:
        shaped = maps[..., 0].mT if output.ndim == 3 else maps.reshape(-1, *output.shape[1:])
        return shaped.to(output.dtype, copy=True)

    # The layers before the stage see one blank image, however many maps there are.
    with embedder.network.get_submodule(stage).register_forward_hook(replace):
        return embedder(maps.new_zeros(1, *embedder.preprocessing.input_size))


def stage_shapes(embedder: Embedder, stages: Sequence[str]) -> list[torch.Size]:
    """`(C, H, W)` of each stage, after checking that all of the signal passes through it."""
    for stage in stages:
        check_layer_name("the backbone", embedder.network, stage)
    device = embedder.backbone.test_pattern().device
    with seeded(0), embedder.backbone.frozen_on(device):
        images = torch.randn(2, *embedder.preprocessing.input_size).to(device)
        features, levels = embedder(images), read_stages(embedder, stages, images)
        for stage, level in zip(stages, levels, strict=True):
            problem = f"the backbone cannot run on from {stage!r} alone: choose a whole block"
            try:
                error = (forward_from(embedder, stage, level).view_as(features) - features).norm()
            except RuntimeError as cause:
                raise ValueError(problem) from cause
            if error > _TOLERANCE * features.norm():
                raise ValueError(problem)
    return [level.shape[1:] for level in levels]


def _as_map(stage: str, outputs: list[object]) -> Tensor:
    match outputs:
        case [Tensor(ndim=4) as output]:
            return output.float()
        case [Tensor(ndim=3) as output]:
            return output.float().mT[..., None]
        case [Tensor(ndim=2) as output]:
            return output.float()[..., None, None]
    raise ValueError(f"the stage {stage!r} must run once, and give a map, tokens or a vector")
