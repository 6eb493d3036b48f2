"""What a Hugging Face repository says of itself: its configurations, files and class names."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT = "default"

ClassNames = Mapping[str, Sequence[str]]  # By column.


class Card(NamedTuple):
    """By configuration: the file patterns of each split, and the class names."""

    patterns: Mapping[str, Mapping[str, Sequence[str]]]
    names: Mapping[str, ClassNames]
    default: str


def read_card(folder: Path) -> Card:
    """Read the YAML at the top of `README.md`, and the older `dataset_infos.json`."""
    names = {}
    if (legacy := folder / "dataset_infos.json").is_file():
        with _naming(legacy):
            infos = json.loads(legacy.read_bytes())
            names = {config: class_names(info.get("features")) for config, info in infos.items()}
    with _naming(readme := folder / "README.md"):
        header = _front_matter(readme) if readme.is_file() else {}
        for info in _as_list(header.get("dataset_info")):
            if own := class_names(info.get("features")):
                names[str(info.get("config_name", DEFAULT))] = own
        # Old cards list bare names here.
        listed = [config for config in _as_list(header.get("configs")) if isinstance(config, dict)]
        configs = {str(config.get("config_name", DEFAULT)): config for config in listed}
        default = next((name for name, c in configs.items() if c.get("default")), DEFAULT)
        return Card({name: _patterns(config) for name, config in configs.items()}, names, default)


def class_names(features: Any) -> ClassNames:
    """The names of each `ClassLabel`, alone or in any kind of list, from JSON or from YAML."""
    if isinstance(features, list):
        features = {feature["name"]: feature for feature in features}
    return {column: names for column, kind in (features or {}).items() if (names := _names(kind))}


def _names(feature: Any) -> list[str]:
    if isinstance(feature, list) and len(feature) == 1:
        return _names(feature[0])
    if not isinstance(feature, dict):
        return []
    names = feature.get("names")
    if isinstance(names, dict) and all(str(number).isdigit() for number in names):
        names = [names[number] for number in sorted(names, key=int)]
    if isinstance(names, list):
        return list(map(str, names))
    wrappers = ("feature", "dtype", "class_label", "sequence", "list", "large_list")
    return next((names for key in wrappers if (names := _names(feature.get(key)))), [])


def _patterns(config: Mapping[str, Any]) -> dict[str, list[str]]:
    files = config.get("data_files")
    if isinstance(files, dict) and "split" not in files:
        files = [{"split": split, "path": path} for split, path in files.items()]
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(files):
        split, paths = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        folder = Path(config.get("data_dir", ""))
        patterns.setdefault(str(split), []).extend(str(folder / p) for p in _as_list(paths))
    return patterns


def _front_matter(readme: Path) -> Mapping[str, Any]:
    import yaml

    lines = [line.rstrip() for line in readme.read_text("utf-8-sig", "replace").strip().split("\n")]
    if lines[0] != "---" or "---" not in lines[1:]:
        return {}
    block = lines[1 : lines.index("---", 1)]
    if not any(line.startswith(("dataset_info:", "configs:")) for line in block):
        return {}
    try:
        return yaml.safe_load("\n".join(block))
    except yaml.YAMLError as error:
        raise ValueError(error) from error


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{file} does not describe a data set as it should: {error}") from error
