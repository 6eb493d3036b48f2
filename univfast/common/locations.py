"""Where univfast keeps what it can fetch or compute again."""

import os
from pathlib import Path


def cache_home() -> Path:
    """`$XDG_CACHE_HOME/univfast`, by default beside the caches of torch and Hugging Face."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "univfast"


def feature_cache() -> Path:
    """The commands' own cache of features."""
    return cache_home() / "features"
