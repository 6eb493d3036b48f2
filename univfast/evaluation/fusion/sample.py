"""Which training images a fusion is fitted to. They follow the digests, as drawn splits do."""

from collections.abc import Sequence

import numpy as np

from univfast.common.sampling import Labels, Rows, in_turns

LANDMARKS = 3072  # They span the fused rows: exactly, in a task with no more training images.
WEIGHED_IMAGES = 1024

_TOGETHER = 8  # Of each class. Weights are learnt from images that share one.


def draw_sample(
    labels: Labels, groups: Rows | None, digests: Sequence[str], seed: int
) -> tuple[Rows, Rows]:
    """Return the landmarks, and the places among them of those to weigh the experts on.

    Of a group, only one image in each class is weighed on: its near copies would make any expert
    that recognises them look good.
    """
    landmarks = in_turns(labels, _TOGETHER, seed, groups, digests)[:LANDMARKS]
    weighed = np.arange(len(landmarks))
    if groups is not None:
        own = np.column_stack([groups[landmarks], labels[landmarks]])
        weighed = np.sort(np.unique(own, axis=0, return_index=True)[1])
    return landmarks, weighed[:WEIGHED_IMAGES]
