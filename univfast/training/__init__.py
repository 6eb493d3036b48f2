"""The one training loop, which every recipe that learns by gradient descent shares."""

from univfast.training.images import Augmentation
from univfast.training.loop import History, train
from univfast.training.settings import Training

__all__ = ["Augmentation", "History", "Training", "train"]
