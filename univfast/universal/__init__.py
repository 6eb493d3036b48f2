"""Recipes for more universal representations: concept banks, other source problems, text."""

from univfast.features.backbones.storage import load, save
from univfast.universal.amecon import Amecon, caption_words, train_amecon
from univfast.universal.bucbam import split_by_bucbam
from univfast.universal.concept_bank import ConceptBank
from univfast.universal.grouping import (
    group_at_random,
    group_by_clustering,
    group_by_depth,
    group_by_level,
)
from univfast.universal.muldip import MulDiPNet, SourceNetwork
from univfast.universal.semantic_features import SemanticCode, SemanticFeatures
from univfast.universal.source_problems import SourceProblem
from univfast.universal.source_trainer import SourceTrainer
from univfast.universal.two_branch import TwoBranch, train_two_branch

__all__ = [
    "Amecon",
    "ConceptBank",
    "MulDiPNet",
    "SemanticCode",
    "SemanticFeatures",
    "SourceNetwork",
    "SourceProblem",
    "SourceTrainer",
    "TwoBranch",
    "caption_words",
    "group_at_random",
    "group_by_clustering",
    "group_by_depth",
    "group_by_level",
    "load",
    "save",
    "split_by_bucbam",
    "train_amecon",
    "train_two_branch",
]
