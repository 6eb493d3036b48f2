"""The linear probe: one-vs-rest SVMs, with C chosen by cross-validation on the training rows."""

import numpy as np
from numpy.typing import NDArray

from univfast.estimators import LinearSVMCV

CS = (0.01, 0.1, 1.0, 10.0, 100.0)
FOLDS = 3


def fit_probe(features: NDArray[np.floating], labels: NDArray[np.int64], seed: int) -> LinearSVMCV:
    """The folds depend on the labels and the seed alone, so all pairs get the same ones."""
    return LinearSVMCV(CS, FOLDS, random_state=seed).fit(features, labels)
