"""VLFeat's descriptors and encodings through ctypes. Debian has it in libvlfeat-dev."""

import ctypes
import ctypes.util
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

_TYPES = {np.dtype("float32"): 1, np.dtype("float64"): 2}
_SQUARE_ROOT_AND_L2 = 3
_VLAD_BLOCKS_AND_ROOT, _VLAD_RAW = 3, 4
_HOG_UOCTTI = 1
_size = ctypes.c_uint64


class _SiftFilter(ctypes.Structure):
    """The head of VlDsiftFilter, whose accessors are inline and so not in the library."""

    _fields_ = (
        ("size_and_steps", ctypes.c_int * 4),
        ("first_pixel", ctypes.c_int * 2),
        ("last_pixel_and_geometry", ctypes.c_int * 7),
        ("flat_window", ctypes.c_int),
        ("window_size", ctypes.c_double),
        ("count", ctypes.c_int),
        ("dimension", ctypes.c_int),
        ("frames", ctypes.POINTER(ctypes.c_double)),  # x, y, scale, contrast
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


@functools.cache
def available() -> bool:
    return ctypes.util.find_library("vl") is not None


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(ctypes.util.find_library("vl"))
    library.vl_dsift_new_basic.restype = ctypes.POINTER(_SiftFilter)
    library.vl_hog_new.restype = ctypes.POINTER(ctypes.c_byte)
    return library


@contextmanager
def one_thread() -> Iterator[None]:
    """For callers that run several images at once."""
    library = _library()
    threads = library.vl_get_max_threads()
    library.vl_set_num_threads(_size(1))
    try:
        yield
    finally:
        library.vl_set_num_threads(_size(threads))


def fisher_vector(
    x: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    normalize: bool = True,
) -> np.ndarray:
    x, weights, means, variances = (
        np.ascontiguousarray(array, x.dtype) for array in (x, weights, means, variances)
    )
    code = np.empty(2 * means.size, x.dtype)
    _library().vl_fisher_encode(
        *(code.ctypes, _TYPES[x.dtype], means.ctypes, _size(x.shape[1]), _size(len(means))),
        *(variances.ctypes, weights.ctypes, x.ctypes, _size(len(x))),
        _SQUARE_ROOT_AND_L2 if normalize else 0,
    )
    return code


def vlad(
    x: np.ndarray, codebook: np.ndarray, assignments: np.ndarray, normalize: bool = True
) -> np.ndarray:
    x, codebook, assignments = (
        np.ascontiguousarray(array, x.dtype) for array in (x, codebook, assignments)
    )
    code = np.empty(codebook.size, x.dtype)
    _library().vl_vlad_encode(
        *(code.ctypes, _TYPES[x.dtype], codebook.ctypes, _size(x.shape[1]), _size(len(codebook))),
        *(x.ctypes, _size(len(x)), assignments.ctypes),
        _VLAD_BLOCKS_AND_ROOT if normalize else _VLAD_RAW,
    )
    return code


def dense_sift(
    grey: np.ndarray,
    bin_size: int,
    step: int,
    window_size: float = 2.0,
    flat_window: bool = False,
    origin: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The descriptors, and each frame's x, y, scale and contrast."""
    library, grey = _library(), np.ascontiguousarray(grey, np.float32)
    handle = library.vl_dsift_new_basic(*grey.shape[::-1], step, bin_size)
    sift = handle.contents
    sift.window_size, sift.flat_window, sift.first_pixel = window_size, flat_window, (origin,) * 2
    library.vl_dsift_process(handle, grey.ctypes)
    descriptors = np.ctypeslib.as_array(sift.descriptors, (sift.count, sift.dimension)).copy()
    frames = np.ctypeslib.as_array(sift.frames, (sift.count, 4)).copy()
    library.vl_dsift_delete(handle)
    return descriptors, frames


def phow(
    grey: np.ndarray, bin_sizes: Sequence[int] = (4, 6, 8, 10), step: int = 4
) -> tuple[np.ndarray, np.ndarray]:
    """`dense_sift` at several scales, with the settings of the MATLAB function vl_phow."""
    grey = np.ascontiguousarray(grey, np.float32)
    height, width = map(_size, grey.shape)
    smooth, scales = np.empty_like(grey), []
    for size in bin_sizes:
        blur = ctypes.c_double(size / 6)
        _library().vl_imsmooth_f(
            smooth.ctypes, width, grey.ctypes, width, height, width, blur, blur
        )
        origin = 3 * (max(bin_sizes) - size) // 2
        descriptors, frames = dense_sift(smooth, size, step, 1.5, True, origin)
        descriptors[frames[:, 3] < 0.005] = 0
        scales.append((descriptors, frames))
    descriptors, frames = map(np.concatenate, zip(*scales, strict=True))
    return descriptors, frames


def hog_cells(image: np.ndarray, cell_size: int) -> np.ndarray:
    library, planes = _library(), np.ascontiguousarray(np.moveaxis(image, 2, 0), np.float32)
    hog = library.vl_hog_new(_HOG_UOCTTI, _size(9), False)
    channels, height, width = map(_size, planes.shape)
    library.vl_hog_put_image(hog, planes.ctypes, width, height, channels, _size(cell_size))
    cells = np.empty((31, library.vl_hog_get_height(hog), library.vl_hog_get_width(hog)), "f")
    library.vl_hog_extract(hog, cells.ctypes)
    library.vl_hog_delete(hog)
    return np.moveaxis(cells, 0, 2)
