"""Ridge regression from the covariance of many rows, which stream past a block at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.ops.products import products
from univfast.ops.ridge.problem import (
    BLOCK_ELEMENTS,
    FLOAT64_ROUNDING,
    Problem,
    Ridge,
    check_rounding,
    groups_by_size,
    plus_diagonal,
)

_LEAST_BLOCK_ROWS = 512
_MAX_VARIANCE_RATIO = 1e8  # of two columns; it leaves the smaller half the digits of float64


class _Moments(NamedTuple):
    """Weighted float64 sums over rows, each taken from an origin and followed by a 1."""

    with_rows: Tensor  # [D + 1, D + 1]
    with_targets: Tensor  # [D + 1, classes]

    @classmethod
    def of(cls, problem: Problem, rows: Tensor, origin: Tensor) -> Self:
        """Each block's products are in the type of `origin`."""
        width = len(origin) + 1
        with_rows = origin.new_zeros(width, width, dtype=torch.float64)
        by_class = with_rows.new_zeros(problem.classes, width)
        step = max(BLOCK_ELEMENTS // width, width)
        buffer = origin.new_empty(min(step, len(rows)), width)
        for own in rows.split(step):
            roots, labels = problem.weights[own, None].sqrt().to(origin), problem.labels[own]
            block = buffer[: len(own)]
            torch.sub(problem.read(own), origin, out=block[:, :-1])
            block[:, -1] = 1
            columns = block.mul_(roots).T
            with_rows += products(columns, columns)
            if labels.ndim == 2:
                by_class += (labels * roots).T @ block
            else:
                by_class += _class_sums(block, roots[:, 0], labels, problem.classes)
        return cls(with_rows, 2 * by_class.T - with_rows[:, -1:])

    def centered(self, intercept: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean row and target, and the rows' products with rows and targets about those."""
        share = intercept / self.with_rows[-1, -1]
        sums, target_mean = self.with_rows[:-1, -1], self.with_targets[-1] * share
        covariance = self.with_rows[:-1, :-1].addr(sums, -sums * share)
        return (
            sums * share,
            target_mean,
            covariance,
            self.with_targets[:-1].addr(sums, -target_mean),
        )


def _class_sums(rows: Tensor, weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Unlike `index_add_` on a GPU, this sums in a fixed order."""
    sizes = labels.bincount(minlength=classes)
    order, starts = labels.argsort(stable=True), sizes.cumsum(0) - sizes
    return F.embedding_bag(order, rows, starts, mode="sum", per_sample_weights=weights[order])


def _principal_axes(covariance: Tensor, least_alpha: float) -> tuple[Tensor, Tensor]:
    """Variances and axes: `axes / (variances + alpha) @ axes.T` inverts `covariance + alpha I`."""
    own = covariance.diagonal()
    if own.dtype == torch.float64 and own.max() > _MAX_VARIANCE_RATIO * (own.min() + least_alpha):
        # Eigenvalues are only as exact as the largest, whereas a Cholesky factor ignores scales.
        penalty = least_alpha + FLOAT64_ROUNDING * len(own) * own
        factor, failed = torch.linalg.cholesky_ex(plus_diagonal(covariance, penalty))
        if not failed:
            identity = torch.eye(len(own), dtype=own.dtype, device=own.device)
            whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
            inverses, axes = torch.linalg.eigh(whitening @ whitening.T)
            inverses = inverses.clamp(min=FLOAT64_ROUNDING * inverses[-1])
            return 1 / inverses - least_alpha, whitening.T @ axes / inverses.sqrt()
    variances, axes = torch.linalg.eigh(covariance)
    return variances.clamp(min=FLOAT64_ROUNDING * variances.abs().sum()), axes


class _Spectrum:
    """The solution for every penalty, along the principal axes."""

    def __init__(
        self, moments: _Moments, origin: Tensor, intercept: bool, least_alpha: float
    ) -> None:
        mean, self.target_mean, covariance, cross = (
            part.to(origin) for part in moments.centered(intercept)
        )
        self.mean = origin + mean
        self.mean_leverage = float(intercept / moments.with_rows[-1, -1])
        self.variances, self.axes = _principal_axes(covariance, least_alpha)
        self.cross = cross.T @ self.axes

    def project(self, features: Tensor) -> Tensor:
        return products(features - self.mean, self.axes.T)

    def inverses(self, alphas: Sequence[float]) -> Tensor:
        """[D, alphas]"""
        return 1 / (self.variances[:, None] + self.variances.new_tensor(alphas))

    def weights(self, alphas: Sequence[float]) -> Tensor:
        """[alphas, classes, D], for projected rows."""
        return self.inverses(alphas).T.contiguous()[:, None] * self.cross


class PrimalRidge(Ridge):
    """One pass over the rows fits all penalties. Its memory does not grow with their number."""

    def __init__(self, problem: Problem, least_alpha: float, dtype: torch.dtype) -> None:
        self.problem, self.dtype = problem, dtype
        rows = problem.weights.nonzero()[:, 0]
        self.origin = problem.origin(rows, dtype)
        with torch.autocast(rows.device.type, enabled=False):
            self.moments = _Moments.of(
                problem, torch.arange(len(problem.weights), device=rows.device), self.origin
            )
            covariance = self.moments.centered(problem.intercept)[2]
            check_rounding(covariance, covariance.new_tensor(least_alpha), dtype)
            self.spectrum = _Spectrum(self.moments, self.origin, problem.intercept, least_alpha)

    def solve(self, alpha: float) -> tuple[Tensor, Tensor]:
        spectrum = self.spectrum
        with torch.autocast(self.origin.device.type, enabled=False):
            weight = spectrum.weights([alpha])[0] @ spectrum.axes.T
            return weight, spectrum.target_mean - weight @ spectrum.mean

    def residuals(self, alphas: Sequence[float], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        problem, width = self.problem, len(self.origin)
        weights, inverses = self.spectrum.weights(alphas), self.spectrum.inverses(alphas)
        step = max(BLOCK_ELEMENTS // max(width, weights[..., 0].numel()), _LEAST_BLOCK_ROWS)
        if problem.groups is None:
            for own in rows.split(step):
                yield own, self._without_small_groups(own[:, None], weights, inverses)[:, 0]
            return
        wanted = torch.zeros_like(problem.groups, dtype=torch.bool).index_fill_(0, rows, True)
        related = torch.isin(problem.groups, problem.groups[rows]).nonzero()[:, 0]
        for places in groups_by_size(problem.groups[related]):
            size = places.shape[1]
            if size > width:
                for members in related[places]:
                    yield from self._without_large_group(members, wanted, alphas, step)
                continue
            for members in related[places].split(max(step // size, 1)):
                residuals = self._without_small_groups(members, weights, inverses)
                yield members[wanted[members]], residuals[wanted[members]]

    def _without_small_groups(self, members: Tensor, weights: Tensor, inverses: Tensor) -> Tensor:
        """[groups, size, alphas, classes]: `(I - H)^-1 e`, with a group's own block of the hat."""
        projected, residuals = self._fitted(self.spectrum, members.flatten(), weights)
        projected, residuals = (x.unflatten(0, members.shape) for x in (projected, residuals))
        own, least = self.problem.weights[members].to(self.dtype), self.spectrum.mean_leverage
        if members.shape[1] == 1:
            leverages = own[..., None] * (projected.square_() @ inverses + least)
            return residuals.div_(
                (1 - leverages).clamp_(min=torch.finfo(self.dtype).eps)[..., None]
            )
        identity = torch.eye(members.shape[1], dtype=self.dtype, device=members.device)
        for index, inverse in enumerate(inverses.T):
            hat = ((projected * inverse) @ projected.mT + least) * own[:, None]
            residuals[:, :, index] = torch.linalg.solve(identity - hat, residuals[:, :, index])
        return residuals

    def _without_large_group(
        self, members: Tensor, wanted: Tensor, alphas: Sequence[float], step: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Fits again, to the moments less the group's."""
        own = _Moments.of(self.problem, members, self.origin)
        others = _Moments(*(whole - part for whole, part in zip(self.moments, own, strict=True)))
        spectrum = _Spectrum(others, self.origin, self.problem.intercept, min(alphas))
        weights = spectrum.weights(alphas)
        for rows in members[wanted[members]].split(step):
            yield rows, self._fitted(spectrum, rows, weights)[1]

    def _fitted(self, spectrum: _Spectrum, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The projected rows, and their plain residuals [rows, alphas, classes]."""
        projected = spectrum.project(self.problem.read(rows))
        targets = self.problem.targets(rows, self.dtype).sub_(spectrum.target_mean)
        decisions = products(projected, weights.flatten(0, 1)).unflatten(1, weights.shape[:2])
        return projected, torch.sub(targets[:, None], decisions, out=decisions)
