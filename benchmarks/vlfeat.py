"""VLFeat's Fisher vector through ctypes. On Debian, the library is in libvlfeat-dev."""

import ctypes
import ctypes.util
import functools

import numpy as np

_TYPES = {np.dtype("float32"): 1, np.dtype("float64"): 2}
_SQUARE_ROOT_AND_L2 = 3


@functools.cache
def _library() -> ctypes.CDLL | None:
    name = ctypes.util.find_library("vl")
    return ctypes.CDLL(name) if name else None


def available() -> bool:
    return _library() is not None


def fisher_vector(
    x: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    normalize: bool = True,
) -> np.ndarray:
    library = _library()
    assert library is not None
    x, weights, means, variances = (
        np.ascontiguousarray(array, x.dtype) for array in (x, weights, means, variances)
    )
    code = np.empty(2 * means.size, x.dtype)
    size = ctypes.c_uint64
    library.vl_fisher_encode(
        *(code.ctypes, _TYPES[x.dtype], means.ctypes, size(x.shape[1]), size(len(means))),
        *(variances.ctypes, weights.ctypes, x.ctypes, size(len(x))),
        _SQUARE_ROOT_AND_L2 if normalize else 0,
    )
    return code
