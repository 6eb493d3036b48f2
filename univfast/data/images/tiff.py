"""TIFF files as microscopes and mapping tools write them, in types that Pillow does not have."""

import io
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.data.images import metadata
from univfast.data.images.deep_pixels import Samples, is_measurement, split_alpha
from univfast.data.images.limits import check_size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # Photometric interpretations.
_PREMULTIPLIED, _STRAIGHT = 1, 2  # Kinds of alpha.
_CHANNELS = re.compile(r'(?:^channels=|\bSizeC=")(\d+)', re.MULTILINE)  # ImageJ's and OME's.
_ARRAY_SHAPE = re.compile(r'^\{"shape": \[(\d+), \d+, (\d+)\]')  # tifffile's.
_MAX_BANDS = 16


def read(content: bytes, only_deep: bool = False) -> Samples | None:
    """The first page. None if it is no TIFF, or neither grey nor RGB."""
    import tifffile

    try:
        page: Any = tifffile.TiffFile(io.BytesIO(content)).pages.first
    except Exception:
        return None
    meaning = page.tags.valueof("PhotometricInterpretation")  # `page.photometric` would guess.
    if meaning not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.dtype is None:
        return None
    alphas = [i for i, use in enumerate(page.extrasamples) if use in (_PREMULTIPLIED, _STRAIGHT)]
    colours = 3 if meaning == _RGB else _grey_bands(page, len(alphas))
    shallow = page.dtype.kind in "ub" and page.dtype.itemsize == 1
    for_pillow = only_deep and shallow and (colours == 1 or meaning == _RGB)
    # tifffile and GDAL mark a fourth band so by default, though it is often near-infrared.
    doubtful = bool(alphas) and page.extrasamples[alphas[0]] == _STRAIGHT
    if for_pillow and not doubtful:
        return None
    if not isinstance(page.bitspersample, int):
        return None

    bands = _bands(page)
    values, alpha = bands[..., :colours], None
    if alphas:
        band = page.samplesperpixel - len(page.extrasamples) + alphas[0]
        opaque = 1 if page.dtype.kind == "f" else 2**page.bitspersample - 1
        if doubtful and is_measurement(bands[..., band], values, opaque):
            values = bands[..., : 3 if meaning == _RGB else _grey_bands(page, 0)]
        elif for_pillow:
            return None
        else:
            _, alpha = split_alpha(bands[..., [band, band]], opaque)
        if alpha is not None and not doubtful:
            straight = values * (np.float32(255) / np.maximum(alpha, 1))[..., None]
            values = (straight if opaque == 1 else straight.clip(max=opaque)).astype(values.dtype)
    nodata = None
    with suppress(ValueError):
        nodata = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    profile = page.tags.valueof("InterColorProfile")
    return Samples(values, alpha, page.bitspersample, nodata, meaning == _WHITE_IS_ZERO, profile)


def _grey_bands(page: Any, alphas: int) -> int:
    """One or three: GDAL calls a deep RGB image grey unless it is told otherwise."""
    bands: int = page.samplesperpixel - alphas
    in_pages = 1  # The first page would be one channel, or one row of every band.
    if found := _CHANNELS.search(page.description):
        in_pages = int(found[1]) if int(found[1]) > page.samplesperpixel else 1
    elif (found := _ARRAY_SHAPE.search(page.description)) and page.samplesperpixel == 1:
        in_pages = int(found[2]) if int(found[2]) <= _MAX_BANDS < int(found[1]) else 1
    if bands not in (1, 3) or in_pages > 1:
        raise ValueError(
            f"it has {max(bands, in_pages)} bands, and does not say which are red, green and "
            "blue: save it as grey or as RGB"
        )
    return bands


def _bands(page: Any) -> NDArray[Any]:
    """Upright, as `[H, W, bands]`."""
    if page.dtype.kind == "c":
        raise ValueError("its pixels are complex numbers: save their magnitude")
    check_size(page.imagewidth, page.imagelength, page.imagedepth * page.samplesperpixel)
    # tifffile would fill in what is missing.
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > (
        page.parent.filehandle.size
    ):
        raise ValueError("it is truncated")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, bands of each]
    bands = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
    turn = metadata.known_orientation(page.tags.valueof("Orientation"))
    return metadata.upright_array(bands.view(np.uint8) if bands.dtype == bool else bands, turn)
