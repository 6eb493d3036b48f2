"""Choose among the entries of a network that returns a dict, or an output of `transformers`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

LOGITS = "logits"
_POOLED, _TOKENS = "pooler_output", "last_hidden_state"
# In order of preference. The third is DINOv2's own.
_REPRESENTATIONS = (
    "image_embeds",
    _POOLED,
    "x_norm_clstoken",
    "pooled",
    "features",
    "feature",
    "embeddings",
    "embedding",
    _TOKENS,
)
_CLASS_TOKENS = ("cls_token", "class_embedding")


def representation_key(network: nn.Module, output: Mapping[Any, Any]) -> str | None:
    """The entry with a usual name, or else the only tensor beside the logits."""
    tensors = [key for key, value in output.items() if isinstance(value, Tensor) and key != LOGITS]
    if _TOKENS in tensors and _has_dense_pooler(network):
        tensors = [key for key in tensors if key != _POOLED]
    usual = next((key for key in _REPRESENTATIONS if key in tensors), None)
    return usual or (tensors[0] if len(tensors) == 1 and LOGITS not in output else None)


def starts_with_class_token(network: nn.Module, output: Mapping[Any, Any], key: str) -> bool:
    has_one = any(name.endswith(_CLASS_TOKENS) for name, _ in network.named_parameters())
    return has_one and key == _TOKENS and output[key].ndim == 3


def _has_dense_pooler(network: nn.Module) -> bool:
    """ViT's is left at random by most checkpoints, and its own classifier does not use it."""
    return any(f".{name}".endswith(".pooler.dense") for name, _ in network.named_modules())
