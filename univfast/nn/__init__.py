"""The ops as torch layers, and one call that puts a pooling layer on an existing network."""

from univfast.nn.covariance import CovariancePool
from univfast.nn.global_pooling import replace_pooling
from univfast.nn.heads import CodeClassifier
from univfast.nn.mixtures import FisherVector, SuperCoding
from univfast.nn.neighbors import Rectification
from univfast.nn.rectifier import AdaptiveRectification
from univfast.nn.regions import ObjectCentricPool, RegionPool, SpatialPyramidPool
from univfast.nn.sparsity import ContentSparsity, TopK

__all__ = [
    "AdaptiveRectification",
    "CodeClassifier",
    "ContentSparsity",
    "CovariancePool",
    "FisherVector",
    "ObjectCentricPool",
    "Rectification",
    "RegionPool",
    "SpatialPyramidPool",
    "SuperCoding",
    "TopK",
    "replace_pooling",
]
