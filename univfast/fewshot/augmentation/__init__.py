"""Augmenters: methods that make more labelled features from a support set of one or a few items."""

from univfast.fewshot.augmentation.augmenter import Augmenter
from univfast.fewshot.augmentation.flips_and_crops import FlipsAndCrops
from univfast.fewshot.augmentation.generator_tuning import GeneratorTuner
from univfast.fewshot.augmentation.grid_fusion import Fused, GridFusion
from univfast.fewshot.augmentation.ideme import IDeMeNet
from univfast.fewshot.augmentation.metairnet import MetaIRNet
from univfast.fewshot.augmentation.self_jig import SelfJig
from univfast.fewshot.augmentation.trinet import DualTriNet
from univfast.fewshot.augmentation.video_segments import VideoSegments

__all__ = [
    "Augmenter",
    "DualTriNet",
    "FlipsAndCrops",
    "Fused",
    "GeneratorTuner",
    "GridFusion",
    "IDeMeNet",
    "MetaIRNet",
    "SelfJig",
    "VideoSegments",
]
