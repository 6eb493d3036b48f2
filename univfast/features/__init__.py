"""Features of images: from frozen networks, and from local descriptors and their encodings.

timm and torchvision take seconds to import, so they load only where a network is built or run.
"""

from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones.backbone import Backbone, Outputs
from univfast.features.backbones.embed_images import embed_images
from univfast.features.backbones.embedder import Embedder
from univfast.features.backbones.names import load_backbone
from univfast.features.descriptors.color import color_moments
from univfast.features.descriptors.hog import dense_hog, hog_cells
from univfast.features.descriptors.sift import dense_sift, multiscale_sift
from univfast.features.encodings.first_order import mean_vector, super_vector, vlad
from univfast.features.encodings.llc import llc_codes, llc_pyramid
from univfast.features.encodings.pca import fit_pca
from univfast.features.encodings.pyramids import spatial_pyramid
from univfast.features.proposals import propose_boxes

__all__ = [
    "Backbone",
    "Embedder",
    "Outputs",
    "Preprocessing",
    "color_moments",
    "dense_hog",
    "dense_sift",
    "embed_images",
    "fit_pca",
    "hog_cells",
    "llc_codes",
    "llc_pyramid",
    "load_backbone",
    "mean_vector",
    "multiscale_sift",
    "propose_boxes",
    "spatial_pyramid",
    "super_vector",
    "vlad",
]
