"""Lets NumPy and CuPy arrays cross into torch and back without a copy."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any
"""A torch tensor, a NumPy array or a CuPy array."""

P = ParamSpec("P")
R = TypeVar("R")

_FLOATS = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_DEFAULT_STREAMS = (0, 1, 2)  # CUDA's handles: null, legacy and per-thread


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or _is_cupy(value)


def is_device_array(value: object) -> bool:
    """Whether it is a torch tensor or a CuPy array."""
    return isinstance(value, Tensor) or _is_cupy(value)


def on_host(value: Any) -> Any:
    """A tensor or CuPy array as a NumPy or SciPy array, and anything else as it is."""
    if not is_device_array(value):
        return value
    if isinstance(value, Tensor) and value.layout == torch.sparse_csr:
        return _to_numpy(value.detach().cpu())
    tensor = as_tensor("an array", value).detach().cpu()
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).numpy()


def _is_cupy(value: object) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def as_tensor(name: str, value: Array, beside: Tensor | None = None) -> Tensor:
    """The argument `name` as a tensor, which must be on the same device as `beside`."""
    if not isinstance(value, Tensor):
        value = _import_array(name, value)
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got layout {value.layout}")
    if beside is not None and value.device != beside.device:
        raise ValueError(
            f"{name} is on {value.device}, expected {beside.device} like the first argument"
        )
    return value


def as_floats(name: str, value: Array, beside: Tensor | None = None) -> Tensor:
    tensor = as_tensor(name, value, beside)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    return tensor


def as_integers(name: str, value: Array, beside: Tensor) -> Tensor:
    tensor = as_tensor(name, value, beside)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor.long()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which takes most of a microsecond even to do nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _import_array(name: str, array: Array) -> Tensor:
    if not is_array(array) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{name} must be a torch tensor, a NumPy array or a CuPy array, "
            f"got {type(array).__name__}"
        )
    if array.dtype.kind in "OSUMm" or array.dtype.names or array.dtype.char in "gG":
        raise TypeError(f"{name} must hold numbers of up to 64 bits, got {array.dtype}")
    # Torch has no negative or fractional strides, and no foreign byte order.
    if isinstance(array, np.ndarray) and not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if isinstance(array, np.ndarray) and array.flags.writeable:
        return torch.from_numpy(array)  # It is the faster, but warns of a read-only array.
    return torch.from_dlpack(array)


def _to_numpy(result: Tensor) -> Array:
    if result.layout == torch.strided:
        return result.numpy()
    import scipy.sparse

    return scipy.sparse.csr_array(_csr_parts(result, _to_numpy), shape=result.shape)


class _Ready:
    """A result that CuPy's stream need not be told to wait for.

    Torch would refuse to tell the per-thread default stream.
    """

    def __init__(self, result: Tensor) -> None:
        self._result = result

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._result.__dlpack_device__()

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        return self._result.__dlpack__(stream=-1, **options)


def _to_cupy(result: Tensor) -> Array:
    if result.layout == torch.strided:
        return sys.modules["cupy"].from_dlpack(_Ready(result))
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_matrix(_csr_parts(result, _to_cupy), shape=tuple(result.shape))


def _csr_parts(matrix: Tensor, export: Callable[[Tensor], Array]) -> tuple[Array, ...]:
    # Neither SciPy's nor CuPy's sparse matrices hold 16-bit floats.
    values = matrix.values().to(torch.promote_types(matrix.dtype, torch.float32))
    return export(values), export(matrix.col_indices()), export(matrix.crow_indices())


def _export(results: Any, export: Callable[[Tensor], Array]) -> Any:
    if isinstance(results, tuple):
        return type(results)(tuple(map(export, results)))  # One of torch's has names.
    return export(results)


def keeps_array_kind(op: Callable[P, R]) -> Callable[P, R]:
    """Returns the tensors that `op` gives as arrays of the same kind as its first argument."""
    lead_name = next(iter(inspect.signature(op).parameters))

    @functools.wraps(op)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        lead: Array = arguments[0] if arguments else keywords.get(lead_name)
        if isinstance(lead, Tensor):
            return op(*arguments, **keywords)
        with torch.set_grad_enabled(False):  # no_grad() takes a microsecond longer.
            if not _is_cupy(lead):
                return _export(op(*arguments, **keywords), _to_numpy)
            with lead.device, torch.cuda.stream(_stream_of_cupy(lead.device.id)):
                return _export(op(*arguments, **keywords), _to_cupy)

    return call


def _stream_of_cupy(device: int) -> torch.cuda.Stream:
    """CuPy's own stream, or for any default stream the legacy one, with which CUDA orders them all.

    Torch's allocator would take every thread's default stream for one, as they share a handle.
    """
    handle = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    if handle in _DEFAULT_STREAMS:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)
