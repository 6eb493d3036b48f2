"""Sparse semantic features: an image described by the few concepts that it shows.

The `cbs` and `cle` encoders take the concepts from a network's classifier, and
`univfast.universal` from a bank of the user's own.
"""

import math
from collections.abc import Callable, Iterator

import torch.nn.functional as F
from torch import Tensor

from univfast import ops
from univfast.common.checks import check_number, check_shape, check_values
from univfast.nn import ContentSparsity

REGIONS = 6  # The whole image, its corners and its centre.
_REGION_SIDE = 2 / 3
_ALPHA_RANGE = 1e-6, 1e12
_BISECTIONS = 20


def region_crops(images: Tensor) -> Iterator[Tensor]:
    """The four corners and the centre, each enlarged to the size of the whole."""
    from torchvision.transforms.functional import five_crop

    size = images.shape[2:]
    for crop in five_crop(images, [round(_REGION_SIDE * side) for side in size]):
        yield F.interpolate(crop, size, mode="bilinear")


def sparse_concepts(scores: Tensor, sparsity: Callable[[Tensor], Tensor]) -> Tensor:
    """`[B, concepts]` from the scores of whole images, or by CLE from `[B, regions, concepts]`.

    Each region is sparsified before the maximum, or those that show nothing would fill the vector.
    """
    kept = sparsity(scores)
    return kept if scores.ndim == 2 else kept.amax(dim=1)


def fit_content_sparsity(scores: Tensor, mean_k: float) -> ContentSparsity:
    """The layer with the least alpha that keeps `mean_k` of a row of `scores` on average."""
    check_shape("scores", scores, "rows", "concepts")
    check_values("scores", scores, 0)
    mean_k = check_number("mean_k", mean_k, 1, scores.shape[1])
    if not len(scores):
        raise ValueError("scores must have at least one row, got none")
    k_max = content_k_max(mean_k)
    low, high = _ALPHA_RANGE
    for _ in range(_BISECTIONS):
        alpha = math.sqrt(low * high)
        kept = ops.content_sparsity(scores, alpha, k_max=k_max, sparse=True).values()
        low, high = (alpha, high) if len(kept) < mean_k * len(scores) else (low, alpha)
    return ContentSparsity(high, k_max=k_max)


def content_k_max(mean_k: float) -> int:
    """A limit that leaves K room to vary above its mean."""
    return max(100, math.ceil(4 * mean_k))
