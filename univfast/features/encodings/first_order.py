"""First-order encodings of one image's descriptors [N, D]. No descriptors give zeros.

With n_k the number of descriptors assigned to word k, R_k is the sum of their offsets from it.
`normalize` takes signed square roots and then scales to unit length, as in `ops.fisher_vector`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast import ops
from univfast.common.arrays import Array, as_floats, keeps_array_kind
from univfast.common.checks import check_number
from univfast.features.encodings.codebooks import checked_descriptors
from univfast.ops.reference.mixtures import normalize as root_normalize

_COUNT_WEIGHT = 0.1  # of the descriptors' mean length


@keeps_array_kind
def vlad(
    descriptors: Array,
    codebook: Array,
    normalize: bool = True,
    *,
    weights: Array | None = None,
    variances: Array | None = None,
) -> Array:
    """[R_k for all k], of length K D. `normalize` also scales each word's block to unit length.

    A descriptor goes to its nearest word in `codebook` [K, D]. With `weights` and `variances`,
    the words are a mixture's means, and it is shared out by its posteriors.
    """
    _, residuals = _residuals(*checked_descriptors(descriptors, codebook), weights, variances)
    if not normalize:
        return residuals.flatten()
    return F.normalize(root_normalize(residuals).flatten(), dim=0)


@keeps_array_kind
def super_vector(
    descriptors: Array,
    codebook: Array,
    normalize: bool = True,
    *,
    count_weight: float | None = None,
    weights: Array | None = None,
    variances: Array | None = None,
) -> Array:
    """[s sqrt(p_k), R_k / (N sqrt(p_k)) for all k] with p_k = n_k / N, of length K (D + 1).

    s is `count_weight`, by default a tenth of the descriptors' mean length. Descriptors are
    assigned as in `vlad`.
    """
    x, words = checked_descriptors(descriptors, codebook)
    total = max(len(x), 1)
    if count_weight is None:
        scale = _COUNT_WEIGHT * x.norm(dim=1).sum() / total
    else:
        scale = check_number("count_weight", count_weight, 0)
    counts, residuals = _residuals(x, words, weights, variances)
    roots = (counts / total).sqrt()[:, None]
    code = torch.cat([scale * roots, residuals / (total * roots.where(roots > 0, 1))], 1).flatten()
    return root_normalize(code) if normalize else code


@keeps_array_kind
def mean_vector(
    descriptors: Array,
    weights: Array,
    means: Array,
    variances: Array,
    normalize: bool = True,
    relevance: float = 16.0,
) -> Array:
    """The first half [K D] of `ops.super_coding`: how far adapting the mixture moves its means."""
    both = ops.super_coding(
        as_floats("descriptors", descriptors), weights, means, variances, None, False, relevance
    )
    code = both.chunk(2, -1)[0]
    return root_normalize(code) if normalize else code.contiguous()


def _residuals(
    x: Tensor, words: Tensor, weights: Array | None, variances: Array | None
) -> tuple[Tensor, Tensor]:
    """n [K] and R [K, D]."""
    if weights is None and variances is None:
        nearest = ops.knn(x, words, 1)[1][:, 0]
        offsets = words.index_select(0, nearest).neg_().add_(x)
        residuals = torch.zeros_like(words).index_add_(0, nearest, offsets)
        return nearest.bincount(minlength=len(words)).to(x.dtype), residuals
    if weights is None or variances is None:
        raise ValueError("soft assignment needs both weights and variances, got only one")
    counts, whitened, _ = ops.gmm_statistics(x, weights, words, variances)
    return counts, whitened * as_floats("variances", variances).to(x.dtype).sqrt()
