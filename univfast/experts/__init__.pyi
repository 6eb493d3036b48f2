from .auxiliary_heads import AuxiliaryHeads
from .convnets import deep_expert, limit_filters, network_in_network
from .deconvnet import deconvolve, picture_unit
from .image_encoder import ImageEncoder
from .object_centric import ObjectCentricClassifier, draw_detections
from .shallow import ShallowExpert

__all__ = [
    "AuxiliaryHeads",
    "ImageEncoder",
    "ObjectCentricClassifier",
    "ShallowExpert",
    "deconvolve",
    "deep_expert",
    "draw_detections",
    "limit_filters",
    "network_in_network",
    "picture_unit",
]
