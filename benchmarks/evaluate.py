"""Time the whole `univfast evaluate` command against the script that it replaces.

    python benchmarks/evaluate.py [--only speed|scale] [--model NAME] [--task FOLDER]

`speed` times a cold and a warm run beside timm, DataLoader and GridSearchCV(LinearSVC). `scale`
shows time and peak memory at 2,000 and 20,000 images, with smaller images and inputs to stay short.
Every run is a process of its own, imports included.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

PLAIN_SCRIPT = """
import os, sys
import timm, torch
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

task, name = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(device)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

@torch.inference_mode()
def features(split):
    images = ImageFolder(f"{task}/{split}", transform)
    loader = DataLoader(images, batch_size=32, num_workers=min(8, os.cpu_count()))
    rows = torch.cat([model(batch.to(device)).cpu() for batch, _ in loader])
    return torch.nn.functional.normalize(rows).numpy(), images.targets

search = GridSearchCV(LinearSVC(), {"C": [0.01, 0.1, 1, 10, 100]}, cv=3)
print(100 * search.fit(*features("train")).score(*features("test")))
"""

SMALL_INPUT_SCRIPT = """
import sys
from dataclasses import replace
import univfast as uf

task, name, encoder, side = sys.argv[1:]
backbone = uf.features.load_backbone(f"timm/{name}")
small = replace(backbone.preprocessing, input_size=(3, int(side), int(side)))
backbone = uf.features.Backbone(name, backbone.network, small)
print(uf.evaluate(task, backbone, encoder, batch_size=32, out=f"{task}-results").scores.iloc[0, 0])
"""

SPEED_IMAGES, PHOTO_SIZE = 2_000, (500, 375)
SCALE_IMAGES, SMALL_SIZE, SMALL_INPUT = (2_000, 20_000), (128, 96), 96


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str


def measure(*arguments: object) -> Measurement:
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"a run failed with status {os.waitstatus_to_exitcode(status)}")
    seconds = time.perf_counter() - started
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


def write_task(folder: Path, images: int, size: tuple[int, int]) -> Path:
    """JPEGs of handwritten digits drawn on crops of a photograph. No digit is in both splits."""
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits, load_sample_image

    digits, photo = load_digits(), Image.fromarray(load_sample_image("china.jpg"))

    def write(number: int) -> None:
        generator, side = np.random.default_rng(number), number % 2
        digit = 2 * generator.integers(len(digits.target) // 2) + side
        left, top = generator.uniform(0, 0.4, 2) * photo.size
        image = photo.resize(size, box=(left, top, left + 380, top + 250))
        ink = Image.fromarray((digits.images[digit] * 15).astype(np.uint8))
        image.paste("red", mask=ink.resize(size))
        path = folder / ("train", "test")[side] / str(digits.target[digit]) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=90)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, range(images)))
    return folder


def speed(scratch: Path, model: str, task: Path | None) -> None:
    task = task or write_task(scratch / "digits", SPEED_IMAGES, PHOTO_SIZE)
    plain = measure("-c", PLAIN_SCRIPT, task, model)
    rows = [("plain script", plain, float(plain.output))]
    for state in ("cold", "warm"):
        options = "--model", f"timm/{model}", "--cache", scratch / "cache", "--out", scratch / state
        run = measure("-m", "univfast", "evaluate", task, *options)
        record = json.loads((scratch / state / "results.json").read_bytes())
        (metrics,) = record["metrics"].values()
        rows.append((f"{state} cache, {record['settings']['precision']}", run, metrics["Avg"]))

    print("\n| Run | Seconds | Speed-up | CPU seconds | Accuracy (%) |")
    print("|---|---|---|---|---|")
    for name, run, accuracy in rows:
        times = f"{run.seconds:.1f} | {plain.seconds / run.seconds:.1f}x | {run.cpu_seconds:.1f}"
        print(f"| {name} | {times} | {accuracy:.1f} |")
    ((low, high),) = (metrics["Avg"] for metrics in record["intervals"]["metrics"].values())
    print(f"\nThe 95% interval of univfast's accuracy is {low:.1f} to {high:.1f}.", flush=True)


def scale(scratch: Path, model: str) -> None:
    lines = [f"\n| Images at {SMALL_INPUT} px | Encoder | Seconds | Peak MB | Accuracy (%) |"]
    lines.append("|---|---|---|---|---|")
    for images in SCALE_IMAGES:
        task = write_task(scratch / f"digits{images}", images, SMALL_SIZE)
        for encoder in ("avg", "super"):
            run = measure("-c", SMALL_INPUT_SCRIPT, task, model, encoder, SMALL_INPUT)
            figures = f"{run.seconds:.1f} | {run.peak_megabytes:,.0f} | {float(run.output):.1f}"
            lines.append(f"| {images:,} | `{encoder}` | {figures} |")
    print("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("speed", "scale"))
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm CNN")
    parser.add_argument("--task", type=Path, help="train/ and test/ folders to time instead")
    arguments = parser.parse_args()
    # Nobody is timed while the weights download.
    measure("-c", f"import timm; timm.create_model({arguments.model!r}, pretrained=True)")
    with TemporaryDirectory() as scratch:
        if arguments.only != "scale":
            speed(Path(scratch), arguments.model, arguments.task)
        if arguments.only != "speed":
            scale(Path(scratch), arguments.model)


if __name__ == "__main__":
    main()
