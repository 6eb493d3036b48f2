"""Frozen networks: their names, checkpoints and stages, and running them."""
