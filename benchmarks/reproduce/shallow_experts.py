"""Fisher vectors against super-coding on six small tasks, and averaged SVMs on 242 characters.

Everything is fitted on training images, with C chosen without the test images.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from paired import add_gain
from reporting import TASKS, Report, make_parser
from sklearn.base import clone
from small_images import omniglot

import univfast as uf
from univfast.data import Split, load_task
from univfast.experts import ImageEncoder

FURTHER = ("mean_vector", "super_vector", "vlad", "llc")
QUICK_SHOTS, SEEDS, CS = 6, 5, (1, 10, 100)
# Three rounds of 30 passes over a tenth of the negatives, and single SVMs to set against them.
AVERAGED = uf.AveragedLinearSVM()
SINGLE = {
    "one round": uf.AveragedLinearSVM(n_rounds=1),
    "same cost, 3/10 of the negatives": uf.AveragedLinearSVM(n_rounds=1, negative_fraction=0.3),
    "same cost, 9 passes over all": uf.AveragedLinearSVM(negative_fraction=1, max_iter=9),
}


def encodings(
    train: Split, test: Split, further: tuple[str, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    """Which test images each encoding of SIFT and colour moments gets right."""
    encoder = ImageEncoder(encodings=("fisher", "super", *further)).fit(train.images)
    codes = encoder.transform_each(train.images + test.images)
    fv, sc = codes.pop("fisher"), codes.pop("super")
    both = np.hstack([fv, sc]) / np.float32(2**0.5)
    for method, rows in ({"fv": fv, "sc": sc, "fv+sc": both} | codes).items():
        svm = uf.LinearSVMCV().fit(rows[: len(train)], train.labels)
        yield method, svm.predict(rows[len(train) :]) == test.labels


def compare_averaged(report: Report, data: Path, quick: bool) -> None:
    """They are meant for hundreds of classes, where nearly every row is a negative."""
    train, held_out, test = splits = omniglot(data, quick)
    encoder = ImageEncoder("sift", "fisher", 16, dimension=32, levels=(1, 2), min_side=40)
    encoder.fit(list(train.images))
    rows, held_out_rows, test_rows = (encoder.transform(list(own.images)) for own in splits)

    def trial(svm: uf.AveragedLinearSVM) -> tuple[np.ndarray, float]:
        """Which test images each seed gets right, and the CPU seconds of a fit."""
        fits = [clone(svm).set_params(C=C).fit(rows, train.labels) for C in CS]
        svm = max(fits, key=lambda fit: fit.score(held_out_rows, held_out.labels))
        start = time.process_time()
        fits = [clone(svm).set_params(random_state=s).fit(rows, train.labels) for s in range(SEEDS)]
        seconds = (time.process_time() - start) / SEEDS
        return np.stack([fit.predict(test_rows) == test.labels for fit in fits]), seconds

    right, seconds = trial(AVERAGED)
    for baseline, svm in SINGLE.items():
        base, base_seconds = trial(svm)
        add_gain(report, "averaged", "omniglot", right, baseline, base)
        report.add("averaged", "omniglot", "CPU seconds", seconds, baseline, base_seconds)


def main() -> None:
    parser = make_parser(__doc__, quick=f"train on {QUICK_SHOTS} per class, and fewer characters")
    parser.add_argument("--further", action="store_true", help=f"also score {', '.join(FURTHER)}")
    arguments = parser.parse_args()

    report, by_task = Report(), []
    for name in TASKS:
        task = load_task(arguments.data / "classification" / name)
        train = task.with_shots(QUICK_SHOTS, seed=0).train if arguments.quick else task.train
        right = dict(encodings(train, task.test, FURTHER if arguments.further else ()))
        right["largest class"] = task.test.labels == np.bincount(task.test.labels).argmax()
        by_task.append(right)
        add_encodings(report, name, right)
    together = {method: np.concatenate([own[method] for own in by_task]) for method in by_task[0]}
    add_encodings(report, "all test images", together)
    compare_averaged(report, arguments.data, arguments.quick)
    report.finish()


def add_encodings(report: Report, variant: str, right: dict[str, np.ndarray]) -> None:
    for method in list(right)[:-1]:
        baseline = "largest class" if method == "fv" else "fv"
        add_gain(report, method, variant, right[method][None], baseline, right[baseline][None])


if __name__ == "__main__":
    main()
