"""The k-means that groups classes, splits them, and finds meta-concepts."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from univfast.estimators import GaussianMixture
from univfast.ops import knn


def cluster(rows: Tensor, count: int, seed: int) -> NDArray[np.int64]:
    """Each row's k-means cluster. There are no more clusters than distinct rows."""
    if (count := min(count, len(rows.unique(dim=0)))) == 1:
        return np.zeros(len(rows), np.int64)
    centres = GaussianMixture(count, max_iter=0, random_state=seed).fit(rows).means_
    return knn(rows, torch.as_tensor(centres).to(rows), 1)[1][:, 0].cpu().numpy()
