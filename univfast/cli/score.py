"""Compute the universality metrics of a table of scores."""

import argparse
import json

from univfast.cli.tables import print_ranking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("table", metavar="TABLE.csv", help="a column 'model', then one per task, in percent")
    option("--reference", required=True, metavar="NAME", help="row to measure gains from")
    option("--vdc-factor", type=float, default=2, metavar="F", help="default: %(default)s")
    option(
        "--lower-is-better",
        action="append",
        default=[],
        metavar="TASK",
        help="a column of errors, whose best is 0; may be repeated",
    )
    option("--best", type=float, default=100, metavar="B", help="of the others (default: 100)")
    option("--json", action="store_true", help="print {model: {metric: value}}")


def run(arguments: argparse.Namespace) -> None:
    from univfast.metrics import universality
    from univfast.metrics.aggregates import metrics_as_json, rank
    from univfast.metrics.tables import read_scores

    scores = read_scores(arguments.table).rename(index=str.strip, columns=str.strip)
    if unknown := [task for task in arguments.lower_is_better if task not in scores.columns]:
        raise ValueError(f"{unknown[0]!r} is not one of the tasks: {', '.join(scores.columns)}")
    best = [0 if task in arguments.lower_is_better else arguments.best for task in scores.columns]
    metrics = rank(universality(scores, arguments.reference, best, arguments.vdc_factor))
    if arguments.json:
        print(json.dumps(metrics_as_json(metrics), indent=2))
    else:
        print_ranking(metrics, "mNRG", arguments.reference, arguments.vdc_factor)
