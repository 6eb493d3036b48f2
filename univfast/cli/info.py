"""Show the instruction set, threads, CUDA state and cache."""

import argparse
import json
import platform

import univfast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from univfast.common.locations import feature_cache
    from univfast.evaluation.cache import cache_bytes
    from univfast.ops import runtime_info

    facts = {
        "univfast": univfast.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **runtime_info(),
        "cache": str(feature_cache()),
        "cache_megabytes": round(cache_bytes(feature_cache()) / 1e6, 1),
    }
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) or "none" if isinstance(value, list | tuple) else value
        print(f"{name.replace('_', ' '):{width}}  {shown}")
