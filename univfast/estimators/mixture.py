"""A Gaussian mixture with diagonal covariances, fitted by EM on `gmm_statistics`."""

import math
import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from univfast import ops
from univfast.common.arrays import Array, on_host
from univfast.common.checks import (
    check_choice,
    check_flag,
    check_integer,
    check_number,
    check_shape,
    check_values,
)
from univfast.common.devices import choose_device
from univfast.estimators.storage import Stored
from univfast.estimators.validation import as_rows, like, seed_from
from univfast.ops.clustering.em import Mixture, log_joints, regularized, run_em
from univfast.ops.clustering.kmeans import nearest_mixture
from univfast.ops.clustering.starts import STARTS
from univfast.ops.reference import real_type


class GaussianMixture(DensityMixin, Stored, BaseEstimator):
    """As scikit-learn's with `covariance_type="diag"`, in bounded memory, on the CPU or a GPU.

    Rows may be NumPy, torch or CuPy arrays, and results come back in the same kind. What is
    learned is always kept in NumPy arrays.

    Args:
        n_components: The number of Gaussians.
        max_iter: The most EM iterations.
        tol: EM stops once an iteration gains about this little in mean log-likelihood.
        reg_covar: Added to every variance.
        random_state: Decides the starts.
        covariance_type: Only `"diag"`, where scikit-learn's default is `"full"`.
        n_init: How many starts to try. The mixture with the highest likelihood is kept.
        init_params: `"kmeans"`; `"k-means++"` or `"random_from_data"`, which start from single
            rows; or `"random"`, which starts from random posteriors.
        warm_start: Whether a fitted mixture goes on from where it is, in place of new starts.
        weights_init: [K], to replace the start's weights.
        means_init: [K, D], to replace its means.
        precisions_init: [K, D], to replace the inverses of its variances.
        device: Where to work; by default where the rows are. They are sent there in chunks.
        verbose: Has no effect.
        verbose_interval: Has none either.

    Attributes:
        weights_: [K].
        means_: [K, D].
        covariances_: The variances [K, D].
        converged_: Whether EM met `tol`.
        n_iter_: How many iterations it took.
        lower_bound_: The mean log-likelihood of the training rows.
    """

    means_: Array

    def __init__(
        self,
        n_components: int = 1,
        max_iter: int = 100,
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        random_state: Any = None,
        *,
        covariance_type: str = "diag",
        n_init: int = 1,
        init_params: str = "kmeans",
        warm_start: bool = False,
        weights_init: Array | None = None,
        means_init: Array | None = None,
        precisions_init: Array | None = None,
        device: str | torch.device | None = None,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.max_iter = max_iter
        self.tol = tol
        self.reg_covar = reg_covar
        self.random_state = random_state
        self.covariance_type = covariance_type
        self.n_init = n_init
        self.init_params = init_params
        self.warm_start = warm_start
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.device = device
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    @torch.inference_mode()
    def fit(self, X: Array, y: None = None) -> Self:
        """Runs EM on the rows of X. A component left without rows takes half of the heaviest."""
        count = check_integer("n_components", self.n_components, 1)
        max_iter = check_integer("max_iter", self.max_iter, 0)
        tol = check_number("tol", self.tol, 0)
        check_number("reg_covar", self.reg_covar, 0)
        check_choice("covariance_type", self.covariance_type, ("diag",))
        check_choice("init_params", self.init_params, STARTS)
        n_init = check_integer("n_init", self.n_init, 1)
        warm = check_flag("warm_start", self.warm_start) and hasattr(self, "means_")
        if warm and len(self.means_) != count:
            raise ValueError(
                f"warm_start goes on from {len(self.means_)} components, but n_components={count}"
            )
        rows = self._rows(X, reset=not warm)
        if len(rows) < count:
            raise ValueError(f"n_components={count} needs as many rows, got n_samples={len(rows)}")
        device = choose_device(self.device or rows.device)

        fits = []
        for seed in [None] if warm else self._seeds(n_init):
            start = self._mixture() if seed is None else self._start(rows, device, seed)
            fit = run_em(rows, start, device, self.reg_covar, max_iter, tol)
            rounded = Mixture._make(part.to(real_type(rows.dtype)).double() for part in fit[0])
            fits.append((self._mean_log_likelihood(rows, rounded), fit))
        self.lower_bound_, (mixture, self.n_iter_, self.converged_) = max(fits, key=itemgetter(0))
        if max_iter and not self.converged_:
            warnings.warn(
                f"GaussianMixture did not converge in {max_iter} iterations; raise max_iter or tol",
                ConvergenceWarning,
                stacklevel=2,
            )
        self.weights_, self.means_, self.covariances_ = (
            part.to(real_type(rows.dtype)).numpy() for part in mixture
        )
        return self

    def fit_predict(self, X: Array, y: None = None) -> Array:
        """`fit`, then `predict`."""
        return self.fit(X).predict(X)

    def predict(self, X: Array) -> Array:
        """Each row's most probable component."""
        return like(X, self._reduce(self._rows(X), lambda joints: ops.topk(joints, 1)[1][:, 0]))

    def predict_proba(self, X: Array) -> Array:
        """The posteriors [rows, K]."""
        return like(X, self._reduce(self._rows(X), lambda joints: joints.softmax(1)))

    def score_samples(self, X: Array) -> Array:
        """Each row's log-likelihood."""
        return like(X, self._reduce(self._rows(X), _log_sum))

    def score(self, X: Array, y: None = None) -> float:
        """The mean log-likelihood."""
        return self._mean_log_likelihood(self._rows(X))

    def aic(self, X: Array) -> float:
        """Akaike's information criterion; lower is better."""
        return -2 * self.score(X) * len(X) + 2 * self._free_parameters()

    def bic(self, X: Array) -> float:
        """The Bayesian information criterion; lower is better."""
        return -2 * self.score(X) * len(X) + math.log(len(X)) * self._free_parameters()

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Draws rows from the mixture, and returns them with their components."""
        check_is_fitted(self)
        generator = np.random.default_rng(seed_from(self.random_state))
        size = check_integer("n_samples", n_samples, 1)
        labels = generator.choice(len(self.weights_), size, p=self.weights_ / self.weights_.sum())
        noise = generator.standard_normal((size, self.n_features_in_), self.means_.dtype)
        return self.means_[labels] + noise * np.sqrt(self.covariances_[labels]), labels

    @property
    def precisions_(self) -> Array:
        """The inverse variances [K, D]."""
        return 1 / self.covariances_

    @property
    def precisions_cholesky_(self) -> Array:
        """The inverse standard deviations [K, D]."""
        return np.sqrt(self.precisions_)

    def _rows(self, X: Array, reset: bool = False) -> Tensor:
        if not reset:
            check_is_fitted(self, "means_")
        rows = as_rows("X", X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return rows

    def _seeds(self, count: int) -> list[int]:
        """The first is the same for any count, so that more starts never fit worse."""
        first = seed_from(self.random_state)
        count = count if self.means_init is None else 1  # Given means leave nothing to chance.
        return [first, *np.random.default_rng(first).integers(2**31, size=count - 1).tolist()]

    def _mixture(self) -> Mixture:
        parts = self.weights_, self.means_, self.covariances_
        return Mixture._make(torch.from_numpy(part.astype(float)) for part in parts)

    def _start(self, rows: Tensor, device: torch.device, seed: int) -> Mixture:
        shape = (self.n_components, rows.shape[1])
        weights = self._given("weights_init", shape[:1], low=0)
        means = self._given("means_init", shape, low=torch.finfo(real_type(rows.dtype)).min)
        precisions = self._given("precisions_init", shape, low=torch.finfo(torch.float32).tiny)
        if weights is not None and abs(weights.sum() - 1) > 1e-4:
            raise ValueError(f"weights_init must sum to 1, got {weights.sum().item()}")
        given = (weights, means, None if precisions is None else 1 / precisions)
        if all(part is not None for part in given):
            return Mixture._make(given)
        if means is None:
            found = STARTS[self.init_params](rows, shape[0], seed, device)
            if (distinct := len(found.means.unique(dim=0))) < shape[0]:
                warnings.warn(
                    f"found only {distinct} distinct rows for {shape[0]} components, "
                    "so some will coincide",
                    ConvergenceWarning,
                    stacklevel=3,
                )
        else:
            found = nearest_mixture(rows, means, device)
        pairs = zip(given, regularized(found, rows, self.reg_covar), strict=True)
        return Mixture._make(default if part is None else part for part, default in pairs)

    def _given(self, name: str, shape: tuple[int, ...], low: float) -> Tensor | None:
        if (value := getattr(self, name)) is None:
            return None
        part = torch.from_numpy(np.array(on_host(value), float))
        check_shape(name, part, *shape)
        check_values(name, part, low)
        return part

    def _reduce(
        self, rows: Tensor, reduce: Callable[[Tensor], Tensor], mixture: Mixture | None = None
    ) -> Tensor:
        device = choose_device(self.device or rows.device)
        tables = log_joints(rows, mixture or self._mixture(), device)
        result = torch.cat([reduce(table).to(rows.device) for table in tables])
        return result.to(real_type(rows.dtype)) if result.is_floating_point() else result

    def _mean_log_likelihood(self, rows: Tensor, mixture: Mixture | None = None) -> float:
        return self._reduce(rows, _log_sum, mixture).cpu().double().mean().item()

    def _free_parameters(self) -> int:
        return 2 * self.means_.size + len(self.weights_) - 1


def _log_sum(joints: Tensor) -> Tensor:
    # Unlike torch.logsumexp, keeps exp away from underflow, where it is many times slower.
    best = joints.amax(1)
    return best + joints.sub_(best[:, None]).clamp_(min=-60).exp_().sum(1).log()
