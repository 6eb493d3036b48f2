"""A linear SVM that scores an image by its best box, and learns from image labels alone.

With F(i, r) the `ObjectCentricPool` of box r in image i, each class minimises

    |w|^2 / 2 + C sum_i weight_i max(0, 1 - y_i max_r (w.F(i, r) + b))

where the weights give positives and negatives the same total.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import average_precision_score
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_integer, check_positive
from univfast.estimators._scenes import Candidates, Scene, as_candidates
from univfast.estimators.storage import Stored
from univfast.estimators.targets import Targets
from univfast.estimators.validation import seed_from
from univfast.nn import ObjectCentricPool

_FIRST_STEP, _DECAY = 0.5, 0.75
_SAMPLED_BOXES = 8
_LAST_RUN = 32  # times the epochs of the others: a rough model moves boxes well, but ranks badly
_LARGE, _SMALL = 0.4, 0.1  # the floors to choose from
# Parts classify about as well as whole objects, so the small floor must win by these points of
# average precision, or halve the error.
_CLEAR_GAIN = 8


class LatentSVM(ClassifierMixin, Stored, BaseEstimator):
    """Object-centric pooling's classifier, on `Scene`s.

    Positives start as whole images. Training alternates between averaged SGD and moving each
    positive to its best box. A model prefers the very boxes that it was trained on, so each fold
    of the images is moved by a model of the other folds.

    Args:
        C: The weight of the summed loss.
        levels: The grids that pool the inside of a box.
        min_areas: Floors on a box's share of the image, taken in turn. Prediction keeps the last.
            By default 0.4, or 0.1 if that classifies the folds clearly better.
        n_alternations: For each floor.
        n_folds: With 1, a model moves its own training images, as in the published method.
        n_epochs: For each run of SGD, and 32 times that for the last. The first is not averaged.

    Attributes:
        min_area_: The last floor.
        coef_: [classes, features].
        intercept_: [classes].
        boxes_: [images, classes, 4], the box last trained on for each positive, and NaN elsewhere.
    """

    def __init__(
        self,
        C: float = 10.0,
        *,
        levels: Sequence[int] = (1, 3),
        min_areas: Sequence[float] | None = None,
        n_alternations: int = 8,
        n_folds: int = 2,
        n_epochs: int = 2,
        random_state: Any = 0,
    ) -> None:
        self.C = C
        self.levels = levels
        self.min_areas = min_areas
        self.n_alternations = n_alternations
        self.n_folds = n_folds
        self.n_epochs = n_epochs
        self.random_state = random_state

    def fit(self, scenes: Iterable[Scene], y: Array) -> Self:
        """`y` holds one class for each scene, or a column of 0 and 1 for each label."""
        C = check_positive("C", self.C)
        schedules = [[_LARGE], [_SMALL]] if self.min_areas is None else [_checked(self.min_areas)]
        alternations = check_integer("n_alternations", self.n_alternations, 1)
        epochs = check_integer("n_epochs", self.n_epochs, 2)
        folds = check_integer("n_folds", self.n_folds, 1)
        images, y = list(as_candidates(scenes)), np.asarray(on_host(y))
        if y.shape[:1] != (len(images),) or not images:
            raise ValueError(
                f"y must have one row for each of at least one scene, got shape {list(y.shape)} "
                f"for {len(images)} scenes"
            )
        targets = Targets(y, None, None)
        present = targets.labels
        if not targets.multilabel:
            present = present[:, None] == np.arange(len(targets.classes))
        costs = Targets(present, None, "balanced").costs(slice(None)).T

        generator = np.random.default_rng(seed_from(self.random_state))
        descent = _LatentSGD(self._pool(), images, costs, C, generator)
        trials = [
            _alternate(descent, present, own, alternations, folds, epochs) for own in schedules
        ]
        errors = [_error(present, turns) for _, turns in trials] if len(trials) > 1 else []
        best = -1 if errors and errors[1] < max(errors[0] - _CLEAR_GAIN, errors[0] / 2) else 0
        descent.chosen, self.min_area_ = trials[best][0], schedules[best][-1]
        descent.run(np.arange(len(images)), _LAST_RUN * epochs)

        self.classes_, self.multilabel_ = targets.classes, targets.multilabel
        self.coef_ = descent.weight.numpy(force=True)
        self.intercept_ = (descent.bias - descent.weight @ descent.center).numpy(force=True)
        boxes = [own.boxes[on_host(rows)] for own, rows in zip(images, descent.chosen, strict=True)]
        self.boxes_ = np.where(present[..., None], boxes, np.nan)
        return self

    def locate(self, scenes: Iterable[Scene]) -> tuple[Array, Array]:
        """Every class's score [n, classes] and best box [n, classes, 4] in each scene."""
        check_is_fitted(self)
        floor = self.min_area_ if self.min_areas is None else _checked(self.min_areas)[-1]
        pool, weight = self._pool(), torch.tensor(self.coef_)
        channels = weight.shape[1] // (1 + sum(side**2 for side in pool.levels))
        scores, boxes = [], []
        for image in as_candidates(scenes, channels):
            best, rows = map(on_host, _best_boxes(pool, image, weight.to(image.map.device), floor))
            scores.append(best + self.intercept_)
            boxes.append(image.boxes[rows])
        return np.reshape(scores, (-1, len(weight))), np.reshape(boxes, (-1, len(weight), 4))

    def decision_function(self, scenes: Iterable[Scene]) -> Array:
        """Scores [n, classes], also for two classes, since each has its own boxes."""
        return self.locate(scenes)[0]

    def predict(self, scenes: Iterable[Scene]) -> Array:
        """Each scene's class, or its 0 or 1 for every label if the targets came as such."""
        scores = self.decision_function(scenes)
        return (scores > 0).astype(int) if self.multilabel_ else self.classes_[scores.argmax(1)]

    def _pool(self) -> ObjectCentricPool:
        return ObjectCentricPool(self.levels)


