"""The one training loop, which every recipe that learns by gradient descent shares."""

from univfast.training.loop import History, train
from univfast.training.settings import Training, seeded

__all__ = ["History", "Training", "seeded", "train"]
