"""Show the instruction set, threads and CUDA state."""

import argparse
import json
import platform

import univfast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from univfast.ops import runtime_info

    facts = {
        "univfast": univfast.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **runtime_info(),
    }
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) or "none" if isinstance(value, list | tuple) else value
        print(f"{name.replace('_', ' '):{width}}  {shown}")
