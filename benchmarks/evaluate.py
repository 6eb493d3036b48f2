"""Time whole `univfast evaluate` processes, imports included, against the script that they replace.

The script is timm, DataLoader and GridSearchCV(LinearSVC), with the workers that suit it.
The images are handwritten digits drawn on crops of a photograph, with a camera's noise.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageChops
from sklearn.datasets import load_digits, load_sample_image

import univfast
from benchmarks.tables import Row, report

PLAIN_SCRIPT = """
import sys
import timm, torch
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

task, name, workers = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
name, _, checkpoint = name.partition("=")
model = timm.create_model(name, pretrained=not checkpoint, num_classes=0).eval().to(device)
if checkpoint:
    model.load_state_dict(torch.load(checkpoint))
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

@torch.inference_mode()
def features(split):
    images = ImageFolder(f"{task}/{split}", transform)
    loader = DataLoader(images, batch_size=32, num_workers=int(workers))
    rows = torch.cat([model(batch.to(device)).cpu() for batch, _ in loader])
    return torch.nn.functional.normalize(rows).numpy(), images.targets

search = GridSearchCV(LinearSVC(), {"C": [0.01, 0.1, 1, 10, 100]}, cv=3)
print(100 * search.fit(*features("train")).score(*features("test")))
"""

# A network's speed does not depend on its weights, so they need not be downloaded.
RANDOM_WEIGHTS = """
import sys, timm, torch
torch.manual_seed(0)
torch.save(timm.create_model(sys.argv[1], num_classes=0).state_dict(), sys.argv[2])
"""

MOBILENET, RESNET18, RESNET50 = (
    "mobilenetv3_small_100.lamb_in1k",
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
)
SMALL, MEDIUM, CAMERA = (500, 375), (2000, 1500), (4000, 3000)


class Run(NamedTuple):
    seconds: float
    peak_megabytes: float
    output: str


def measure(*arguments: object) -> Run:
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"a run failed with status {os.waitstatus_to_exitcode(status)}")
    return Run(time.perf_counter() - started, usage.ru_maxrss / 1024, output)


def write_task(folder: Path, numbers: range, size: tuple[int, int], suffix: str = "jpg") -> Path:
    """No digit is in both splits. With the noise, a 12-megapixel JPEG takes over 2 MB."""
    digits, photo = load_digits(), Image.fromarray(load_sample_image("china.jpg"))
    grain = np.random.default_rng(0).integers(12, size=size[::-1], dtype=np.uint8)
    noise = Image.fromarray(grain).convert("RGB")

    def write(number: int) -> None:
        generator, side = np.random.default_rng(number), number % 2
        digit = 2 * generator.integers(len(digits.target) // 2) + side
        left, top = generator.uniform(0, 0.4, 2) * photo.size
        image = photo.resize(size, Image.Resampling.BILINEAR, (left, top, left + 380, top + 250))
        ink = Image.fromarray((digits.images[digit] * 15).astype(np.uint8))
        image.paste("red", mask=ink.resize(size))
        path = folder / ("train", "test")[side] / str(digits.target[digit]) / f"{number}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        ImageChops.add(image, noise).save(path, quality=90, compress_level=1, method=0)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, numbers))
    return folder


def with_random_weights(model: str, folder: Path) -> str:
    measure("-c", RANDOM_WEIGHTS, model, checkpoint := folder / f"{model}.pt")
    return f"{model}={checkpoint}"


def plain(task: Path, models: Sequence[str]) -> Run:
    """Run once for each model. The first decides the number of workers."""
    choices = 0, min(8, os.cpu_count() or 1)
    trials = {count: measure("-c", PLAIN_SCRIPT, task, models[0], count) for count in choices}
    workers = min(trials, key=trials.__getitem__)
    runs = [trials[workers], *(measure("-c", PLAIN_SCRIPT, task, m, workers) for m in models[1:])]
    score = np.mean([float(run.output) for run in runs])
    return Run(sum(run.seconds for run in runs), max(r.peak_megabytes for r in runs), str(score))


def ours(task: Path, models: Sequence[str], cache: Path, *options: str) -> Run:
    out, names = cache.with_name(f"{cache.name}-results"), (f"--model=timm/{m}" for m in models)
    places = "--cache", cache, "--out", out, "--metric=accuracy"
    run = measure("-m", "univfast", "evaluate", task, *names, *places, *options)
    metrics = json.loads((out / "results.json").read_bytes())["metrics"].values()
    return run._replace(output=str(np.mean([own["Avg"] for own in metrics])))


def row(name: str, run: Run, against: Run | None = None, scores: bool = True) -> Row:
    accuracies = (f"{float(own.output):.1f}" for own in (run, against) if own and scores)
    return {
        "Run": name,
        "Seconds": f"{run.seconds:.1f}",
        "Script's": f"{against.seconds:.1f}" if against else "",
        "Ratio": f"{against.seconds / run.seconds:.1f}" if against else "",
        "Accuracy (%), ours / script's": " / ".join(accuracies),
        "Peak, MB": f"{run.peak_megabytes:,.0f}",
    }


def camera(scratch: Path) -> Iterator[Row]:
    task = write_task(scratch / "task", range(300), CAMERA)
    name, three = "300 JPEGs of 12 megapixels", [RESNET18, MOBILENET, RESNET50]
    yield row(name, ours(task, [RESNET18], scratch / "one"), plain(task, [RESNET18]))
    name += ", also MobileNetV3 and ResNet-50"
    yield row(name, ours(task, three, scratch / "three"), plain(task, three))


def small(scratch: Path) -> Iterator[Row]:
    task = write_task(scratch / "task", range(2000), SMALL)
    script = plain(task, [RESNET18])
    yield row("2,000 JPEGs of 500 x 375", ours(task, [RESNET18], scratch / "run"), script)
    yield row("The same again, from the cache", ours(task, [RESNET18], scratch / "run"), script)
    predict = "-m", "univfast", "predict", scratch / "run-results", "task"
    yield row("`predict` on one", measure(*predict, next(task.rglob("*.jpg"))), scores=False)
    yield row("`predict` on 1,000", measure(*predict, task / "test"), scores=False)
    fused = "--encoder=fused"
    yield row("The 2,000 under `fused`", ours(task, [RESNET18], scratch / "fused", fused), script)
    yield row("The 2,000, MobileNetV3", ours(task, [MOBILENET], scratch / "light"))
    yield row("The same under `fused`", ours(task, [MOBILENET], scratch / "light fused", fused))


def float32(scratch: Path) -> Iterator[Row]:
    task = write_task(scratch / "task", range(1000), SMALL)
    models = [MOBILENET, RESNET50, with_random_weights("vit_small_patch16_224", scratch)]
    run = ours(task, models, scratch / "run", "--precision=float32")
    yield row(
        "1,000 such JPEGs; MobileNetV3, ResNet-50 and ViT-S in float32", run, plain(task, models)
    )


def edit(scratch: Path) -> Iterator[Row]:
    task = write_task(scratch / "task", range(10_000), SMALL)
    yield row("10,000 such JPEGs", ours(task, [RESNET18], scratch / "run"))
    for image in sorted(task.glob("train/0/*"))[:100]:
        image.rename(task / "train/1" / image.name)
    write_task(task, range(10_000, 10_100), SMALL)
    yield row(
        "The same after relabelling 100 and adding 100", ours(task, [RESNET18], scratch / "run")
    )


def formats(scratch: Path) -> Iterator[Row]:
    for kind, suffix in ("PNGs", "png"), ("WebPs", "webp"), ("JPEGs in Parquet", "jpg"):
        source = task = write_task(scratch / suffix, range(300), MEDIUM, suffix)
        if "Parquet" in kind:  # The script reads the same images from their folders.
            rows = [(p.read_bytes(), *p.parts[-3:-1]) for p in sorted(task.rglob("*.jpg"))]
            source = scratch / "task.parquet"
            pd.DataFrame(rows, columns=["image", "split", "label"]).to_parquet(source)
        run = ours(source, [RESNET18], scratch / f"{suffix}-run")
        yield row(f"300 {kind} of 3 megapixels", run, plain(task, [RESNET18]))


def ready(scratch: Path) -> Iterator[Row]:
    """Features of ImageNet's size, which take 4 GB of disk."""
    task, generator = scratch / "task", np.random.default_rng(0)
    task.mkdir()
    centres = generator.normal(0.5, 0.15, (1000, 768)).astype(np.float32)
    for split, count in ("train", 1_280_000), ("test", 50_000):
        labels = generator.integers(len(centres), size=count)
        np.save(task / f"{split}_labels.npy", labels)
        rows = np.lib.format.open_memmap(task / f"{split}_x.npy", "w+", np.float32, (count, 768))
        for start in range(0, count, 10_000):
            own = centres[labels[start : start + 10_000]]
            rows[start : start + 10_000] = own + generator.standard_normal(own.shape, np.float32)
        rows.flush()
        del rows
    name = "1,280,000 ready features of 768 values, 1,000 classes, `--probe ridge`"
    yield row(name, ours(task, [], scratch / "run", "--probe=ridge"))


