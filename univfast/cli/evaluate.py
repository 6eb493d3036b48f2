"""Rank models and encoders on your labelled images."""

import argparse
import warnings
from itertools import chain, count
from pathlib import Path

from univfast.cli.options import DEVICE_HELP, add_cache, chosen_cache
from univfast.cli.tables import print_evaluation
from univfast.common import torchrun

DEFAULT_OUT = "univfast-results"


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
        help="timm/<name>, torchvision/<name> or hf/<hub id or folder>, then perhaps @LAYER and "
        "@224px, and for the first two =CHECKPOINT[#KEY]; a saved module, FILE.safetensors; sift, "
        "hog or color; features/<name> for ready features; A+B joins two; may be repeated "
        "(default: mobilenetv3-small, resnet-50, dinov2-small and their fusion)",
    )
    option(
        "--encoder",
        action="append",
        metavar="E",
        help="avg (default), fused, spm, fisher, super, cbs or cle; may be repeated",
    )
    option(
        "--out",
        metavar="DIR",
        help=f"folder for the report and the results (default for images: {DEFAULT_OUT})",
    )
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
        help="svm (default), ridge (default for fused), logistic or knn; "
        "for episodes, prototype (default), knn or svm",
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
    add_cache(parser)
    option("--cache-size", type=float, metavar="GB", help="its limit (default: 20)")
    option("--device", help=DEVICE_HELP)
    option("--precision", default="auto", help="auto (default), float32 or bfloat16")
    option("--batch-size", type=int, metavar="N", help="default: 8 on the CPU, 64 elsewhere")
    option("--seed", type=int, default=0, metavar="N", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from univfast.data.tasks.formats.ready_features import holds_arrays
    from univfast.evaluation import evaluate
    from univfast.evaluation.cache import DEFAULT_GIGABYTES

    out = _default_out(arguments.tasks) if arguments.out is None else arguments.out
    if arguments.out is None and all(holds_arrays(Path(task)) for task in arguments.tasks):
        raise ValueError("ready features need --out DIR, a folder for the report and the results")
    if len(arguments.tasks) == 1 and not arguments.reference:  # Those metrics are not printed.
        warnings.filterwarnings("ignore", "left out of VDC")
    evaluation = evaluate(
        arguments.tasks,
        arguments.model,
        arguments.encoder,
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
        out=out,
        cache=chosen_cache(arguments),
        cache_size=DEFAULT_GIGABYTES if arguments.cache_size is None else arguments.cache_size,
        device=arguments.device,
        precision=arguments.precision,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
        distributed=torchrun.launched(),
    )
    if torchrun.is_main():
        print_evaluation(evaluation, out)


def _default_out(tasks: list[str]) -> str:
    """The first that holds no results of other tasks, which nobody asked to replace."""
    from univfast.evaluation.results.folder import saved_sources

    wanted = {Path(task).resolve() for task in tasks}
    folders = chain([DEFAULT_OUT], (f"{DEFAULT_OUT}-{number}" for number in count(2)))
    return next(folder for folder in folders if saved_sources(Path(folder)) <= wanted)
