"""The few files of a model, in a folder or on the Hub. No code and no pickle is among them."""

import json
from collections.abc import Callable
from pathlib import Path

from univfast.features.backbones import hub

CONFIG = "config.json"
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def config_file(source: str) -> Path:
    if found := _first(source, CONFIG):
        return found
    raise FileNotFoundError(f"it has no {CONFIG}, as `save_pretrained` writes")


def processor_file(source: str) -> Path:
    if found := _first(source, *_PROCESSORS):
        return found
    raise FileNotFoundError(
        f"it has no {_PROCESSORS[0]}, which says how its images are prepared: "
        "put one beside the weights with the image processor's `save_pretrained`"
    )


def weight_files(source: str) -> list[Path]:
    found = _first(source, _WEIGHTS, _INDEX)
    if found is None:
        raise FileNotFoundError(
            f"it has no {_WEIGHTS}, and pickled weights are not loaded: if you trust them, load "
            "the model and its image processor, `save_pretrained` both, and name that folder"
        )
    files = [found]
    for shard in _shards(found) if found.name == _INDEX else []:
        if not (file := _first(source, shard)):
            raise FileNotFoundError(f"it lacks {shard}")
        files.append(file)
    return files


def all_files(source: str) -> list[Path]:
    """All that decides what is loaded. The first is the configuration."""
    files = [config_file(source), processor_file(source), *weight_files(source)]
    return files if Path(source).is_dir() else [*files, hub.revision_file(files[0])]


def bytes_to_fetch(source: str) -> int:
    """Of its weights. This fetches the small files, and raises if any cannot be had."""
    if Path(source).is_dir():
        return 0
    config_file(source)
    processor_file(source)
    size = None if hub.cached_file(source, _INDEX) else hub.bytes_to_fetch(source, _WEIGHTS)
    if size is not None:
        return size
    index = hub.fetch(source, _INDEX)
    return sum(hub.bytes_to_fetch(source, shard) or 0 for shard in _shards(index)) if index else 0


def _first(source: str, *names: str) -> Path | None:
    """Any that is at hand comes before one that would have to be asked for."""
    if Path(source).is_dir():
        return next(filter(Path.is_file, (Path(source, name) for name in names)), None)
    ways: list[Callable[[str, str], Path | None]] = [hub.cached_file, hub.fetch]
    return next(filter(None, (way(source, name) for way in ways for name in names)), None)


def _shards(index: Path) -> list[str]:
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for shard in shards:
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise ValueError(
                f"its {_INDEX} names {shard!r}, which is no safetensors file beside it"
            )
    return shards
