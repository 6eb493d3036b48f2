"""Statistics of descriptors under a diagonal Gaussian mixture, and the encodings built on them.

`x` is [N, D], or [B, N, D] with optional `lengths` [B]. The mixture is `weights` [K], `means`
[K, D] and `variances` [K, D].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from univfast.common.arrays import Array, as_floats, as_integers, cast, keeps_array_kind
from univfast.common.checks import can_read, check_number, check_shape, check_values
from univfast.ops import backends
from univfast.ops.reference import mixtures as reference
from univfast.ops.reference import real_type
from univfast.ops.registration import Gradient, needs_gradient, operator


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
        weights = cast(as_floats("weights", weights, x), real)
        means = cast(as_floats("means", means, x), real)
        variances = cast(as_floats("variances", variances, x), real)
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
        if self.x.is_cpu and can_read(self.weights):
            limits = torch.finfo(self.means.dtype)
            check_values("weights", self.weights, 0)
            check_values("means", self.means, limits.min)
            check_values("variances", self.variances, limits.tiny)
            if not self.weights.any():
                raise ValueError("weights must have a positive entry, got only zeros")

    def run(self, kernel: str, *arguments: object) -> None:
        if self.x.shape[0] == 0:
            return self.check_mixture()
        x, *mixture, lengths = _contiguous(*self)
        try:
            backends.run(kernel, x, lengths, *mixture, *arguments)
        except ValueError:
            self.check_mixture()  # the CPU kernels notice a bad value for free, but cannot name it
            raise


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _statistics(inputs: _Inputs) -> tuple[Tensor, Tensor, Tensor]:
    if backends.serves(inputs.x):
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
    if not backends.serves(inputs.x):
        statistics = (*_statistics(inputs), inputs.weights)
        codes = [reference.fisher_vector(*statistics, inputs.x, inputs.lengths)] if fisher else []
        if relevance is not None:
            codes.append(reference.super_coding(*statistics, relevance))
        codes = [(reference.normalize(c) if normalize else c).to(inputs.x.dtype) for c in codes]
    elif needs_gradient(*inputs):
        summary = (*_gmm_statistics(*inputs), inputs.weights, inputs.lengths, inputs.x.shape[1])
        kinds = [None] * fisher + [relevance] * (relevance is not None)
        codes = [_encode_statistics(*summary, bool(normalize), k, inputs.x.dtype) for k in kinds]
    else:
        codes = _gmm_encode(*inputs, bool(normalize), fisher, relevance)
    return codes if x.ndim == 3 else [code[0] for code in codes]


_MIXTURE = {
    "x": "T B N D+",
    "weights": "Real K+",
    "means": "Real K D",
    "variances": "Real K D",
    "lengths": "int64 B",
}
_STATISTICS = {"n": "Real B K+", "z1": "Real B K D+", "z2": "Real B K D"}
_SUMMARY = _STATISTICS | {"weights": "Real K", "lengths": "int64 B"}


def _statistics_outputs(
    x: Tensor, weights: Tensor, means: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (x.shape[0], *means.shape)
    return means.new_empty(shape[:2]), means.new_empty(shape), means.new_empty(shape)


def _statistics_gradients(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, *mixture = arguments[:4]
    *_, for_x, for_mixture = arguments
    weights, means, variances = (p.new_empty(p.shape if for_mixture else (0,)) for p in mixture)
    return x.new_empty(x.shape if for_x else (0,)), weights, means, variances


@operator(
    _statistics_gradients,
    _MIXTURE | _STATISTICS | {f"grad_{name}": form for name, form in _STATISTICS.items()},
)
def _gmm_statistics_backward(
    x: Tensor,
    weights: Tensor,
    means: Tensor,
    variances: Tensor,
    lengths: Tensor | None,
    n: Tensor,
    z1: Tensor,
    z2: Tensor,
    grad_n: Tensor,
    grad_z1: Tensor,
    grad_z2: Tensor,
    for_x: bool,
    for_mixture: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = _Inputs(x, weights, means, variances, lengths)
    gradients = _statistics_gradients(*inputs, for_x, for_mixture)
    if x.is_cpu:  # the CUDA kernels keep within bounds by themselves, so nothing need wait for them
        inputs.check_lengths()
    if x.numel() and (for_x or for_mixture):
        arrays = _contiguous(n, z1, z2, grad_n, grad_z1, grad_z2)
        wanted = (gradient if gradient.numel() else None for gradient in gradients)
        inputs.run("gmm_statistics_backward", *arrays, *wanted)
    else:
        for gradient in gradients:
            gradient.zero_()
    return gradients


def _statistics_backward(
    wanted: Sequence[bool], upstream: Sequence[Tensor | None], *saved: Any
) -> tuple[Tensor, ...]:
    grads = [
        torch.zeros_like(statistic) if grad is None else grad
        for statistic, grad in zip(saved[-3:], upstream, strict=True)
    ]
    arguments: tuple[Any, ...] = (*saved, *grads, wanted[0], any(wanted[1:4]))
    return _gmm_statistics_backward(*arguments)


@operator(
    _statistics_outputs,
    _MIXTURE,
    Gradient(lambda statistics, *inputs: (*inputs, *statistics), _statistics_backward),
)
def _gmm_statistics(
    x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    statistics = _statistics_outputs(x, weights, means)
    inputs = _Inputs(x, weights, means, variances, lengths)
    inputs.check_lengths()
    inputs.run("gmm_statistics", *statistics)
    return statistics


def _encode_outputs(x: Tensor, weights: Tensor, means: Tensor, *settings: object) -> list[Tensor]:
    *_, fisher, relevance = settings
    count = bool(fisher) + (relevance is not None)
    return [x.new_empty(x.shape[0], 2 * means.numel()) for _ in range(count)]


@operator(_encode_outputs, _MIXTURE)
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
    inputs = _Inputs(x, weights, means, variances, lengths)
    inputs.check_lengths()
    inputs.run(
        "gmm_encode",
        normalize,
        relevance or 0.0,
        codes[0] if fisher else None,
        None if relevance is None else codes[-1],
    )
    return codes


def _choose_code(relevance: float | None, code: Tensor) -> tuple[object, ...]:
    """The kernels' `relevance`, `fisher` and `super`. A Fisher vector has no relevance."""
    return (0.0, code, None) if relevance is None else (relevance, None, code)


