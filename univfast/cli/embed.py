"""Write a model's features for your images to a safetensors file."""

import argparse
from pathlib import Path

from univfast.cli.images import add_images, image_files, report_unreadable
from univfast.cli.options import DEVICE_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    add_images(parser)
    option("--model", required=True, metavar="M", help="a name, as for evaluate; A+B concatenates")
    option("--out", required=True, type=Path, metavar="FILE", help="ends in .safetensors")
    option("--size", type=int, metavar="PIXELS", help="the input's side (default: the model's own)")
    option(
        "--grey-range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="for images of more than 8 bits (default: all that their type can hold)",
    )
    option("--device", help=DEVICE_HELP)
    option("--precision", default="float32", help="float32 (default), bfloat16 or auto")


def run(arguments: argparse.Namespace) -> None:
    from univfast.common.devices import choose_device
    from univfast.common.progress import show_progress
    from univfast.evaluation import embedding

    images = image_files(arguments.images)
    embedding.check_destination(arguments.out, images)
    device = choose_device(arguments.device)
    backbones = embedding.load_parts(arguments.model, arguments.size)
    with show_progress(True) as progress:
        found = embedding.embed_files(
            images, backbones, arguments.grey_range, arguments.precision, device, progress
        )
    if found.images:
        embedding.save_embedding(found, "+".join(own.name for own in backbones), arguments.out)
        rows, columns = found.features.shape
        print(f"Wrote {columns} features for each of {rows} images to {arguments.out}")
    report_unreadable(found.errors, len(images))
