"""The `univfast` command, with a module for each subcommand: parse, call, print.

Each imports what it needs when it runs, so that `--help` answers at once.
"""

import argparse
import atexit
import gc
import warnings
from collections.abc import Sequence
from typing import Any

import univfast
from univfast.cli import demo, embed, evaluate, export, info, predict, score
from univfast.cli.messages import tell
from univfast.common import torchrun

_COMMANDS = (evaluate, predict, export, embed, score, info, demo)
_FAILED = 1
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = make_parser().parse_args(argv)
    # Importing torch and timm makes a million objects, which the collector would keep rescanning.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _note(message)
            # Pillow warns of large images just before we refuse them in our own words.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            arguments.run(arguments)
    except (ValueError, OSError, MemoryError) as error:
        tell("error", _describe(error))
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


class _Version(argparse.Action):
    """Looks the version up only when asked, which takes as long as all the rest of `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(univfast.__version__)
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="univfast", description="Find the frozen image representation that transfers best."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def _note(message: object) -> None:
    """Of several processes, only the first prints anything but errors."""
    if torchrun.is_main():
        tell("note", message)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename2 or error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
