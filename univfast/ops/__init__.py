"""The kernels, as functions of torch tensors, NumPy arrays or CuPy arrays.

Results are of the same kind as the first argument, and on its device.
"""

from univfast.ops.backends import runtime_info
from univfast.ops.mixtures import fisher_vector, gmm_statistics, mixture_encodings, super_coding
from univfast.ops.neighbors import knn, rectify
from univfast.ops.regions import background_pool, region_pool, region_scores, roi_align
from univfast.ops.sparsity import content_sparsity, topk

__all__ = [
    "background_pool",
    "content_sparsity",
    "fisher_vector",
    "gmm_statistics",
    "knn",
    "mixture_encodings",
    "rectify",
    "region_pool",
    "region_scores",
    "roi_align",
    "runtime_info",
    "super_coding",
    "topk",
]
