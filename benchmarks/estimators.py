"""The estimators against scikit-learn's. Each case fails unless both sides fit equally well."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import LinearSVC

import univfast as uf
from benchmarks.harness import Case
from benchmarks.photos import crops

DESCRIPTORS, COMPONENTS, ITERATIONS = 200_000, 256, 10
# (rows, features, classes)
SVM_SHAPES = [(1000, 512, 10), (20_000, 512, 10), (5000, 512, 100), (1000, 32_768, 10)]
CV_SHAPES = [
    (300, 512, 10),
    (20_000, 512, 10),
    (1000, 512, 100),
    (2000, 4096, 10),
    (300, 32_768, 10),
]
TEST_ROWS = 2000

# How far ours may fall short.
LIKELIHOOD_MARGIN = 1e-3  # per descriptor
SEED_MARGIN = 0.3  # the same, from different starts: two seeds of k-means differ this much
OBJECTIVE_MARGIN = 1e-4  # relative
ACCURACY_MARGIN = 0.005


def _race(
    shape: str,
    estimators: tuple[Any, Any],
    data: tuple[np.ndarray, ...],
    quality: Callable[[Any], float],
    margin: float,
    flops: int = 0,
) -> Iterator[Case]:
    """Has our fit and the peer's timed, then compares what those very fits learned."""

    def fit(estimator: Any) -> None:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            estimator.fit(*data)

    ours, peer = estimators
    peers: dict[str, Callable[[], object]] = {"scikit-learn": functools.partial(fit, peer)}
    yield Case(shape, functools.partial(fit, ours), peers, data[0].nbytes, flops)
    if hasattr(peer, "n_features_in_") and not quality(ours) >= quality(peer) - margin:
        raise RuntimeError(f"{shape}: our fit scores {quality(ours)}, the peer's {quality(peer)}")


def _features(count: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Pooled outputs if 512 features are asked for, and Fisher vectors otherwise."""
    most = max(rows for rows, _, among in SVM_SHAPES + CV_SHAPES if among == classes)
    labels, rows, cells = crops(most + TEST_ROWS, classes)
    if features != rows.shape[1]:
        encoder = uf.MixtureEncoder(features // (2 * cells.shape[2]), random_state=0)
        rows = encoder.fit(cells[:300]).transform(cells[:count])
    return rows[:count].numpy(), labels[:count].numpy()


def _objective(svm: Any, X: np.ndarray, y: np.ndarray) -> float:
    w, b = svm.coef_.astype(float), svm.intercept_.astype(float)
    margins = np.where(y[:, None] == svm.classes_, 1, -1) * (X @ w.T + b)
    return (np.sum(w**2) + np.sum(b**2)) / 2 + svm.C * np.sum(np.maximum(0, 1 - margins) ** 2)


def gaussian_mixture(device: torch.device) -> Iterator[Case]:
    if device.type != "cpu":
        return
    X = crops(7000, 100).cells.flatten(0, 1)[:DESCRIPTORS].numpy()
    same_start = {
        "weights_init": np.full(COMPONENTS, 1 / COMPONENTS),
        "means_init": X[:: DESCRIPTORS // COMPONENTS][:COMPONENTS],
        "precisions_init": np.tile(1 / X.var(0), (COMPONENTS, 1)),
    }
    for name, start in ("the same start", same_start), ("k-means", {}):
        settings = {"covariance_type": "diag", "max_iter": ITERATIONS, "tol": 0, **start}
        yield from _race(
            f"{len(X):,} x {X.shape[1]}, K {COMPONENTS}, {ITERATIONS} iterations from {name}",
            (
                uf.GaussianMixture(COMPONENTS, random_state=0, **settings),
                mixture.GaussianMixture(COMPONENTS, random_state=0, **settings),
            ),
            (X,),
            lambda fitted: fitted.score(X),
            LIKELIHOOD_MARGIN if start else SEED_MARGIN,
            ITERATIONS * 4 * X.size * COMPONENTS,
        )


def linear_svm(device: torch.device) -> Iterator[Case]:
    for rows, features, classes in SVM_SHAPES if device.type == "cpu" else ():
        X, y = _features(rows, features, classes)
        yield from _race(
            f"{rows:,} x {features:,}, {classes} classes",
            (uf.LinearSVM(), LinearSVC(random_state=0)),
            (X, y),
            lambda fitted: -np.log(_objective(fitted, X, y)),
            OBJECTIVE_MARGIN,
        )


def linear_svm_cv(device: torch.device) -> Iterator[Case]:
    for rows, features, classes in CV_SHAPES if device.type == "cpu" else ():
        X, y = _features(rows + TEST_ROWS, features, classes)
        ours = uf.LinearSVMCV(cv=StratifiedKFold(3))
        search = GridSearchCV(
            LinearSVC(random_state=0), {"C": ours.Cs}, cv=ours.cv, n_jobs=torch.get_num_threads()
        )
        yield from _race(
            f"{rows:,} x {features:,}, {classes} classes",
            (ours, search),
            (X[:rows], y[:rows]),
            lambda fitted: fitted.score(X[rows:], y[rows:]),
            ACCURACY_MARGIN,
        )
