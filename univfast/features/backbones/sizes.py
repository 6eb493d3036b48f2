"""Make a network take images of another size. Only transformers have to change for that."""

import copy
from typing import Any

from torch import Tensor, nn

from univfast.features.backbones.hf import networks as hf

_ORIGINALS = "_before_resampling"


def at_size(network: nn.Module, size: int) -> nn.Module:
    """The network, or a copy whose position embeddings its library has resampled for `size`."""
    if not any(_is_for_another_size(module, size) for module in network.modules()):
        return network
    before, resized = original_state(network), copy.deepcopy(network)
    for module in list[Any](resized.modules()):
        if not _is_for_another_size(module, size):
            continue
        if _is_torchvision_vit(module):
            _resample_torchvision_vit(module, size)
        elif hf.is_from_transformers(module):
            hf.resample_positions(module)
        else:
            module.set_input_size(img_size=(size, size))
    after = resized.state_dict()
    changed = {k: t for k, t in before.items() if k in after and not t.equal(after[k])}
    vars(resized)[_ORIGINALS] = changed
    return resized


def original_state(network: nn.Module) -> dict[str, Tensor]:
    """Its tensors as they were before `at_size`, whose rounding differs between machines."""
    state = {name: t for name, t in network.state_dict().items() if isinstance(t, Tensor)}
    return state | vars(network).get(_ORIGINALS, {})


def _is_for_another_size(module: Any, size: int) -> bool:
    if _is_torchvision_vit(module):
        return module.image_size != size
    if hf.is_from_transformers(module):
        return hf.needs_resampling(module, size)
    config = getattr(module, "pretrained_cfg", {})
    if not (config.get("fixed_input_size") and hasattr(module, "set_input_size")):
        return False
    own = getattr(getattr(module, "patch_embed", None), "img_size", None)
    return tuple(own or config["input_size"][1:]) != (size, size)


def _is_torchvision_vit(module: nn.Module) -> bool:
    kinds = type(module).__mro__
    home = "torchvision.models.vision_transformer"
    return any((kind.__module__, kind.__name__) == (home, "VisionTransformer") for kind in kinds)


def _resample_torchvision_vit(network: Any, size: int) -> None:
    from torchvision.models.vision_transformer import interpolate_embeddings

    name = "encoder.pos_embedding"
    state: Any = {name: network.encoder.pos_embedding.detach()}
    positions = interpolate_embeddings(size, network.patch_size, state)[name]
    network.encoder.pos_embedding = nn.Parameter(positions)
    network.image_size, network.seq_length = size, positions.shape[1]
