"""Which values of a task's deep images are black and white: one scale, fitted to them all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

Span = tuple[float, float]

_TAIL = 0.001  # The share of an image that may always be clipped at each end.
_BULK = 0.02  # The share that may be, if it lies far from the rest.
_SPARSE = 0.05  # The share that may stand out from a flat background.
_HIGH_FILLS = (9999, 32767, 65535, 99999, 999999, 2**31 - 1, 2**31, 2**32 - 1, 2**32)
_INTEGER_WHITES = (255, 1023, 4095, 16383, 65535)
_SAME_UNIT = 3  # Types whose values differ in size by less than this share a scale.


class Levels(TypedDict):
    """What `fit_grey_range` needs to know of one deep image. It is plain JSON."""

    type: str  # Such as "uint16" or "float".
    span: list[float]  # Low and high, without the fills. Empty if nothing else is there.
    bulk: list[float]  # The same without the tails.
    flat: bool  # Whether it is nearly all noise on an even background.
    fills: list[float]  # Extreme values that may stand for "no data". Only a task can tell.


def measure_levels(kind: str, values: NDArray[np.float64], pairs: NDArray[np.float64]) -> Levels:
    """Summarise a sample of an image's measurements, and `pairs` [N, 2] of neighbouring ones."""
    fills = []
    if values.size and values.max() in _HIGH_FILLS:
        fills.append(float(values.max()))
        values = values[values < fills[-1]]
    for _ in range(2):  # A map may have both -9999 and a border of zeros.
        if values.size and values.min() <= 0:
            fills.append(float(values.min()))
            values = values[values > fills[-1]]
    if not values.size:
        return Levels(type=kind, span=[], bulk=[], flat=True, fills=fills)

    def without(share: float) -> list[float]:
        return list(map(float, np.quantile(values, [share, 1 - share], method="nearest")))

    pairs = pairs[~(np.isnan(pairs) | np.isin(pairs, fills)).any(axis=1)]
    low, high = without(_SPARSE)
    pairs = pairs.clip(low, high) - low
    # That is, neighbours correlate by a quarter at most.
    flat = not pairs.size or bool(np.diff(pairs).var() >= 1.5 * pairs.var())
    span = without(0 if flat else _TAIL)
    return Levels(type=kind, span=span, bulk=without(_BULK), flat=flat, fills=fills)


@dataclass(frozen=True)
class GreyRange:
    """Black and white for each type of deep pixel that a task has. It may have none.

    A `strict` range refuses the images that it finds fault with.
    """

    spans: tuple[tuple[str, float, float], ...] = ()
    strict: bool = False

    def to_json(self) -> dict[str, list[float]]:
        """Black and white by type, as values that `json.dump` takes."""
        return {kind: [black, white] for kind, black, white in self.spans}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The range that `to_json` described."""
        spans = sorted((str(kind), float(low), float(high)) for kind, (low, high) in stored.items())
        if not all(-np.inf < black < white < np.inf for _, black, white in spans):
            raise ValueError(f"a grey range must rise from black to white, got {stored}")
        return cls(tuple(spans))

    def fitted_span(self, kind: str) -> Span | None:
        """Black and white for this type, or None if it was not fitted."""
        return next(((black, white) for own, black, white in self.spans if own == kind), None)

    def guessed_span(self, levels: Levels) -> Span:
        """For a type that was not fitted: a fitted span in the same unit, or else a usual one."""
        low, high = own = _used_span([levels])
        for _, black, white in self.spans:
            if low <= white and high >= black and 1 / 8 < _size(own) / _size((black, white)) < 2:
                return black, white
        if usual := _usual_span(own, levels["type"] == "float", 0):
            return usual
        fitted = ", ".join(f"{kind} from {a:g} to {b:g}" for kind, a, b in self.spans) or "8-bit"
        raise ValueError(
            f"its pixels are {levels['type']} from {low:g} to {high:g}, and the training images "
            f"were {fitted}: convert it as they were"
        )

    def fault_of(self, levels: Levels) -> str | None:
        """Why the image would show nothing: it has no data, or none within the range's width."""
        black, white = self.fitted_span(levels["type"]) or self.guessed_span(levels)
        values, width = levels["span"] or levels["fills"], white - black
        if values and max(values) >= black - width and min(values) <= white + width:
            return None
        if not levels["span"]:
            return "it holds no data, only NaN or fills"
        return (
            f"its pixels are from {values[0]:g} to {values[1]:g}, far from the {black:g} to "
            f"{white:g} of the training images: is it in their unit?"
        )


def fit_grey_range(
    training: Iterable[Levels | None], others: Iterable[Levels | None] = ()
) -> GreyRange | None:
    """Fit to the levels of the training images, in any order. None if no image is deep.

    `others`, such as the test images, count only for a type and unit that no training image has.
    """
    training = list(training)
    # Beside 8-bit files, a usual range is what makes the same picture look the same.
    least_cover = 1 / 8 if None in training else 1 / 2
    spans: dict[str, Span] = {}
    for levels in (training, others):
        by_type = {kind: own for kind, own in _by_type(levels).items() if kind not in spans}
        fitted = list(spans.values())
        for kinds in _by_unit(by_type):
            used = _used_span([image for kind in kinds for image in by_type[kind]])
            span = next((span for span in fitted if _same_unit(span, used)), None)
            span = span or _usual_span(used, kinds == ["float"], least_cover) or _rounded(used)
            spans.update(dict.fromkeys(kinds, span))
    return GreyRange.from_json(spans) if spans else None


