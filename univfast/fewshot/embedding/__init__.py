"""Recognising a class from its description: attributes, or a word vector."""

from univfast.fewshot.embedding.dap import DAP
from univfast.fewshot.embedding.interface import SemanticEmbedding
from univfast.fewshot.embedding.latent_attributes import LatentAttributes
from univfast.fewshot.embedding.vocabulary_informed import SSVoc, WMMVoc

__all__ = ["DAP", "LatentAttributes", "SSVoc", "SemanticEmbedding", "WMMVoc"]
