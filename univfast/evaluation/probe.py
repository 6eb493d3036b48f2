"""The linear probe: one-vs-rest SVMs, with C chosen by cross-validation on the training rows."""

import numpy as np
from numpy.typing import NDArray

from univfast.estimators import LinearSVMCV

CS = (0.01, 0.1, 1.0, 10.0, 100.0)
FOLDS = 3
# On a small task one image can decide between two values of C, so the folds get no shortcut.
_TOLERANCE = 1e-6


def fit_probe(features: NDArray[np.floating], labels: NDArray[np.int64], seed: int) -> LinearSVMCV:
    """The folds depend on the labels and the seed alone, so all pairs get the same ones."""
    probe = LinearSVMCV(CS, FOLDS, tol=_TOLERANCE, cv_tol=_TOLERANCE, random_state=seed)
    return probe.fit(features, labels)
