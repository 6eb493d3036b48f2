"""Read a class-attribute table as yes, no and unknown."""

import numpy as np
from torch import Tensor

from univfast.fewshot.embedding.descriptions import Descriptions


def attribute_threshold(table: Descriptions) -> float:
    """A class has the attributes whose values are above the whole table's mean."""
    if np.isinf(table.vectors).any():
        raise ValueError("the attributes contain infinity")
    return float(np.nanmean(table.vectors, dtype=np.float64))


def discriminative_attributes(vectors: Tensor, threshold: float) -> Tensor:
    """The columns that some of these classes have and some lack. No other can be learned."""
    discriminative = (vectors > threshold).any(0) & (vectors <= threshold).any(0)
    if not discriminative.any():
        raise ValueError("no attribute tells the base classes apart")
    return discriminative.nonzero()[:, 0]


def binarise(values: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """1 where a class has an attribute, and 1 where it lacks it. NaN gives neither."""
    return (values > threshold).float(), (values <= threshold).float()
