"""Write a fitted model as one ONNX or torch.export file, which runs without univfast."""

import argparse
from pathlib import Path

from univfast.cli.options import add_cache, add_results, chosen_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    add_results(parser)
    option("--out", required=True, type=Path, metavar="FILE", help="ends in .onnx or .pt2")
    option("--refit", action="store_true", help="first fit the probe to all the labelled images")
    option("--data", metavar="TASK", help="where --refit finds them, if they have moved")
    add_cache(parser)


def run(arguments: argparse.Namespace) -> None:
    from univfast.common.progress import show_progress
    from univfast.evaluation.predictor.export import check_exportable
    from univfast.evaluation.results import load_results

    if arguments.data and not arguments.refit:
        raise ValueError("--data says where --refit finds the task: give both")
    results, pair = load_results(arguments.results), (arguments.task, arguments.model)
    predictor = results.predictor(*pair)
    if arguments.refit:
        check_exportable(predictor, arguments.out)  # Before the long part.
        refit, cache = arguments.data or True, chosen_cache(arguments)
        predictor = results.predictor(*pair, refit=refit, cache=cache)
    model = arguments.model or results.best
    with show_progress(True) as progress:
        progress.start(f"tracing {model}")
        predictor.export(arguments.out)
    print(f"Exported {model} to {arguments.out} ({arguments.out.stat().st_size / 1e6:.1f} MB)")
