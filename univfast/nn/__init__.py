"""The ops as torch layers, and calls that put them into an existing network."""

from typing import TYPE_CHECKING, Any

from univfast.nn.acceleration import accelerate
from univfast.nn.covariance import CovariancePool
from univfast.nn.global_pooling import replace_pooling
from univfast.nn.heads import CodeClassifier
from univfast.nn.mixtures import FisherVector, SuperCoding
from univfast.nn.neighbors import Rectification
from univfast.nn.rectifier import AdaptiveRectification
from univfast.nn.regions import ObjectCentricPool, RegionPool, SpatialPyramidPool
from univfast.nn.sparsity import ContentSparsity, TopK

if TYPE_CHECKING:
    from univfast.nn.drop_ins import MultiScaleRoIAlign, RoIAlign, RoIPool

__all__ = [
    "AdaptiveRectification",
    "CodeClassifier",
    "ContentSparsity",
    "CovariancePool",
    "FisherVector",
    "MultiScaleRoIAlign",
    "ObjectCentricPool",
    "Rectification",
    "RegionPool",
    "RoIAlign",
    "RoIPool",
    "SpatialPyramidPool",
    "SuperCoding",
    "TopK",
    "accelerate",
    "replace_pooling",
]


def __getattr__(name: str) -> Any:
    """The drop-ins come on first use, since they import torchvision."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import univfast.nn.drop_ins as drop_ins

    return getattr(drop_ins, name)
