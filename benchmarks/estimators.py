"""The estimators against scikit-learn's. Each case fails unless both sides fit equally well."""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn import datasets, mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.svm import LinearSVC

import univfast as uf
from benchmarks.harness import Case
from benchmarks.photos import crops

DESCRIPTORS, COMPONENTS, ITERATIONS = 200_000, 256, 10
SMALL_MIXTURES = [(200, 2, 3), (2000, 512, 8), (100_000, 3, 16)]  # (rows, features, components)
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
    yield Case(
        shape, functools.partial(fit, ours), peers, data[0].size * data[0].dtype.itemsize, flops
    )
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
    margins = np.where(y[:, None] == svm.classes_[-len(w) :], 1, -1) * (X @ w.T + b)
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
        settings: dict[str, Any] = {"covariance_type": "diag", "max_iter": ITERATIONS, "tol": 0}
        settings |= start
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


def gaussian_mixture_corners(device: torch.device) -> Iterator[Case]:
    """Plain clusters in float64, which both sides fit in a step or two."""
    for count, dim, size in SMALL_MIXTURES if device.type == "cpu" else ():
        X, _ = datasets.make_blobs(count, dim, centers=size, random_state=0)
        ours = uf.GaussianMixture(size, random_state=0).fit(X)
        peer = mixture.GaussianMixture(size, covariance_type="diag", random_state=0).fit(X)
        for method in "fit", "predict_proba":
            own, other = (functools.partial(getattr(side, method), X) for side in (ours, peer))
            shape = f"{method}, {count:,} x {dim}, K {size}"
            yield Case(shape, own, {"scikit-learn": other}, X.nbytes, in_mean=False)


def _race_svms(shape: str, X: np.ndarray, y: np.ndarray) -> Iterator[Case]:
    svms = uf.LinearSVM(), LinearSVC(random_state=0)
    return _race(shape, svms, (X, y), lambda svm: -np.log(_objective(svm, X, y)), OBJECTIVE_MARGIN)


def linear_svm(device: torch.device) -> Iterator[Case]:
    for rows, features, classes in SVM_SHAPES if device.type == "cpu" else ():
        shape = f"{rows:,} x {features:,}, {classes} classes"
        yield from _race_svms(shape, *_features(rows, features, classes))


def _unscaled_tables() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for note, load in (
        ("raw pixels", datasets.load_digits),
        ("mixed units", datasets.load_breast_cancer),
    ):
        X, y = load(return_X_y=True)
        yield note, X, y
    X, y = datasets.make_classification(5000, 100, n_informative=30, n_classes=4, random_state=0)
    yield "overlapping classes", X, y
    yield "overlapping classes", X[:20, :5], y[:20]
    random = np.random.default_rng(0)
    X = scipy.sparse.random(5000, 20_000, 0.002, "csr", random_state=random)
    yield "sparse", X, (X @ random.normal(size=(20_000, 5))).argmax(1)


def svm_corners(device: torch.device) -> Iterator[Case]:
    for note, X, y in _unscaled_tables() if device.type == "cpu" else ():
        for case in _race_svms(f"{X.shape[0]:,} x {X.shape[1]:,}, {note}", X, y):
            yield replace(case, in_mean=False)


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


def ridge_classifier_cv(device: torch.device) -> Iterator[Case]:
    for rows, features, classes in CV_SHAPES if device.type == "cpu" else ():
        yield from _race(
            f"{rows:,} x {features:,}, {classes} classes",
            (uf.RidgeClassifierCV(), RidgeClassifierCV()),
            _features(rows, features, classes),
            lambda fitted: fitted.best_score_,
            OBJECTIVE_MARGIN,
        )
