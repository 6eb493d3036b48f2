"""Measure the search for copies: how many planted ones it finds, and what else it joins.

    python -m benchmarks.copies DATA [--only SET ...] [--show FOLDER]

DATA holds sets of images, as folders KIND/SET or as Parquet files KIND/SET.parquet with an `image`
column. Generated look-alikes are added, and the sets `eurosat` and `kth_tips` inside frames.
`--show` saves the groups found in the unaltered sets.
"""

import argparse
import io
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from PIL.Image import Resampling
from sklearn.datasets import load_digits, load_sample_image

from univfast.data.tasks.copies.search import find_copies, signature

Change = Callable[[Image.Image], Image.Image]
PLANTED = 100


def saved(image: Image.Image, kind: str = "JPEG", **options: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file).convert("RGB")


def scaled(image: Image.Image, scale: float, method: int = Resampling.BICUBIC) -> Image.Image:
    return image.resize((round(image.width * scale), round(image.height * scale)), method)


def interpolated(image: Image.Image, scale: float, mode: str) -> Image.Image:
    """Without antialiasing, as OpenCV also resizes."""
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None].float()
    size = round(image.height * scale), round(image.width * scale)
    pixels = torch.nn.functional.interpolate(pixels, size, mode=mode)
    return Image.fromarray(pixels[0].permute(1, 2, 0).round().clamp(0, 255).byte().numpy())


CHANGES: dict[str, Change] = {
    "3/4, JPEG 70": lambda image: saved(scaled(image, 0.75), quality=70),
    "1/2, Lanczos, JPEG 50": lambda image: saved(
        scaled(image, 0.5, Resampling.LANCZOS), quality=50
    ),
    "1/4, bilinear, JPEG 85": lambda image: saved(
        scaled(image, 0.25, Resampling.BILINEAR), quality=85
    ),
    "0.6, nearest": lambda image: scaled(image, 0.6, Resampling.NEAREST),
    "0.6, no antialiasing": lambda image: interpolated(image, 0.6, "bilinear"),
    "2x, JPEG 75": lambda image: saved(scaled(image, 2), quality=75),
    "96 x 96, JPEG 80": lambda image: saved(image.resize((96, 96)), quality=80),
    "JPEG 50": lambda image: saved(image, quality=50),
    "JPEG 90": lambda image: saved(image, quality=90),
    "WebP 75": lambda image: saved(image, "WEBP", quality=75),
    "grey": lambda image: image.convert("L").convert("RGB"),
    "GIF": lambda image: saved(image, "GIF"),
    "CMYK JPEG": lambda image: saved(image.convert("CMYK")),
}


def margin(image: Image.Image, row: int) -> Image.Image:
    framed = Image.new("RGB", (96, 96), "white")
    framed.paste(image.resize((64, 64)), (16, 16))
    return framed


def round_mask(image: Image.Image, row: int) -> Image.Image:
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).ellipse((2, 2, image.width - 3, image.height - 3), fill=255)
    return Image.composite(image, Image.new("RGB", image.size), mask)