def offline(scratch: Path) -> Iterator[Row]:
    """For a GPU that has no network: ResNet-18 with random weights, so accuracy means little.

    With more features than rows, the script's SVM would take its dual form, and stall on them.
    """
    task = write_task(scratch / "task", range(4000), SMALL)
    models = [with_random_weights(RESNET18, scratch)]
    script = plain(task, models)
    yield row("4,000 JPEGs of 500 x 375", ours(task, models, scratch / "run"), script)
    yield row("The same again, from the cache", ours(task, models, scratch / "run"), script)
    predict = "-m", "univfast", "predict", scratch / "run-results", "task", task / "test"
    yield row("`predict` on 2,000", measure(*predict), scores=False)
    fused = ours(task, models, scratch / "fused", "--encoder=fused")
    yield row("The 4,000 under `fused`", fused, script)
    task = write_task(scratch / "camera", range(300), CAMERA)
    yield row(
        "300 JPEGs of 12 megapixels", ours(task, models, scratch / "big"), plain(task, models)
    )


USUAL = camera, small, float32, edit, formats, ready
SCENARIOS: dict[str, Callable[[Path], Iterator[Row]]] = {s.__name__: s for s in (*USUAL, offline)}


def run_scenarios(names: Sequence[str]) -> Iterator[Row]:
    compileall.compile_dir(Path(univfast.__file__).parent, quiet=1)  # As installing it does.
    # Nobody is timed while weights download.
    for model in [MOBILENET, RESNET18, RESNET50] if set(names) != {"offline"} else []:
        measure("-c", f"import timm; timm.create_model({model!r}, pretrained=True)")
    for name in names:
        with TemporaryDirectory() as scratch:
            yield from SCENARIOS[name](Path(scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=[s.__name__ for s in USUAL])
    parser.add_argument("--save", type=Path, metavar="FILE.csv", help="also write the table there")
    arguments = parser.parse_args()
    report(run_scenarios(arguments.only), 1, arguments.save)


if __name__ == "__main__":
    main()
