"""Write the tables of the README and the docs, and the plot, from benchmarks/results.

A table stands between the comments `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import fused_tables
from benchmarks.tables import Row, markdown, read_run

ROOT = Path(__file__).parents[1]
_PAGES = "README.md", "docs/benchmarks.md", "docs/guides/scale.md", "docs/guides/fused.md"
PAGES = [ROOT / page for page in _PAGES]
MEAN = "geometric mean"
PEERS = {
    "topk": "torch, NumPy, CuPy",
    "content_sparsity": "torch",
    "fisher_vector": "torch, NumPy, VLFeat, scikit-image",
    "region_pool": "torchvision",
    "region_scores": "torchvision",
    "rectify": "torch, NumPy, faiss",
    "linear_svm_cv": "scikit-learn",
}
RUNS = {
    "Usual shapes": "cpu",
    "Fresh shapes": "cpu-fresh",
    "Fresh, all on AVX2": "cpu-avx2",
    "One thread": "cpu-one-thread",
    "H100": "h100",
}
_DROP_INS = {
    "pyramid_align": ("`MultiScaleRoIAlign`", "torchvision"),
    "cosine_knn": ("`knn` by cosine", "torch, NumPy, faiss"),
    "k_neighbors_classifier": ("`KNeighborsClassifier`", "scikit-learn"),
    "ridge_classifier_cv": ("`RidgeClassifierCV`", "scikit-learn"),
}
_EVALUATIONS = {
    "300 JPEGs of 12 megapixels": "12-megapixel photographs",
    "2,000 JPEGs of 500 x 375": "small images",
    "The same again, from the cache": "cached",
}
_OWN_RACE = "both_encodings"  # Its peer is one of ours.
_TICKS = [1, 2, 5, 10, 20, 50, 100, 200]


def means(run: str) -> dict[str, Row]:
    return {row["Op"]: row for row in read_run(run) if row["Shape"] == MEAN}


def headline() -> Iterator[Row]:
    runs = {title: means(run) for title, run in RUNS.items()}
    for op in PEERS:
        yield {"Op": f"`{op}`"} | {title: _mean(run.get(op)) for title, run in runs.items()}


def readme() -> Iterator[Row]:
    cpu, gpu = means("cpu"), means("h100")
    columns = "Work", "Peers", "Two CPU cores", "H100"
    for op, peers in PEERS.items():
        name = "LinearSVMCV" if op == "linear_svm_cv" else op
        ratios = (_ratio(run[op]["Ratio"]) if op in run else "" for run in (cpu, gpu))
        yield dict(zip(columns, (f"`{name}`", peers, *ratios), strict=True))
    fresh = means("cpu-drop-ins")
    for op, (name, peers) in _DROP_INS.items():
        yield dict(zip(columns, (name, peers, _ratio(fresh[op]["Ratio"]), ""), strict=True))
    runs = {row["Run"]: row["Ratio"] for row in read_run("evaluate")}
    for run, work in _EVALUATIONS.items():
        cells = f"`univfast evaluate`, {work}", "a plain timm script", _ratio(runs[run]), ""
        yield dict(zip(columns, cells, strict=True))


def others() -> Iterator[Row]:
    for op, mean in means("cpu").items():
        if op not in PEERS and op != _OWN_RACE:
            yield {"Benchmark": f"`{op}`", **_spread(mean, _cases(op))}


def drop_ins() -> Iterator[Row]:
    kept = means("cpu-drop-ins-kept")
    for op, mean in means("cpu-drop-ins").items():
        yield {
            "Benchmark": f"`{op}`",
            **_spread(mean, _cases(op, "cpu-drop-ins")),
            "With results kept": _ratio(kept[op]["Ratio"]) if op in kept else "",
        }


def _spread(mean: Row, cases: list[Row]) -> Row:
    ratios = sorted(float(row["Ratio"]) for row in cases)
    return {
        "Fastest peers": ", ".join(sorted({row["Fastest peer"].split(",")[0] for row in cases})),
        "Mean ratio": _ratio(mean["Ratio"]),
        "Range": " to ".join(dict.fromkeys(map(_ratio, (ratios[0], ratios[-1])))),
    }


def slow() -> Iterator[Row]:
    columns = "Op", "Shape", "Fastest peer", "Time, ms"
    for row in read_run("cpu"):
        if row["Shape"] != MEAN and row["Op"] != _OWN_RACE and float(row["Ratio"] or 1) < 0.95:
            cells = {name: row[name].strip("()") for name in columns}
            yield cells | {"Ratio": _ratio(row["Ratio"])}


TABLES: dict[str, tuple[Callable[[], Iterable[Row]], int]] = {
    "headline": (headline, 1),
    "readme": (readme, 2),
    "others": (others, 2),
    "drop-ins": (drop_ins, 2),
    "examples": (partial(read_run, "examples"), 2),
    "slow": (slow, 3),
    "evaluate": (partial(read_run, "evaluate"), 1),
    "fused-headline": (fused_tables.headline, 1),
    "fused-tasks": (fused_tables.by_task, 1),
    "fused-models": (fused_tables.by_model, 2),
    "fused-shots": (fused_tables.by_shots, 1),
    "reduced": (partial(read_run, "reduced-decoding"), 1),
}


def with_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows, text_columns = TABLES[found[2]]
        return "\n".join([found[1], "", *markdown(rows(), text_columns), "", found[3]])

    return re.sub(r"(<!-- table: ([\w-]+) -->).*?(<!-- end -->)", table, page, flags=re.DOTALL)


def draw_plot(image: Path) -> None:
    """A bar for each mean, and a dot for each shape."""
    from matplotlib.figure import Figure

    ratios = {op: float(row["Ratio"]) for op, row in means("cpu").items() if op != _OWN_RACE}
    ratios = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure = Figure(figsize=(7.5, 0.8 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{op}  {mean:.1f}" for op, mean in ratios.items()]
    axes.barh(labels, [mean - 1 for mean in ratios.values()], 0.6, left=1, color="#a9c7e8")
    for place, op in enumerate(ratios):
        shapes = [float(row["Ratio"]) for row in _cases(op)]
        axes.plot(shapes, [place] * len(shapes), "o", color="#17406d", markersize=3.5)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.set_xlabel("Times as fast as the fastest peer: geometric mean, and each shape")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.margins(y=0.02)
    figure.savefig(image, dpi=110)


def _cases(op: str, run: str = "cpu") -> list[Row]:
    """The shapes in its mean: the others are in parentheses."""
    own = [row for row in read_run(run) if row["Op"] == op and row["Shape"] != MEAN]
    return [row for row in own if not row["Shape"].startswith("(")]


def _mean(row: Row | None) -> str:
    """With the ratio to plain torch, where a peer that was tuned for the race beats that."""
    if row is None:
        return ""
    torch = re.search(r"torch ([\d.]+)", row["Other peers"])
    tuned = torch and row["Op"] in ("fisher_vector", "rectify")
    return _ratio(row["Ratio"]) + (f" ({_ratio(torch[1])})" if torch and tuned else "")


def _ratio(ratio: str | float) -> str:
    return f"{float(ratio):.{1 if float(ratio) < 9.95 else 0}f}"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
    draw_plot(ROOT / "docs/speed.png")
