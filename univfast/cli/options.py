"""The arguments that several commands share."""

import argparse
import os

from univfast.common.locations import feature_cache

DEVICE_HELP = "such as cpu or cuda:1 (default: cuda if available)"


def add_results(parser: argparse.ArgumentParser) -> None:
    """What picks one fitted classifier."""
    parser.add_argument("results", metavar="RESULTS", help="the --out folder of evaluate")
    parser.add_argument("task", metavar="TASK_NAME", help="the task whose classes to use")
    parser.add_argument("--model", metavar="M:E", help="default: the first in the ranking")


def add_cache(parser: argparse.ArgumentParser) -> None:
    caching = parser.add_mutually_exclusive_group()
    caching.add_argument("--cache", metavar="DIR", help="default: ~/.cache/univfast/features")
    caching.add_argument("--no-cache", action="store_true", help="keep nothing for later runs")


def chosen_cache(arguments: argparse.Namespace) -> str | os.PathLike[str] | None:
    return None if arguments.no_cache else arguments.cache or feature_cache()
