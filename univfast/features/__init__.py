"""Frozen networks, and the features that they compute from images.

timm and torchvision take seconds to import, so they load only where a network is built or run.
"""

from univfast.features.backbone import Backbone, Outputs
from univfast.features.preprocessing import Preprocessing
from univfast.features.pretrained import check_model_name, load_backbone

__all__ = ["Backbone", "Outputs", "Preprocessing", "check_model_name", "load_backbone"]
