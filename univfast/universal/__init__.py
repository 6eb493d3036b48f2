"""Recipes for more universal representations: concept banks, other source problems, text."""

from univfast.features.storage import load, save

__all__ = ["load", "save"]
