"""Pixels at the depth that they were stored in, and their way down to 8 bits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from univfast.common.records import digest
from univfast.data.images.colour import from_bands, to_rgb
from univfast.data.images.grey_range import Levels, Span, measure_levels

_HUGE = 1e19  # No measurement is as large as the fills 1e20, 9.97e36 and -3.4e38.
_MEASURED_PIXELS = 2**14
_NARROW_OPAQUES = (255, 1023, 4095, 16383)  # Writers put 8 or 12 bits in 16 with alpha too.
_PIXELS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Samples:
    """An upright image whose values are not yet shades of grey."""

    values: NDArray[Any]  # [H, W, 1 or 3]
    alpha: NDArray[np.uint8] | None = None
    bits: int | None = None  # Of unsigned integers, if the file declares fewer than their type's.
    nodata: float | None = None
    white_is_zero: bool = False
    profile: object = None

    @property
    def kind(self) -> str:
        dtype = self.values.dtype
        if dtype.kind == "f":
            return "float"
        name = f"uint{self._bits}" if dtype.kind == "u" else dtype.name
        return f"inverted {name}" if self.white_is_zero else name

    @cached_property
    def levels(self) -> Levels:
        height, width, _ = self.values.shape
        step = math.ceil(math.sqrt(height * width / _MEASURED_PIXELS))
        rows, columns = np.arange(0, height, step), np.arange(0, width, step)
        patches = self._measurements(
            np.stack(
                [
                    self.values[np.ix_(_mirrored(rows + y, height), _mirrored(columns + x, width))]
                    for y in (-1, 0, 1)
                    for x in (-1, 0, 1)
                ],
                axis=-1,
            )
        )
        # A hot or dead pixel stands alone, while even a thin line has two neighbours like it.
        centres, ranked = patches[..., 4], np.sort(patches)
        values = np.fmin(np.fmax(centres, ranked[..., 2]), ranked[..., 6])
        known = ~np.isnan(centres)
        if self.alpha is not None:
            known &= self.alpha[::step, ::step, None] > 0
        pairs = np.concatenate([patches[known][:, [4, neighbour]] for neighbour in (5, 7)])
        return measure_levels(self.kind, values[known], pairs)

    def digest(self) -> str:
        """The same for the same values and profile, whatever their type and byte order."""
        parts = []
        grey = all(
            np.array_equal(self.values[..., 0], band, equal_nan=True)
            for band in np.moveaxis(self.values, 2, 0)[1:]
        )
        for rows in self._strips():
            values = self._measurements(self.values[rows, :, : 1 if grey else 3])
            if self.white_is_zero:
                values = self._nominal_white - values
            parts.append(digest(np.nan_to_num(values, nan=_HUGE) + 0.0))  # -0.0 becomes 0.0
        opaque = self.alpha is None or self.alpha.min() == 255
        profile = self.profile if isinstance(self.profile, bytes) else None
        return digest(parts, None if opaque else self.alpha, profile)

    def shown(self, span: Span) -> Image.Image:
        """In sRGB, with `span` from black to white. Where there is no data it is black."""
        low, high = span
        pixels = np.empty(self.values.shape, np.uint8)
        for rows in self._strips():
            shades = (self._measurements(self.values[rows]) - low) * (255 / (high - low))
            shades = 255 - shades if self.white_is_zero else shades
            pixels[rows] = np.rint(np.fmin(np.fmax(shades, 0), 255))
        bands = pixels if self.alpha is None else np.dstack([pixels, self.alpha])
        return to_rgb(from_bands(bands), self.profile)

    def nominal_span(self) -> Span:
        """The type's whole range, or [0, 1] for floats, widened to hold every value."""
        low, high = 0.0, self._nominal_white
        for rows in self._strips():
            values = self._measurements(self.values[rows])
            low = np.fmin.reduce(values, None, initial=low)
            high = np.fmax.reduce(values, None, initial=high)
        return low, high

    @property
    def _bits(self) -> int:
        return self.bits or 8 * self.values.itemsize

    @property
    def _nominal_white(self) -> float:
        return 1.0 if self.values.dtype.kind == "f" else 2.0 ** min(self._bits, 16) - 1

    def _measurements(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """With NaN wherever there is no data."""
        with np.errstate(invalid="ignore", over="ignore"):
            measured = values.astype(np.float64)
            if values.dtype.kind == "f":
                measured[~(np.abs(measured) < _HUGE)] = np.nan
            if self.nodata is not None:
                measured[values == self.nodata] = np.nan
        return measured

    def _strips(self) -> list[slice]:
        """A large map is never all in float64 at once."""
        height, width, _ = self.values.shape
        step = max(1, _PIXELS_AT_ONCE // width)
        return [slice(top, top + step) for top in range(0, height, step)]


def split_alpha(
    bands: NDArray[Any], opaque: float
) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
    """Part `[H, W, 1 to 4]` into grey or RGB, and the alpha that a second or fourth band is."""
    if bands.shape[2] % 2:
        return bands, None
    alpha = np.nan_to_num(bands[..., -1].astype(np.float32))
    top = alpha.max()
    opaque = top if top in _NARROW_OPAQUES else opaque
    return bands[..., :-1], np.rint(np.clip(alpha / opaque, 0, 1) * 255).astype(np.uint8)


def is_measurement(band: NDArray[Any], colours: NDArray[Any], opaque: float) -> bool:
    """Whether a band that is marked as alpha is too seldom opaque or clear to be that."""
    step = math.ceil(math.sqrt(band.size / _MEASURED_PIXELS))
    has_data = np.nan_to_num(colours[::step, ::step]).any(axis=2)  # A scene's border is all zeros.
    ends = np.isin(band[::step, ::step][has_data], (0, opaque, *_NARROW_OPAQUES))
    return bool(ends.sum() < ends.size / 4)


def _mirrored(indices: NDArray[Any], length: int) -> NDArray[Any]:
    return np.abs(length - 1 - np.abs(length - 1 - indices)).clip(max=length - 1)