def _summary_gradients(
    n: Tensor, z1: Tensor, z2: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return n.new_empty(n.shape), n.new_empty(z1.shape), n.new_empty(z1.shape), n.new_empty(n.shape)


@operator(_summary_gradients, _SUMMARY | {"grad_code": "T B 2*K*D"})
def _encode_statistics_backward(
    n: Tensor,
    z1: Tensor,
    z2: Tensor,
    weights: Tensor,
    lengths: Tensor | None,
    descriptors: int,
    normalize: bool,
    relevance: float | None,
    grad_code: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the statistics, and each image's share of the weights' gradient."""
    gradients = _summary_gradients(n, z1, z2)
    if n.numel():
        summary: tuple[Any, ...] = (
            *_contiguous(n, z1, z2, weights, lengths),
            descriptors,
            normalize,
        )
        code = _choose_code(relevance, grad_code.contiguous())
        backends.run("encode_statistics_backward", *summary, *code, *gradients)
    return gradients


def _code_output(n: Tensor, z1: Tensor, *arguments: Any) -> Tensor:
    images, components, dim = z1.shape
    return n.new_empty((images, 2 * components * dim), dtype=arguments[-1])


def _code_backward(
    wanted: Sequence[bool], upstream: Sequence[Tensor], *saved: Any
) -> tuple[Tensor | None, ...]:
    arguments: tuple[Any, ...] = (*saved, upstream[0])
    *grad_statistics, shares = _encode_statistics_backward(*arguments)
    return *grad_statistics, shares.sum(0) if wanted[3] else None


@operator(
    _code_output,
    _SUMMARY | {"dtype": "T"},
    Gradient(lambda code, *arguments: arguments[:-1], _code_backward),
)
def _encode_statistics(
    n: Tensor,
    z1: Tensor,
    z2: Tensor,
    weights: Tensor,
    lengths: Tensor | None,
    descriptors: int,
    normalize: bool,
    relevance: float | None,
    dtype: torch.dtype,
) -> Tensor:
    code = _code_output(n, z1, dtype)
    if code.numel():
        summary: tuple[Any, ...] = (
            *_contiguous(n, z1, z2, weights, lengths),
            descriptors,
            normalize,
        )
        backends.run("encode_statistics", *summary, *_choose_code(relevance, code))
    return code
