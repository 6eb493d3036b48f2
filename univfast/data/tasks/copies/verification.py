"""Compare two images closely: do resizing, compression and conversion explain their difference?

All three keep the mean of a few neighbouring pixels, but for an error that grows with the contrast
around them. A real difference changes that mean somewhere, or is noise that nothing explains.
"""

import io
import math
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling
from PIL.JpegImagePlugin import JpegImageFile

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]
Size = tuple[int, int]

# The weights by which programs make grey: Rec. 601 (JPEG's luma), Rec. 709 and the mean.
GREYS = np.array([[0.299, 0.587, 0.114], [0.2126, 0.7152, 0.0722], [1 / 3] * 3], np.float32)
CHROMA = np.array([[-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)

SHORTEST_SIDE = 12  # Fewer pixels cannot tell a copy from a look-alike.
_LONGEST_SIDE = 768  # Larger pairs are reduced to this.
_CELL = 4
_BLOCKS_PER_SIDE = 32
_COEFFICIENTS_FITTED = 1000

# How far means may move: so many grey levels of 255, plus a share of the contrast around them.
_CELL_ERROR = 5.0, 0.15
_AREA_ERROR = 2.0, 0.03  # An area is 4 x 4 cells.
_CHROMA_ERROR = 6.0, 0.5
_MEAN_ERROR, _MEAN_CHROMA_ERROR = 1.2, 2.0
_PALETTE_SLACK = 3
_ENLARGEMENT_SLACK = 3  # At the larger size, every filter leaves edges of its own.
_TYPICAL_SHARE = 0.23  # Of the error that one cell may have, for their root mean square.

# A cell is frame where another picture has an edge of this contrast and correlation.
_FRAME_CONTRAST, _FRAME_CORRELATION = 2.0, 0.75
_RINGING = 1 / 3  # Of an edge's contrast, at most, in the cells beside it.
_PAPER = 252  # White, but for the ringing of compression.
_FAINT_CONTRAST = 0.35  # Rounding to eight bits alone gives 0.29.


def is_copy(first: Image.Image, second: Image.Image, others: Iterable[Image.Image] = ()) -> bool:
    """Whether two RGB images are one picture. Their order does not matter.

    What they share with `others`, which are different pictures, is a frame and proves nothing.
    The others are taken only if the two agree.
    """
    size = _shared_size(first, second)
    return min(size) >= SHORTEST_SIDE and _match(first, second, size, others=others)


def is_enlargement(large: Image.Image, small: Image.Image) -> bool:
    """Whether the larger of two copies shows nothing that the smaller lacks."""
    return _match(large, small, large.size, _ENLARGEMENT_SLACK)


def differ_faintly(first: Image.Image, second: Image.Image) -> bool:
    """Whether each image has a faint pattern, over much of its area, that the other lacks."""
    size = _shared_size(first, second)
    a, b = (_luma(image, size) for image in (first, second))
    variance = np.minimum(_covariance(a, a), _covariance(b, b))
    unshared = (variance > 0.25**2) & (_covariance(a, b) < 0.2 * variance)
    return bool(np.mean(unshared & _calm(a, b)) > 0.15)


def differ_by_noise(first: Image.Image, second: Image.Image) -> bool:
    """Whether two images of one size, never JPEGs, each have white noise of their own."""
    a, b = _spectra(first, second)
    low, high = (a - b)[:, (_FREQUENCY > 0) & (_FREQUENCY < 5)], (a - b)[:, _FREQUENCY > 9]
    white = 0.7 * low.std() < high.std() < 1.4 * low.std()
    calm, busy = np.percentile((a - b).std(1), [25, 75])  # Compression's error follows the content.
    return bool(white and calm > 0.8 * busy) and not (
        _one_lost_detail(a, b) or _was_jpeg(a) or _was_jpeg(b)
    )


def _match(
    first: Image.Image,
    second: Image.Image,
    size: Size,
    slack: float = 1,
    others: Iterable[Image.Image] = (),
) -> bool:
    greys = _is_grey(first) + _is_grey(second)
    palette = not greys and (_has_palette_of(first, second) or _has_palette_of(second, first))
    slack = _PALETTE_SLACK if palette else slack
    same_size = first.size == second.size

    other_lumas = cache(lambda: [_luma(other, size) for other in others])

    def agree(resize: Callable[[Image.Image, Size], Image.Image]) -> bool:
        pair = [i if i.size == size else resize(i, size) for i in (first, second)]
        a, b = (_reduced(image) for image in pair)
        spill = 0.0 if greys else _chroma_contrast(a, b, slack)
        if spill is None:
            return False
        for weights in GREYS[: 3 if greys == 1 else 1]:
            lumas = a @ weights, b @ weights
            if not _lumas_agree(*lumas, slack, spill):
                continue
            if same_size and not (greys == 1 or palette or _differ_by_loss(first, second)):
                return False
            # Flat images agree within any tolerance, so it takes more than that.
            content = _content(*lumas, other_lumas())
            if (
                (_share_a_pattern(*lumas, content) and not _differ_where_calm(*lumas, slack))
                or (second.size == size and _compresses_to(pair[0], pair[1], content))
                or (first.size == size and _compresses_to(pair[1], pair[0], content))
            ):
                return True
        return False

    return any(map(agree, _RESIZERS[: 1 if same_size else None]))


def _shared_size(first: Image.Image, second: Image.Image) -> Size:
    return min(first.width, second.width), min(first.height, second.height)


def _reduced(image: Image.Image) -> Floats:
    factor = min(math.ceil(max(image.size) / _LONGEST_SIDE), min(image.size) // SHORTEST_SIDE)
    return np.asarray(image.reduce(factor), np.float32)


def _luma(image: Image.Image, size: Size) -> Floats:
    return _reduced(_RESIZERS[0](image, size)) @ GREYS[0]


def dct_matrix(length: int) -> Floats:
    """The orthonormal DCT-II, as [frequency, position]."""
    basis = np.cos(np.pi * np.outer(np.arange(length), np.arange(length) + 0.5) / length)
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def _is_grey(image: Image.Image) -> bool:
    # A sample spares most colour images the copy of all their pixels.
    contents = (each.tobytes() for each in (image.resize((8, 8), Resampling.NEAREST), image))
    return all(pixels[0::3] == pixels[1::3] == pixels[2::3] for pixels in contents)


def _has_palette_of(image: Image.Image, source: Image.Image) -> bool:
    colours = len(image.getcolors(256) or ())
    return colours >= 8 and source.getcolors(max(256, 2 * colours)) is None


def _sample(image: Image.Image, size: Size, method: Resampling, shift: float = 0) -> Image.Image:
    """Resize without antialiasing, sampling `shift` pixels away from the new pixels' centres."""
    x, y = image.width / size[0], image.height / size[1]
    return image.transform(size, Image.Transform.AFFINE, (x, 0, shift * x, 0, y, shift * y), method)


# Trying each way to resize keeps the tolerances tight: none has to cover another's aliasing.
_RESIZERS: list[Callable[[Image.Image, Size], Image.Image]] = [
    partial(Image.Image.resize, resample=Resampling.BICUBIC, reducing_gap=3),
    partial(Image.Image.resize, resample=Resampling.BILINEAR, reducing_gap=3),
    partial(Image.Image.resize, resample=Resampling.NEAREST),
    partial(Image.Image.resize, resample=Resampling.BOX),
    partial(_sample, method=Resampling.BILINEAR),  # These two are OpenCV's and PyTorch's.
    partial(_sample, method=Resampling.NEAREST, shift=-0.4999),
]


def _chroma_contrast(a: Floats, b: Floats, slack: float) -> Floats | None:
    """The contrast in colour around each cell, or None if the colours disagree.

    Blurred chroma is clipped at the edges of saturated colours, which moves the luma there.
    """
    contrasts = []
    for axis in CHROMA:
        cells = _pool(a @ axis, _CELL), _pool(b @ axis, _CELL)
        contrast = np.minimum(*map(_range, cells))
        difference = cells[0] - cells[1]
        if abs(difference.mean()) > slack * _MEAN_CHROMA_ERROR + 0.01 * contrast.mean():
            return None
        if _shares(_pool(difference, 2), _CHROMA_ERROR, _pool(contrast, 2), slack).max() > 1:
            return None
        contrasts.append(contrast / 2)
    return np.maximum(*contrasts)


def _lumas_agree(a: Floats, b: Floats, slack: float, spill: Floats | float) -> bool:
    cells = _pool(a, _CELL), _pool(b, _CELL)
    difference = cells[0] - cells[1]
    if abs(difference.mean()) > slack * _MEAN_ERROR + 0.01 * np.mean(spill):
        return False
    contrast = _lesser_contrast(a, b) + spill
    shares = _shares(difference, _CELL_ERROR, contrast, slack)
    return bool(
        shares.max() <= 1
        and np.mean(shares**2) <= _TYPICAL_SHARE**2
        and _shares(_pool(difference, 4), _AREA_ERROR, _pool(contrast, 4), slack).max() <= 1
    )


def _shares(
    difference: Floats, error: tuple[float, float], contrast: Floats, slack: float
) -> Floats:
    """Each difference as a share of the largest that a copy may have there."""
    return np.abs(difference) / (slack * error[0] + error[1] * contrast)


def _content(a: Floats, b: Floats, others: list[Floats]) -> Mask:
    """The cells clear of the frame: of edges that other pictures have in the same place."""
    both = (a + b) / 2
    variance = _covariance(both, both)
    frame = np.zeros(variance.shape, bool)
    for other in others:
        shared = np.abs(_covariance(both, other))
        correlation = shared / np.sqrt((variance * _covariance(other, other)).clip(0) + 0.1)
        # An edit or a coarse copy of this picture follows it nearly wherever there is any ink.
        paper = np.minimum(_pool(both, _CELL), _pool(other, _CELL)) > _PAPER
        if ((_around(correlation, np.maximum) > 0.5) | paper).mean() < 0.98:
            frame |= (shared > _FRAME_CONTRAST**2) & (correlation > _FRAME_CORRELATION)
    frame |= variance < _RINGING**2 * _around(variance * frame, np.maximum)
    # Unrelated pictures have a few edges in common by chance.
    energy = _detail(_pool(both, _CELL)) ** 2
    return ~frame | (energy[frame].sum() < 0.3 * energy.sum())


def _calm(a: Floats, b: Floats) -> Mask:
    """The cells away from the strong edges."""
    contrast = _around(_lesser_contrast(a, b), np.maximum)
    return contrast < contrast.max() / 5


def _differ_where_calm(a: Floats, b: Floats, slack: float) -> bool:
    """Whether each image has a faint pattern that the other lacks."""
    calm = _calm(a, b)
    if calm.sum() < 30:
        return False
    *variances, shared = (_covariance(*pair)[calm].mean() for pair in ((a, a), (b, b), (a, b)))
    # What compression leaves of a faint pattern still follows the original.
    return bool(min(variances) > (slack * _FAINT_CONTRAST) ** 2 and shared < 0.3 * min(variances))


def _share_a_pattern(a: Floats, b: Floats, content: Mask) -> bool:
    """Shading counts for less than detail: two textures under one lamp have it in common."""
    if content.all() and _concordance(_pool(a, _CELL), _pool(b, _CELL)) > 0.99:
        return True
    return _share_detail(a, b, content, 0.65)


def _share_detail(a: Floats, b: Floats, content: Mask, least: float) -> bool:
    """Whether the content's cells are concordant, by at least so much and beyond chance."""
    x, y = (_detail(_pool(each, _CELL))[content] for each in (a, b))
    count = np.count_nonzero(np.minimum(np.abs(x), np.abs(y)) > 0.01)
    if count <= 3 or _concordance(x, y) <= max(least, math.tanh(3.5 / math.sqrt(count - 3))):
        return False
    if content.all():
        return True
    # With an equal vote for each cell, a stretch of the frame that was missed decides nothing.
    contrast = _lesser_contrast(a, b)[content] + 1
    return _concordance(x / contrast, y / contrast) > least - 0.25


def _detail(cells: Floats) -> Floats:
    return cells - _around(cells, np.add) / 9


def _concordance(a: Floats, b: Floats) -> float:
    """A correlation that also asks for equal contrast, and is 0 for flat images."""
    return float(1 - ((a - b).var() + 1e-3) / (a.var() + b.var() + 1e-3))


def _compresses_to(source: Image.Image, copy: Image.Image, content: Mask) -> bool:
    """Whether JPEG at a usual quality turns the source into the copy, steps and all."""
    # Blocks are coded one by one, so a corner rules out most qualities.
    corner = 0, 0, min(source.width, 128), min(source.height, 128)
    part, pixels = source.crop(corner), np.asarray(copy.crop(corner), np.float32)
    for quality in range(50, 100, 5):
        if np.abs(np.asarray(_as_jpeg(part, quality)) - pixels).mean() >= 0.25:
            continue
        a, b = (_luma(image, copy.size) for image in (_as_jpeg(source, quality), copy))
        if _concordance(a, b) > 0.85 and (content.all() or _share_detail(a, b, content, 0.85)):
            return True
    return False


def _as_jpeg(image: Image.Image, quality: int) -> JpegImageFile:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    file.seek(0)
    return JpegImageFile(file)


def _pool(plane: Floats, side: int) -> Floats:
    """Means of about `side` x `side` values. A thin remainder at the edge would be noisier."""
    size = max(1, round(plane.shape[1] / side)), max(1, round(plane.shape[0] / side))
    return np.asarray(Image.fromarray(plane).resize(size, Resampling.BOX))


def _around(cells: Floats, combine: np.ufunc) -> Floats:
    """Combine each cell with its eight neighbours."""
    for _ in range(2):
        padded = np.concatenate([cells[:1], cells, cells[-1:]])
        cells = combine(combine(padded[:-2], padded[2:]), cells).T
    return cells


def _range(cells: Floats) -> Floats:
    return _around(cells, np.maximum) - _around(cells, np.minimum)


def _covariance(a: Floats, b: Floats) -> Floats:
    """Of the pixels in and around each cell."""
    mean_a, mean_b, product = (_around(_pool(p, _CELL), np.add) / 9 for p in (a, b, a * b))
    return product - mean_a * mean_b


def _lesser_contrast(a: Floats, b: Floats) -> Floats:
    """The lesser standard deviation around each cell, lest a mark on one image excuse itself."""
    return np.sqrt(np.minimum(_covariance(a, a), _covariance(b, b)).clip(0))


_BLOCK_DCT = np.kron(dct_matrix(8), dct_matrix(8))
_FREQUENCY = np.add.outer(np.arange(8), np.arange(8)).ravel()


def _differ_by_loss(first: Image.Image, second: Image.Image) -> bool:
    """Whether two images of one size show compression or blur, rather than noise of their own."""
    a, b = _spectra(first, second)
    # WebP may add as much to the luma's detail as it takes, but halves the chroma's resolution.
    if _one_lost_detail(a, b) or _one_lost_detail(*_spectra(first, second, "Cr")):
        return True
    (fit_a, error_a), (fit_b, error_b) = _jpeg_fit(a), _jpeg_fit(b)
    if (np.abs(fit_a - fit_b) > 0.15 + 3 * np.hypot(error_a, error_b)).any():
        return True
    # Saving a JPEG again at its own quality, or a much higher one, changes next to nothing.
    # A change of brightness moves the mean of most blocks that it touches.
    touched = np.abs(a - b)[(a != b).any(1)]
    barely_differ = (a - b).std() < 1 and (touched[:, 0] >= 5).sum() <= 0.1 * len(touched)
    return bool(barely_differ) and _was_jpeg(a) and _was_jpeg(b)


def _one_lost_detail(a: Floats, b: Floats) -> bool:
    lost = (np.log1p(np.abs(a)) - np.log1p(np.abs(b)))[:, _FREQUENCY >= 5]
    lost = lost[np.abs(lost) > 0.2]  # A change of brightness scales every coefficient a little.
    # With equal noise in both, the sum over the norm is a standard normal.
    return bool(abs(lost.sum()) > max(5 * np.linalg.norm(lost), 0.1 * np.abs(lost).sum()))


def _spectra(first: Image.Image, second: Image.Image, band: str = "Y") -> Floats:
    """The DCT [2, blocks, 64] of the same blocks of both images."""
    blocks = np.hstack([_blocks(first, band), _blocks(second, band)])
    # Drawings repeat their blocks, and a repeat is no further evidence.
    _, distinct = np.unique(blocks.view("V128"), return_index=True)
    return blocks[np.sort(distinct)].reshape(-1, 2, 64).swapaxes(0, 1) @ _BLOCK_DCT.T


def _was_jpeg(spectra: Floats) -> bool:
    fit, error = _jpeg_fit(spectra)
    return bool((fit > 0.15 + 3 * error).any())


def _blocks(image: Image.Image, band: str) -> NDArray[np.uint8]:
    """One band [blocks, 64] of evenly spread blocks on JPEG's grid."""
    rows, columns = image.height // 8, image.width // 8
    plane = image.convert("L") if band == "Y" else image.convert("YCbCr").getchannel(band)
    blocks = np.asarray(plane)[: 8 * rows, : 8 * columns].reshape(rows, 8, columns, 8)
    down, across = math.ceil(rows / _BLOCKS_PER_SIDE), math.ceil(columns / _BLOCKS_PER_SIDE)
    return blocks[::down, :, ::across].swapaxes(1, 2).reshape(-1, 64)


def _jpeg_fit(spectra: Floats) -> tuple[Floats, Floats]:
    """How well coefficients fall on each quality's steps (up to 1), and the standard errors."""
    blocks, frequencies = np.nonzero(np.abs(spectra[:, 1:]) > 1.5)
    stride = len(blocks) // _COEFFICIENTS_FITTED + 1
    blocks, frequencies = blocks[::stride], frequencies[::stride] + 1
    steps = np.abs(spectra[blocks, frequencies]) / _jpeg_tables()[:, frequencies]
    used = steps > 0.5  # Zero fits every quality.
    counts = np.maximum(used.sum(1, dtype=np.float32), 1)
    return (np.cos(2 * np.pi * steps) * used).sum(1) / counts, np.sqrt(0.5 / counts)


@cache
def _jpeg_tables() -> Floats:
    """libjpeg's steps for luma [qualities, 64]."""
    files = (_as_jpeg(Image.new("L", (8, 8)), quality) for quality in range(40, 98))
    return np.array([file.quantization[0] for file in files], np.float32)
