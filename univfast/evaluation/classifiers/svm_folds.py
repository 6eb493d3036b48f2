"""The SVM probe's search, which keeps what its folds decided about the rows that they held out."""

from typing import Self

import numpy as np

from univfast.common.arrays import Array
from univfast.common.sampling import Rows
from univfast.estimators.folds import Fold, FoldAccuracy
from univfast.estimators.svm import LinearSVMCV
from univfast.estimators.targets import Targets


class RecordingSVM(LinearSVMCV):
    def record(self, kept_rows: Rows, held_out: Array) -> Self:
        """Makes `fit` write into `held_out [Cs, kept rows, hyperplanes]`."""
        self._record = kept_rows, held_out
        return self

    def _fold_accuracy(self, targets: Targets, fold: Fold) -> FoldAccuracy:
        return _Recorder(targets, fold, *self._record)


class _Recorder(FoldAccuracy):
    def __init__(self, targets: Targets, fold: Fold, kept_rows: Rows, held_out: Array) -> None:
        super().__init__(targets, fold, len(held_out))
        self.places = np.flatnonzero(fold.test[kept_rows])
        self.kept_rows, self.held_out = kept_rows[self.places], held_out

    def add(self, trial: int, problems: slice, scores: Array) -> None:
        super().add(trial, problems, scores)
        self.held_out[trial, self.places, problems] = scores[:, self.kept_rows].T