def nominal_grey_range(levels: Iterable[Levels | None]) -> GreyRange:
    """The whole range of each type, which needs no fitting. Raises if the images use too little."""
    spans = {}
    for kind, images in _by_type(levels).items():
        low, high = used = _used_span(images)
        span = _usual_span(used, kind == "float", 1 / 8)
        if span and (span[1] <= 255 if kind == "float" else span[1] == _nominal_white(kind)):
            spans[kind] = span
        else:
            raise ValueError(
                f"the {kind} images use only the values from {low:g} to {high:g}. Show them all on "
                "one scale, here and wherever the result is used: "
                "uf.data.in_grey_range(images, uf.data.grey_range_of(training_images))"
            )
    return GreyRange.from_json(spans)


def own_span(levels: Levels) -> Span:
    """The span that shows one image best, whatever its unit."""
    used = _used_span([levels])
    return _usual_span(used, levels["type"] == "float", 1 / 2) or _widened(used)


def _nominal_white(kind: str) -> int:
    return 2 ** min(int(kind.rpartition("int")[2]), 16) - 1


def _by_type(levels: Iterable[Levels | None]) -> dict[str, list[Levels]]:
    by_type = defaultdict(list)
    for image in filter(None, levels):
        by_type[image["type"]].append(image)
    return by_type


def _by_unit(by_type: Mapping[str, Sequence[Levels]]) -> list[list[str]]:
    """Counts saved now as integers and now as floats go together. Floats in [0, 1] stay apart."""
    used = {kind: _used_span(images) for kind, images in by_type.items()}
    groups: list[list[str]] = []
    for kind in sorted(used, key=lambda kind: (_size(used[kind]), kind)):
        if groups and _same_unit(used[groups[-1][0]], used[kind]):
            groups[-1].append(kind)
        else:
            groups.append([kind])
    return groups


def _used_span(images: Sequence[Levels]) -> Span:
    """From the lowest to the highest value, without stray images and far-off fills."""
    fills = sorted({fill for image in images for fill in image["fills"]}, key=lambda v: (abs(v), v))
    if measured := [image for image in images if image["span"]]:
        low, high = _signal_span(measured)
    else:
        low = high = fills[0] if fills else 0.0
    width = high - low
    for fill in fills:
        # Zero is more often a black background than a gap in the data.
        if not width or max(low - fill, fill - high) <= width * (4 if fill == 0 else 1 / 2):
            low, high = min(low, fill), max(high, fill)
            width = width or high - low
    return float(low), float(high)


def _signal_span(images: Sequence[Levels]) -> Span:
    """The bulk of the pixels, with the tails that are near it or are all there is to see."""
    spans, bulks = np.array([(image["span"], image["bulk"]) for image in images]).swapaxes(0, 1)
    low, high = _without_strays(bulks)
    floor, ceiling = 2 * low - high, 2 * high - low
    floats = all(image["type"] == "float" for image in images)
    whole = _without_strays(spans)
    if 2 * sum(image["flat"] for image in images) > len(images):
        # Spots on an empty background are the signal, however few images have them.
        far, stray = ((x[:, 0] < floor) | (x[:, 1] > ceiling) for x in (spans, bulks))
        if whole[0] < floor or whole[1] > ceiling or not (far & ~stray).any():
            return whole
        spotted = _without_strays(spans[far & ~stray])
        return min(whole[0], spotted[0]), max(whole[1], spotted[1])
    if (usual := _usual_span(whole, floats, 1 / 2)) and high - low >= usual[1] / 4:
        return whole
    near = spans[(spans >= max(floor, whole[0])) & (spans <= min(ceiling, whole[1]))]
    low, high = near.min(initial=low), near.max(initial=high)
    if _usual_span((low, high), floats, 1 / 2):
        return low, high
    # What most images have may be signal too, and must at least stand out from the bulk.
    common_low, common_high = np.median(spans, axis=0).clip(floor, ceiling)
    return min(low, common_low), max(high, common_high)


def _without_strays(spans: NDArray[np.float64]) -> Span:
    """All of the spans [N, 2], but for up to a tenth that reach far beyond the others."""
    lows, highs = np.sort(spans, axis=0).T
    strays = (len(spans) + 5) // 10
    low, high = lows[strays], highs[-1 - strays]
    reach = (high - low) or np.inf
    return lows[lows >= low - reach][0], highs[highs <= high + reach][-1]


def _usual_span(used: Span, floats: bool, least_cover: float) -> Span | None:
    """[0, 1] or a whole number of bits, if the values fit in that and cover enough of it."""
    low, high = used
    slack = 0.05 if floats else 0  # Resampling takes floats a little outside their range.
    for white in (1, *_INTEGER_WHITES) if floats else _INTEGER_WHITES:
        if -slack * white <= low and high <= (1 + slack) * white:
            # Larger floats are mostly measurements, which only by chance are below a power of two.
            cover = max(least_cover, 1 / 2) if floats and white > 1 else least_cover
            return (0.0, float(white)) if high - low >= cover * white else None
    return None


def _rounded(span: Span) -> Span:
    """Outwards, by up to 1/32 of its width, so that one more image seldom moves it."""
    low, high = _widened(span)
    step = 2 ** np.floor(np.log2((high - low) / 32))
    return float(np.floor(low / step) * step), float(np.ceil(high / step) * step)


def _widened(span: Span) -> Span:
    low, high = span
    return span if low < high else (low, low + max(1.0, abs(low)))


def _size(span: Span) -> float:
    return max(abs(span[0]), abs(span[1]))


def _same_unit(one: Span, other: Span) -> bool:
    return max(_size(one), _size(other)) <= _SAME_UNIT * min(_size(one), _size(other))
