"""Build the network of `hf/<hub id or folder>`, from the library's own code and safetensors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from univfast.common.records import digest
from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones.hf import files
from univfast.features.backbones.hf.networks import ImageTower, check_not_masking, has_two_towers
from univfast.features.backbones.hf.processors import load_preprocessing
from univfast.features.backbones.sizes import at_size

# By these and the private ones, a configuration could have code fetched or other weights read.
_IGNORED_SETTINGS = (
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "transformers_weights",
    # These change the form of the output.
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "torchscript",
)


def load_network(source: str, pretrained: bool = True) -> tuple[nn.Module, Preprocessing]:
    """With its classifier if it has one, and without a text tower."""
    config = _read_config(source)
    kind, preprocessing = _model_class(config), load_preprocessing(source)
    if pretrained:
        network = _with_weights(kind, config, files.weight_files(source)[0].parent)
    else:
        network = kind._from_config(config, dtype=torch.float32)
    network = ImageTower(network) if has_two_towers(network) else network
    return at_size(network, preprocessing.input_size[1]), preprocessing


def build_digest(source: str) -> str:
    """Of what decides a network's outputs beside its weights."""
    return digest(files.config_file(source).read_bytes(), version("transformers"))


def _read_config(source: str) -> Any:
    from transformers import CONFIG_MAPPING

    def trusted(settings: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in settings.items() if k[:1] != "_" and k not in _IGNORED_SETTINGS}

    settings = json.loads(files.config_file(source).read_bytes(), object_hook=trusted)
    if "pretrained_cfg" in settings:
        raise ValueError("it is a timm model: name it as timm/<name>")
    if (kind := settings.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError(
            f"transformers {version('transformers')} has no model of the type {kind!r}, "
            "and code that comes with a model is never run"
        )
    if settings.get("quantization_config"):
        raise ValueError("its weights are quantised: name the model that it was made from")
    config = CONFIG_MAPPING[kind].from_dict(settings)
    check_not_masking(config)
    return config


def _model_class(config: Any) -> Any:
    """The class that was saved if that classifies or projects, and else the bare model."""
    import transformers

    saved = next(iter(config.architectures or []), "")
    has_head = saved.endswith(("ForImageClassification", "VisionModelWithProjection"))
    if has_head and hasattr(transformers, saved):
        return getattr(transformers, saved)
    kind: Any = transformers.MODEL_MAPPING[type(config)]
    if kind.main_input_name != "pixel_values" and not hasattr(kind, "get_image_features"):
        raise ValueError(f"a {kind.__name__} does not take images")
    return kind


def _with_weights(kind: Any, config: Any, folder: Path) -> nn.Module:
    with _quietly():
        network, outcome = kind.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
    missing = sorted(outcome["missing_keys"])  # The library has filled these at random.
    if any(name.startswith("pooler.") for name in missing):
        network.pooler = None
    if missing := [name for name in missing if not name.startswith("pooler.")]:
        raise ValueError(
            f"it lacks {len(missing)} of a {kind.__name__}'s tensors, such as {missing[0]!r}"
        )
    return network


@contextmanager
def _quietly() -> Iterator[None]:
    """The library reports on unused and missing weights, which are dealt with here."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
