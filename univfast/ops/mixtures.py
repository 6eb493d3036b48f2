"""Statistics of descriptors under a diagonal Gaussian mixture, and the encodings built on them.

`x` is [N, D], or [B, N, D] with optional `lengths` [B]. The mixture is `weights` [K], `means`
[K, D] and `variances` [K, D].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from univfast.ops import _native
from univfast.ops._arrays import Array, as_floats, as_integers, keeps_array_kind
from univfast.ops._checks import check_number, check_shape, check_values
from univfast.ops._registry import needs_gradient, operator
from univfast.ops.reference import mixtures as reference
from univfast.ops.reference import real_type


@keeps_array_kind
def gmm_statistics(
    x: Array, weights: Array, means: Array, variances: Array, lengths: Array | None = None
) -> tuple[Array, Array, Array]:
    """The sums n [K], z1 [K, D] and z2 [K, D] of g, g z and g z^2 over each image's descriptors.

    g are the posteriors, of which those under 1e-6 may be dropped, and z = (x - mean) / deviation.
    16-bit input gives float32 sums.
    """
    n, z1, z2 = _statistics(_Inputs.checked(x, weights, means, variances, lengths))
    return (n, z1, z2) if x.ndim == 3 else (n[0], z1[0], z2[0])


@keeps_array_kind
def fisher_vector(
    x: Array,
    weights: Array,
    means: Array,
    variances: Array,
    lengths: Array | None = None,
    normalize: bool = True,
) -> Array:
    """Each image's Fisher vector [2 K D], in VLFeat's layout and signs:

        [ z1_k / (N sqrt(w_k)) for all k | (z2_k - n_k) / (N sqrt(2 w_k)) for all k ]

    `normalize` takes signed square roots, then scales to unit length. An image without
    descriptors, or a weight under 1e-6, gives zeros.
    """
    return _encode(x, weights, means, variances, lengths, normalize, fisher=True)[0]


@keeps_array_kind
def super_coding(
    x: Array,
    weights: Array,
    means: Array,
    variances: Array,
    lengths: Array | None = None,
    normalize: bool = True,
    relevance: float = 16.0,
) -> Array:
    """The mixture adapted to each image [2 K D]; a reconstruction of the published method.

        d_k = z1_k / (n_k + relevance)        r_k = (z2_k + relevance) / (n_k + relevance) - d_k^2
        [ sqrt(w_k) d_k for all k | sqrt(w_k / 2) (r_k - 1) for all k ]

    Half the squared distance between two raw codes approximates the mixtures' KL divergence.
    `normalize` and the zeros are as in `fisher_vector`.
    """
    relevance = check_number("relevance", relevance, 0)
    return _encode(x, weights, means, variances, lengths, normalize, relevance=relevance)[0]


@keeps_array_kind
def mixture_encodings(
    x: Array,
    weights: Array,
    means: Array,
    variances: Array,
    lengths: Array | None = None,
    normalize: bool = True,
    relevance: float = 16.0,
) -> tuple[Array, Array]:
    """`fisher_vector` and `super_coding`, from one pass over the descriptors."""
    relevance = check_number("relevance", relevance, 0)
    fisher, adapted = _encode(x, weights, means, variances, lengths, normalize, True, relevance)
    return fisher, adapted


class _Inputs(NamedTuple):
    x: Tensor
    weights: Tensor
    means: Tensor
    variances: Tensor
    lengths: Tensor | None

    @classmethod
    def checked(
        cls, x: Array, weights: Array, means: Array, variances: Array, lengths: Array | None
    ) -> "_Inputs":
        x = as_floats("x", x)
        if x.ndim not in (2, 3) or x.shape[-1] == 0:
            raise ValueError(f"x must have shape [N, D] or [B, N, D], D > 0; got {list(x.shape)}")
        real = real_type(x.dtype)
        weights = as_floats("weights", weights, x).to(real)
        means = as_floats("means", means, x).to(real)
        variances = as_floats("variances", variances, x).to(real)
        check_shape("weights", weights, "K")
        if weights.shape[0] == 0:
            raise ValueError("weights must have at least one component, got none")
        check_shape("means", means, weights.shape[0], x.shape[-1])
        check_shape("variances", variances, *means.shape)
        if lengths is not None:
            check_shape("x, when lengths are given,", x, "B", "N", "D")
            lengths = as_integers("lengths", lengths, x)
            check_shape("lengths", lengths, x.shape[0])
        return cls(x if x.ndim == 3 else x[None], weights, means, variances, lengths)

    def check_lengths(self) -> None:
        if self.lengths is not None:
            check_values("lengths", self.lengths, 0, self.x.shape[1])

    def check_mixture(self) -> None:
        # On a GPU a bad mixture gives NaN instead: waiting for it would stall every call.
        if self.x.is_cpu:
            limits = torch.finfo(self.means.dtype)
            check_values("weights", self.weights, 0)
            check_values("means", self.means, limits.min)
            check_values("variances", self.variances, limits.tiny)
            if not self.weights.any():
                raise ValueError("weights must have a positive entry, got only zeros")

    def run(self, kernel: str, *arguments: object) -> None:
        self.check_lengths()
        if self.x.shape[0] == 0:
            return self.check_mixture()
        x, *mixture = [tensor.contiguous() for tensor in self[:4]]
        lengths = None if self.lengths is None else self.lengths.contiguous()
        try:
            _native.run(kernel, x, lengths, *mixture, *arguments)
        except ValueError:
            self.check_mixture()  # the CPU kernels notice a bad value for free, but cannot name it
            raise


def _statistics(inputs: _Inputs) -> tuple[Tensor, Tensor, Tensor]:
    if _native.serves(inputs.x):
        return _gmm_statistics(*inputs)
    inputs.check_lengths()
    inputs.check_mixture()
    return reference.gmm_statistics(*inputs)


def _encode(
    x: Array,
    weights: Array,
    means: Array,
    variances: Array,
    lengths: Array | None,
    normalize: bool,
    fisher: bool = False,
    relevance: float | None = None,
) -> list[Tensor]:
    """The Fisher vector if `fisher`, then the super-coding if it has a `relevance`."""
    inputs = _Inputs.checked(x, weights, means, variances, lengths)
    if _native.serves(inputs.x) and not needs_gradient(*inputs):
        codes = _gmm_encode(*inputs, bool(normalize), fisher, relevance)
    else:
        statistics = (*_statistics(inputs), inputs.weights)
        codes = [reference.fisher_vector(*statistics, inputs.x, inputs.lengths)] if fisher else []
        if relevance is not None:
            codes.append(reference.super_coding(*statistics, relevance))
        codes = [(reference.normalize(c) if normalize else c).to(inputs.x.dtype) for c in codes]
    return codes if x.ndim == 3 else [code[0] for code in codes]


def _statistics_outputs(
    x: Tensor, weights: Tensor, means: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (x.shape[0], *means.shape)
    return means.new_empty(shape[:2]), means.new_empty(shape), means.new_empty(shape)


def _statistics_backward(
    x: Tensor,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    lengths: Tensor | None,
    *upstream: Tensor,
) -> tuple[Tensor, ...]:
    def statistics(x: Tensor, w: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return reference.gmm_statistics(x, w, m, v, lengths)

    return torch.func.vjp(statistics, x, weights, means, variances)[1](upstream)


@operator(_statistics_outputs, _statistics_backward)
def _gmm_statistics(
    x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    statistics = _statistics_outputs(x, weights, means)
    _Inputs(x, weights, means, variances, lengths).run("gmm_statistics", *statistics)
    return statistics


def _encode_outputs(x: Tensor, weights: Tensor, means: Tensor, *settings: object) -> list[Tensor]:
    *_, fisher, relevance = settings
    count = bool(fisher) + (relevance is not None)
    return [x.new_empty((x.shape[0], 2 * means.numel())) for _ in range(count)]


@operator(_encode_outputs)
def _gmm_encode(
    x: Tensor,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    lengths: Tensor | None,
    normalize: bool,
    fisher: bool,
    relevance: float | None,
) -> list[Tensor]:
    codes = _encode_outputs(x, weights, means, fisher, relevance)
    _Inputs(x, weights, means, variances, lengths).run(
        "gmm_encode",
        normalize,
        relevance or 0.0,
        codes[0] if fisher else None,
        None if relevance is None else codes[-1],
    )
    return codes
