"""Draws the ratios that benchmarks.run printed: a bar for each mean, and a dot for each shape."""

import argparse
import collections
from pathlib import Path

from matplotlib.figure import Figure

TICKS = [1, 2, 5, 10, 20, 50, 100, 200]


def read_ratios(table: str) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Each op's geometric mean, and the ratios that it is the mean of."""
    means, shapes = {}, collections.defaultdict(list)
    for line in table.splitlines():
        match [cell.strip(" *") for cell in line.split("|")[1:-1]]:
            case [op, "geometric mean", _, _, ratio, *_]:
                means[op] = float(ratio)
            case [op, shape, _, _, ratio, *_] if op not in ("Op", "---") and shape[0] != "(":
                shapes[op].append(float(ratio))
    means.pop("both_encodings", None)  # It races one of our own.
    return dict(sorted(means.items(), key=lambda item: item[1])), shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    means, shapes = read_ratios(arguments.table.read_text())

    figure = Figure(figsize=(7.5, 0.8 + 0.3 * len(means)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [f"{op}  {mean:.1f}" for op, mean in means.items()],
        [mean - 1 for mean in means.values()],
        0.6,
        left=1,
        color="#a9c7e8",
    )
    for row, op in enumerate(means):
        axes.plot(shapes[op], [row] * len(shapes[op]), "o", color="#17406d", markersize=3.5)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.set_xlabel("Times as fast as the fastest peer: geometric mean, and each shape")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.margins(y=0.02)
    figure.savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
