"""The shallow expert: encoded local descriptors, a linear SVM, and a calibrated softmax."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from univfast.common.arrays import on_host
from univfast.common.checks import check_integer
from univfast.data.images import list_images
from univfast.estimators import LinearSVM
from univfast.estimators.fusion import fit_temperature
from univfast.estimators.storage import Stored
from univfast.experts.image_encoder import ImageEncoder

_C = 10.0  # for rows of unit length


class ShallowExpert(ClassifierMixin, Stored, BaseEstimator):
    """A classifier from images, in any form that `ImageEncoder` takes, to probabilities.

    Args:
        encoder: By default Fisher vectors and super-coding of SIFT and colour moments.
        svm: By default `LinearSVM(C=10)`. The published system has an `AveragedLinearSVM`.
        cv: The number of folds whose held-out scores decide the softmax's temperature.

    Attributes:
        encoder_: The fitted encoder.
        svm_: The fitted SVM.
        temperature_: Of the softmax.
        held_out_probabilities_: For each training image, from the SVMs of the other folds. Fit
            `WeightedFusion` and `Rectifier` to these.
    """

    def __init__(self, encoder: ImageEncoder | None = None, svm: Any = None, cv: int = 5) -> None:
        self.encoder = encoder
        self.svm = svm
        self.cv = cv

    def fit(self, images: Sequence[Any], y: Any) -> Self:
        """Needs at least two classes, with two images of each."""
        images, y = list_images(images), column_or_1d(on_host(y))
        if len(images) != len(y):
            raise ValueError(f"got {len(images)} images and {len(y)} labels")
        check_classification_targets(y)
        classes, columns, counts = np.unique(y, return_inverse=True, return_counts=True)
        if len(classes) < 2 or counts.min() < 2:
            raise ValueError(
                "y needs two classes or more, with two images of each; it has "
                f"{len(classes)}, and {counts.min()} of {classes.tolist()[counts.argmin()]!r}"
            )
        folds = min(check_integer("cv", self.cv, 2), counts.min())

        self.encoder_ = ImageEncoder() if self.encoder is None else clone(self.encoder)
        X = self.encoder_.fit_transform(images)
        svm = LinearSVM(_C) if self.svm is None else clone(self.svm)
        splits = StratifiedKFold(folds, shuffle=True, random_state=0)
        held_out = _by_class(cross_val_predict(svm, X, y, cv=splits, method="decision_function"))
        self.temperature_ = fit_temperature(torch.from_numpy(held_out), torch.from_numpy(columns))
        self.held_out_probabilities_ = softmax(held_out / self.temperature_, axis=1)
        self.svm_, self.classes_ = svm.fit(X, y), classes
        return self

    def decision_function(self, images: Sequence[Any]) -> np.ndarray:
        """The SVM's scores."""
        check_is_fitted(self, "svm_")
        return self.svm_.decision_function(self.encoder_.transform(images))

    def predict_proba(self, images: Sequence[Any]) -> np.ndarray:
        """[images, classes], in the order of `classes_`."""
        return softmax(_by_class(self.decision_function(images)) / self.temperature_, axis=1)

    def predict(self, images: Sequence[Any]) -> np.ndarray:
        """Each image's most probable class."""
        columns = self.predict_proba(images).argmax(1)
        return self.classes_[columns]


def _by_class(scores: np.ndarray) -> np.ndarray:
    """Two classes come as one column, in favour of the second."""
    return np.stack([-scores, scores], 1) if scores.ndim == 1 else scores
