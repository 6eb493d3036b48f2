"""Rank models and encoders on your labelled images."""

import argparse

from univfast.cli.options import DEVICE_HELP
from univfast.cli.tables import print_evaluation
from univfast.common import torchrun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "tasks",
        nargs="+",
        metavar="TASK",
        help="class folders, a CSV manifest, Parquet, ready features, or torchvision/<name>[=ROOT]",
    )
    option(
        "--model",
        action="append",
        metavar="M",
        help="timm/<name> or torchvision/<name>, then perhaps @LAYER, @224px and "
        "=CHECKPOINT[#KEY]; a saved module, FILE.safetensors; sift, hog or color; features/<name> "
        "for ready features; A+B concatenates; may be repeated",
    )
    option(
        "--encoder",
        action="append",
        metavar="E",
        help="avg (default), spm, fisher, super, cbs or cle; may be repeated",
    )
    option("--out", required=True, metavar="DIR", help="folder for the report and the results")
    option(
        "--size",
        type=int,
        metavar="PIXELS",
        help="the side of every model's input, unless its name gives one (default: its own)",
    )
    option("--label", metavar="COLUMN", help="a table's column of labels (default: by its name)")
    option(
        "--group",
        metavar="COLUMN",
        help="its column that marks related images, which stay on one side of every split, or "
        "none (default: a column named group, patient, subject or video)",
    )
    option("--images", metavar="DIR", help="the folder of its images (default: the table's own)")
    option(
        "--metric",
        default="balanced",
        help="balanced (default), the mean of the classes' recalls; or accuracy",
    )
    option(
        "--probe",
        metavar="P",
        help="svm (default), logistic or knn; for episodes, prototype (default), knn or svm",
    )
    option(
        "--shots",
        type=int,
        metavar="N",
        help="train on at most N images per class; in an episode, on N (default: 1)",
    )
    option("--episodes", type=int, metavar="N", help="score by N few-shot episodes of each task")
    option("--ways", type=int, metavar="N", help="classes in an episode (default: up to 5)")
    option("--queries", type=int, metavar="N", help="its test images per class (default: up to 15)")
    option("--reference", metavar="M:E", help="rank by mNRG from this pair (default: rank by Avg)")
    caching = parser.add_mutually_exclusive_group()
    caching.add_argument("--cache", metavar="DIR", help="default: ~/.cache/univfast/features")
    caching.add_argument("--no-cache", action="store_true", help="keep nothing for later runs")
    option("--cache-size", type=float, metavar="GB", help="its limit (default: 20)")
    option("--device", help=DEVICE_HELP)
    option("--precision", default="auto", help="auto (default), float32 or bfloat16")
    option("--batch-size", type=int, metavar="N", help="default: 8 on the CPU, 64 elsewhere")
    option("--seed", type=int, default=0, metavar="N", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from univfast.common.locations import feature_cache
    from univfast.evaluation import evaluate
    from univfast.evaluation.cache import DEFAULT_GIGABYTES

    evaluation = evaluate(
        arguments.tasks,
        arguments.model,
        arguments.encoder or "avg",
        size=arguments.size,
        label=arguments.label,
        group=arguments.group,
        images=arguments.images,
        metric=arguments.metric,
        probe=arguments.probe,
        shots=arguments.shots,
        episodes=arguments.episodes,
        ways=arguments.ways,
        queries=arguments.queries,
        reference=arguments.reference,
        out=arguments.out,
        cache=None if arguments.no_cache else arguments.cache or feature_cache(),
        cache_size=DEFAULT_GIGABYTES if arguments.cache_size is None else arguments.cache_size,
        device=arguments.device,
        precision=arguments.precision,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
        distributed=torchrun.launched(),
    )
    if torchrun.is_main():
        print_evaluation(evaluation, arguments.out)
