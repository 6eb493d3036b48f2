"""Where each library keeps a model's published weights, and how much of them is still to fetch."""

from pathlib import Path

import torch

from univfast.features.backbones import hub
from univfast.features.backbones.architectures import torchvision_weights
from univfast.features.backbones.hf import files as hf

_TIMM_FILE = "model.safetensors"


def timm_weights(model: str) -> Path | None:
    """Downloaded if need be. None for the few that only timm knows how to find."""
    repository = _timm_repository(model)
    return hub.fetch(repository, _TIMM_FILE) if repository else None


def local_files(library: str, model: str) -> list[Path]:
    """Those that a model has just been loaded from; none if that is unknown."""
    if library == "hf":
        return hf.all_files(model)
    if library == "torchvision":
        return [_torchvision_file(model)]
    repository = _timm_repository(model) if library == "timm" else None
    found = repository and hub.cached_file(repository, _TIMM_FILE)
    return [found, hub.revision_file(found)] if found else []


def bytes_to_fetch(library: str, model: str) -> int:
    """0 if none or an unknown number. It raises `OSError` if the Hub cannot give them."""
    if library == "hf":
        return hf.bytes_to_fetch(model)
    if library == "torchvision" and not _torchvision_file(model).is_file():
        return int(torchvision_weights(model).meta["_file_size"] * 2**20)
    repository = _timm_repository(model) if library == "timm" else None
    return (repository and hub.bytes_to_fetch(repository, _TIMM_FILE)) or 0


def _timm_repository(model: str) -> str | None:
    from timm.models import get_pretrained_cfg

    config = get_pretrained_cfg(model)
    usual = config and not config.hf_hub_filename and "@" not in (config.hf_hub_id or "")
    return config.hf_hub_id if config and usual else None


def _torchvision_file(model: str) -> Path:
    url = torchvision_weights(model).url
    return Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