def dim_under_bar(image: Image.Image, row: int) -> Image.Image:
    framed = image.point(lambda level: level // 8)
    ImageDraw.Draw(framed).rectangle((0, 0, image.width, image.height // 8), fill="white")
    return framed


def timestamp(image: Image.Image, row: int) -> Image.Image:
    framed = image.resize((128, 128))
    ImageDraw.Draw(framed).text((4, 110), f"CAM 2  2024-05-{10 + row % 3}", "yellow")
    return framed


def window(image: Image.Image, row: int) -> Image.Image:
    framed = Image.new("RGB", (200, 150), (235, 235, 235))
    draw = ImageDraw.Draw(framed)
    draw.rectangle((0, 0, 200, 14), fill=(40, 70, 140))
    draw.multiline_text((4, 20), "File  Edit  View  Help" + "\nOpen recent files" * 8, "black")
    framed.paste(image.resize((80, 80)), (110, 50))
    return framed


FRAMES: dict[str, Callable[[Image.Image, int], Image.Image]] = {
    "margin": lambda image, row: saved(margin(image, row), quality=75),
    "margin_sizes": lambda image, row: margin(image, row).resize((80 + row % 40,) * 2),
    "round_grey": lambda image, row: round_mask(image, row).convert("L").convert("RGB"),
    "dim_bar": dim_under_bar,
    "timestamp": lambda image, row: saved(timestamp(image, row), quality=(75, 90, 95)[row % 3]),
    "window": window,
}


def real_sets(data: Path) -> Iterator[tuple[str, list[Image.Image]]]:
    for path in sorted(data.glob("*/*")):
        if path.suffix == ".parquet":
            cells = pyarrow.parquet.read_table(path)["image"].to_pylist()
            yield path.stem, [Image.open(io.BytesIO(c)).convert("RGB") for c in cells]
        elif files := sorted(path.rglob("*.jpg")):
            yield path.name, [Image.open(file).convert("RGB") for file in files]


def framed_sets(data: Path) -> Iterator[tuple[str, list[Image.Image]]]:
    """The two sets with the faintest images, in each frame."""
    for name in ("eurosat", "kth_tips"):
        images = [
            Image.open(file).convert("RGB") for file in sorted(data.glob(f"*/{name}/**/*.jpg"))
        ]
        for kind, frame in FRAMES.items() if images else ():
            yield f"{name}_{kind}", [frame(image, row) for row, image in enumerate(images)]


def generated_sets() -> Iterator[tuple[str, list[Image.Image]]]:
    """Images that look alike, none of them a copy."""
    generator = np.random.default_rng(0)
    photo = Image.fromarray(load_sample_image("china.jpg"))

    def picture(pixels: NDArray[np.floating]) -> Image.Image:
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")

    digits = [picture(15 * digit) for digit in load_digits().images]
    yield "digits_8", digits
    yield "digits_28", [digit.resize((28, 28)) for digit in digits]
    drawn = [photo.resize((160, 120)) for _ in range(400)]
    for image, digit in zip(drawn, digits, strict=False):
        image.paste("red", mask=digit.convert("L").resize(image.size))
    yield "digits_on_photo", [saved(image, quality=90) for image in drawn]

    y, x = np.mgrid[:192, :192]
    parts = []
    for _ in range(300):
        part = 40 + 130 * (np.abs(np.hypot(x - 96, y - 96) - 55) < 25) + x / 10
        row, column = generator.integers(20, 170, 2)
        part[row : row + 3, column : column + 6] -= 30
        parts.append(saved(picture(generator.normal(part, 2)), quality=90))
    yield "parts", parts
    scene = generator.uniform(10, 220, (20, 24, 3))
    yield "noisy_scene", [picture(generator.normal(scene, 3)) for _ in range(40)]


class Search(NamedTuple):
    lowest: NDArray[np.int64]
    reads: int
    seconds: float


def search(images: list[Image.Image]) -> Search:
    reads: list[int] = []

    def read(row: int) -> Image.Image:
        reads.append(row)
        return images[row]

    started = time.process_time()
    lowest = find_copies(np.stack([signature(image) for image in images]), read)
    return Search(lowest, len(reads), time.process_time() - started)


def plant(images: list[Image.Image], known: NDArray[np.int64], change: Change) -> tuple[float, int]:
    """The percentage of planted copies found, and the number of false joins.

    Changed images whose originals are withheld go in too, and must stay alone.
    """
    order = np.random.default_rng(0).permutation(len(images))
    count = min(PLANTED, len(images) // 2)
    withheld, kept = np.split(order, [count * 3 // 5])
    sources = np.concatenate([kept, kept[:count], withheld])
    changed = [change(images[row]) for row in sources[len(kept) :]]
    lowest = search([images[row] for row in kept] + changed).lowest
    # A change that alters no pixel leaves an identical image, which needs no search.
    found = [
        lowest[len(kept) + row] == lowest[row]
        or changed[row].tobytes() == images[kept[row]].tobytes()
        for row in range(count)
    ]
    false = len(set(zip(lowest, known[sources], strict=True))) - len(set(lowest))
    return 100 * float(np.mean(found)), false


def plant_dozens(images: list[Image.Image]) -> float:
    """The percentage found of 36 random copies each of five images."""
    generator = np.random.default_rng(0)

    def change(image: Image.Image) -> Image.Image:
        image = scaled(image, generator.uniform(0.5, 2), int(generator.integers(6)))
        return saved(
            image, generator.choice(["JPEG", "WEBP"]), quality=int(generator.integers(50, 96))
        )

    originals = images[:: len(images) // 5][:5]
    lowest = search(originals + [change(image) for image in originals * 36]).lowest
    return 100 * float(np.mean(lowest[5:] == np.tile(lowest[:5], 36)))


def show(images: list[Image.Image], lowest: NDArray[np.int64], file: Path) -> None:
    rows = np.flatnonzero(lowest != np.arange(len(images)))
    sheet = Image.new("RGB", (4 * 330, (len(rows) + 3) // 4 * 170), "white")
    for place, row in enumerate(rows):
        for side, image in enumerate((images[lowest[row]], images[row])):
            sheet.paste(image.resize((160, 160)), (place % 4 * 330 + side * 160, place // 4 * 170))
    if len(rows):
        file.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--show", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()

    print(
        "| Framed set | Joined | Reads | CPU ms an image | 3/4, JPEG 70 | False |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for name, images in framed_sets(arguments.data):
        if not arguments.only or name in arguments.only:
            lowest, reads, seconds = search(images)
            share, wrong = plant(images, lowest, CHANGES["3/4, JPEG 70"])
            joined, cost = len(images) - len(set(lowest)), 1000 * seconds / len(images)
            print(
                f"| {name} | {joined} | {reads} | {cost:.2f} | {share:.0f} | {wrong} |", flush=True
            )
    print()

    columns = "Set", "Images", "Joined", "Reads", "CPU ms an image", *CHANGES, "Dozens", "False"
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for sets in (real_sets(arguments.data), generated_sets()):
        for name, images in sets:
            if arguments.only and name not in arguments.only:
                continue
            images = list({(image.size, image.tobytes()): image for image in images}.values())
            lowest, reads, seconds = search(images)
            if arguments.show:
                show(images, lowest, arguments.show / f"{name}.png")
            found, false = zip(*(plant(images, lowest, c) for c in CHANGES.values()), strict=True)
            cells = name, len(images), len(images) - len(set(lowest)), reads
            figures = (
                f"{1000 * seconds / len(images):.2f}",
                *(f"{f:.0f}" for f in (*found, plant_dozens(images))),
            )
            print(f"| {' | '.join(map(str, (*cells, *figures, sum(false))))} |", flush=True)


if __name__ == "__main__":
    main()
