"""Poolings and vocabularies, which turn local descriptors into one vector an image."""
