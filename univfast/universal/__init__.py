"""Recipes for more universal representations: concept banks, other source problems, text."""