def _checked(min_areas: Sequence[float]) -> list[float]:
    if np.ndim(min_areas) != 1 or len(min_areas) == 0:
        raise ValueError(f"min_areas must hold at least one value, got {min_areas!r}")
    return [check_positive("each of min_areas", floor, 1) for floor in min_areas]


def _error(present: Array, turns: list[Array]) -> float:
    """100 less the folds' mean average precision, over the later half of the turns."""
    seen, later = present.any(0), turns[len(turns) // 2 :]
    precisions = [average_precision_score(present[:, seen], scores[:, seen]) for scores in later]
    return 100 - 100 * float(np.mean(precisions))


def _alternate(
    descent: "_LatentSGD",
    present: Array,
    floors: list[float],
    alternations: int,
    folds: int,
    epochs: int,
) -> tuple[Tensor, list[Array]]:
    """Moves the positives from whole images. Gives their boxes' rows, and each turn's decisions."""
    descent.chosen, turns = torch.zeros_like(descent.chosen), []
    choices = list(dropwhile(lambda floor: floor == 1, floors))
    for turn, floor in enumerate(np.repeat(choices, alternations)):
        # A whole image has no background, which any model trained on whole images then prefers.
        # So the first floor that allows a choice also keeps positives well below the whole.
        ceiling = (1 + floor) / 2 if turn < alternations else 1
        chosen, scores = descent.chosen.clone(), torch.empty_like(descent.costs)
        for known, moved in _folds(present, folds, descent.generator):
            descent.run(known, epochs)
            scores[moved], chosen[moved] = descent.locate(moved, floor, ceiling)
        descent.chosen = chosen
        turns.append(on_host(scores))
    return descent.chosen, turns


def _folds(
    present: Array, count: int, generator: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """The images to learn from, and those to move. Like labels are dealt evenly."""
    order = np.lexsort([generator.random(len(present)), *present.T])
    count = min(count, len(order))
    for fold in range(count):
        moved = order[fold::count]
        yield np.setdiff1d(order, moved) if count > 1 else order, moved


def _best_boxes(
    pool: ObjectCentricPool, image: Candidates, weight: Tensor, floor: float, ceiling: float = 1
) -> tuple[Tensor, Tensor]:
    """Each class's best score and its row, among boxes of such an area, or else the whole image."""
    allowed = (image.areas >= floor) & (image.areas <= ceiling)
    allowed[0] |= ~allowed.any()
    (rows,) = allowed.nonzero(as_tuple=True)
    scores, best = pool.scores(image.map, image.cells[rows], weight).max(0)
    return scores, rows[best]


class _LatentSGD:
    """Averaged SGD for all classes at once. A step takes one image, and scores all its boxes.

    Pooled maxima share a large mean, which would force tiny steps, so they are centred.
    """

    def __init__(
        self,
        pool: ObjectCentricPool,
        images: list[Candidates],
        costs: Array,
        C: float,
        generator: np.random.Generator,
    ) -> None:
        self.pool, self.images, self.generator = pool, images, generator
        wholes = torch.cat([pool(image.map, image.cells[:1]) for image in images])
        self.costs, self.center = wholes.new_tensor(costs), wholes.mean(0)
        # Whole images can be all alike when their parts are not, so the spread is that of boxes.
        some = (pool(own.map, own.cells[:: -(-len(own.cells) // _SAMPLED_BOXES)]) for own in images)
        spreads = [(pooled - self.center).square().sum(1).mean().item() for pooled in some]
        self.variance = float(np.mean(spreads)) or 1.0
        self.shrinkage, self.steps = 1 / (C * len(images)), 0
        self.first_rate = _FIRST_STEP / max(self.variance, self.shrinkage)
        self.weight = wholes.new_zeros((costs.shape[1], wholes.shape[1]))
        self.bias = wholes.new_zeros(costs.shape[1])
        self.chosen = torch.zeros_like(self.costs, dtype=torch.int64)

    def locate(self, rows: Array, floor: float, ceiling: float) -> tuple[Tensor, Tensor]:
        """These images' decisions and best boxes, both [rows, classes]."""
        best = (_best_boxes(self.pool, self.images[r], self.weight, floor, ceiling) for r in rows)
        scores, boxes = map(torch.stack, zip(*best, strict=True))
        return scores + self.bias - self.weight @ self.center, boxes

    def run(self, rows: Array, epochs: int) -> None:
        """Starts afresh on these images. Leaves the mean of the planes after the first epoch."""
        self.weight.zero_(), self.bias.zero_()
        self.steps = 0
        order = np.concatenate([self.generator.permutation(rows) for _ in range(epochs)]).tolist()
        for index in order[: len(rows)]:
            self._step(index)
        weight, bias = self.weight.clone(), self.bias.clone()
        for count, index in enumerate(order[len(rows) :], 1):
            self._step(index)
            weight.lerp_(self.weight, 1 / count), bias.lerp_(self.bias, 1 / count)
        self.weight, self.bias = weight, bias

    def _step(self, index: int) -> None:
        image, costs = self.images[index], self.costs[index]
        hardest = self.pool.scores(image.map, image.cells, self.weight).argmax(0)
        rows = torch.where(costs > 0, self.chosen[index], hardest)
        features = self.pool(image.map, image.cells[rows]) - self.center
        margins = costs.sign() * ((features * self.weight).sum(1) + self.bias)

        rate = self.first_rate * (1 + self.shrinkage * self.first_rate * self.steps) ** -_DECAY
        pulls = rate * costs * (margins < 1)
        self.weight.mul_(1 - rate * self.shrinkage).addcmul_(pulls[:, None], features)
        self.bias += self.variance * pulls
        self.steps += 1
