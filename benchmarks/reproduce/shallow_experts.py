"""Fisher vectors against super-coding, both together, and averaged SVMs, on six small tasks.

The descriptors are SIFT and colour moments. Everything is fitted on training images, with C chosen
by cross-validation there, and scored on test images.
"""

from collections.abc import Iterator

import numpy as np
from reporting import TASKS, Report, make_parser

import univfast as uf
from univfast.data import Split, load_task
from univfast.experts import ImageEncoder

FURTHER = ("mean_vector", "super_vector", "vlad", "llc")
QUICK_SHOTS = 6


def compare(
    train: Split, test: Split, further: tuple[str, ...]
) -> Iterator[tuple[str, str, float, str, float]]:
    """The method, a note on its settings and its accuracy; the baseline and its accuracy."""
    encoder = ImageEncoder(encodings=("fisher", "super", *further)).fit(train.images)
    codes = encoder.transform_each(train.images + test.images)
    both = np.hstack([codes["fisher"], codes["super"]]) / np.float32(2**0.5)

    def accuracy(svm: uf.LinearSVMCV | uf.AveragedLinearSVM, rows: np.ndarray) -> float:
        svm.fit(rows[: len(train)], train.labels)
        return round(100 * svm.score(rows[len(train) :], test.labels), 2)

    exact = uf.LinearSVMCV()
    fv, sc, joined = (accuracy(exact, rows) for rows in (codes["fisher"], codes["super"], both))
    yield "fv", "", fv, "largest class", round(100 * np.bincount(test.labels).max() / len(test), 2)
    yield "sc", "", sc, "fv", fv
    yield "fv+sc", "", joined, "fv", fv
    for note, fraction in (("", 1.0), (", a tenth of the negatives", 0.1)):
        averaged = uf.AveragedLinearSVM(exact.C_, negative_fraction=fraction)
        yield "averaged", note, accuracy(averaged, both), "fv+sc", joined
    for name in further:
        yield name, "", accuracy(exact, codes[name]), "fv", fv


def main() -> None:
    parser = make_parser(__doc__, quick=f"train on {QUICK_SHOTS} per class")
    parser.add_argument("--further", action="store_true", help=f"also score {', '.join(FURTHER)}")
    arguments = parser.parse_args()
    further = FURTHER if arguments.further else ()

    report = Report()
    for name in TASKS:
        task = load_task(arguments.data / "classification" / name)
        train = task.with_shots(QUICK_SHOTS, seed=0).train if arguments.quick else task.train
        for method, note, value, baseline, base in compare(train, task.test, further):
            report.add(method, name + note, "accuracy", value, baseline, base)
    report.finish()


if __name__ == "__main__":
    main()
