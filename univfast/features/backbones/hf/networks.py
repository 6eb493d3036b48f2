"""What must be known of a `transformers` network that is already built, without importing it."""

from inspect import signature
from typing import Any

from torch import Tensor, nn

# Those that are tested in channels-last. Others may `view` what is not contiguous.
TUNABLE_TYPES = (
    "clip",
    "clip_vision_model",
    "convnext",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "resnet",
    "siglip",
    "siglip_vision_model",
    "swin",
    "vit",
)
_RESAMPLING = "interpolate_pos_encoding"


class ImageTower(nn.Module):
    """The half of CLIP or the like that gives `get_image_features`, with its layers' own names."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.config, self.vision_model = whole.config, whole.vision_model
        self.visual_projection = getattr(whole, "visual_projection", nn.Identity())

    def forward(self, images: Tensor, interpolate_pos_encoding: bool = False) -> Tensor:
        options = {_RESAMPLING: True} if interpolate_pos_encoding else {}
        return self.visual_projection(self.vision_model(images, **options).pooler_output)


def is_from_transformers(module: nn.Module) -> bool:
    kinds = type(module).__mro__
    return isinstance(module, ImageTower) or any(
        (kind.__module__, kind.__name__) == ("transformers.modeling_utils", "PreTrainedModel")
        for kind in kinds
    )


def has_two_towers(module: nn.Module) -> bool:
    return is_from_transformers(module) and all(
        hasattr(module, name) for name in ("vision_model", "text_model", "get_image_features")
    )


def is_tunable(network: Any) -> bool:
    own = type(network).__module__.startswith("transformers.") or type(network) is ImageTower
    return own and is_from_transformers(network) and network.config.model_type in TUNABLE_TYPES


def check_not_masking(config: Any) -> None:
    if getattr(config, "mask_ratio", 0):
        raise ValueError(
            f"{config.model_type} drops and shuffles patches at random in every pass: "
            "use timm's form of it, such as timm/vit_base_patch16_224.mae"
        )


def own_side(network: Any) -> int | None:
    """Of the images that its position embeddings are for."""
    config = getattr(network.config, "vision_config", network.config)
    side = getattr(config, "image_size", None)
    return side if isinstance(side, int) else None


def needs_resampling(module: nn.Module, size: int) -> bool:
    return (
        is_from_transformers(module)
        and _RESAMPLING in signature(module.forward).parameters
        and own_side(module) != size
        and not hasattr(module, "resamples_positions")
    )


def resample_positions(module: Any) -> None:
    """The library does that within each forward pass, if it is asked to."""
    module.register_forward_pre_hook(_ask_for_resampling, with_kwargs=True)
    module.resamples_positions = True


def _ask_for_resampling(_module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs | {_RESAMPLING: True}
