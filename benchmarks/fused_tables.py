"""The tables of what `reproduce/fused.py` measured."""

from collections.abc import Iterator

import pandas as pd

from benchmarks.tables import RESULTS, Row

RUNS = {"The six": "fused", "Ten unseen": "fused-unseen"}
MODELS = {
    "timm/mobilenetv3_small_100.lamb_in1k": "MobileNetV3-Small",
    "timm/resnet18.a1_in1k": "ResNet-18",
    "timm/resnet50.a1_in1k": "ResNet-50",
    "timm/vit_small_patch14_dinov2.lvd142m@224px": "DINOv2-Small",
}
METHODS = {
    "avg": "`avg` and an SVM",
    "best layer": "The best single layer",
    "fine-tuning": "Fine-tuning",
    "fused": "`fused`",
}


def headline() -> Iterator[Row]:
    means = _resnet18()["score"].mean()
    yield {"ResNet-18, six tasks": "Balanced accuracy (%)"} | {
        title: f"{means[method]:.1f}" for method, title in METHODS.items()
    }


def by_task() -> Iterator[Row]:
    table = _resnet18()
    table.loc["Mean"] = table.mean()
    timed = {
        "fine-tuning": "Fine-tuning",
        "fine-tuning, last run": "Its last run",
        "fused": "`fused`",
    }
    for task, own in table.iterrows():
        scores = {title: f"{own['score', method]:.1f}" for method, title in METHODS.items()}
        seconds = {f"{title} (s)": f"{own['seconds', m]:.0f}" for m, title in timed.items()}
        yield {"Task": str(task), **scores, **seconds}


def by_model() -> Iterator[Row]:
    for title, run in RUNS.items():
        for model, name in MODELS.items():
            scores = _read(run).loc[model, 0]["score"]
            gains = scores["fused"] - scores["avg"]
            yield {
                "Tasks": title,
                "Model": name,
                "`avg`": f"{scores['avg'].mean():.1f}",
                "`fused`": f"{scores['fused'].mean():.1f}",
                "Median error removed": f"{(gains / (100 - scores['avg'])).median():.0%}",
                "Least gain": f"{gains.min():+z.1f}",
            }


def by_shots() -> Iterator[Row]:
    for shots, title in {2: "2", 5: "5", 0: "All"}.items():
        table = pd.concat([_read(run).xs(shots, level="shots") for run in RUNS.values()])
        gains = table["score", "fused"] - table["score", "avg"]
        yield {
            "Images a class": title,
            "Cases": str(len(table)),
            "Mean gain": f"{gains.mean():+.1f}",
            "Least gain": f"{gains.min():+z.1f}",
            "Clearly ahead": str((table["low", "fused"] > 0).sum()),
            "Clearly behind": str((table["high", "fused"] < 0).sum()),
        }


def _resnet18() -> pd.DataFrame:
    return _read("fused").loc["timm/resnet18.a1_in1k", 0].copy()


def _read(run: str) -> pd.DataFrame:
    """Rows by model, shots (0 for all) and task; columns by figure and method."""
    rows = pd.read_csv(RESULTS / f"{run}.csv").fillna({"shots": 0})
    return rows.pivot(index=["model", "shots", "task"], columns="method").sort_index()
