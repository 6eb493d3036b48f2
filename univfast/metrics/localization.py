"""How well boxes find single objects, in percent. Arguments hold one entry for each image."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from univfast.metrics._checks import check_count, check_threshold
from univfast.metrics.boxes import Detections, Objects, box_iou, paired


def localization_error(
    detections: Sequence[Detections], truths: Sequence[Objects], k: int = 5, inclusive: bool = False
) -> float:
    """ILSVRC's: the share of images where none of the k best guesses is right.

    A right guess has a true object's label, and an IoU above 0.5 with it.
    """
    check_count("k", k)
    right = [
        (box_iou(found.boxes[:k], truth.boxes) > 0.5)[found.labels[:k, None] == truth.labels].any()
        for found, truth in paired(detections, truths, inclusive)
    ]
    return 100 * (1 - float(np.mean(right)))


def corloc(
    detections: Sequence[Detections],
    truths: Sequence[Objects],
    threshold: float = 0.5,
    inclusive: bool = False,
) -> float:
    """The share of a class's images whose best box for it has an IoU of `threshold` or more with
    an instance, averaged over classes."""
    check_threshold(threshold)
    outcomes = defaultdict(list)
    for found, truth in paired(detections, truths, inclusive):
        for label in dict.fromkeys(truth.labels):
            best, instances = found.boxes[found.labels == label][:1], truth.labels == label
            outcomes[label].append((box_iou(best, truth.boxes[instances]) >= threshold).any())
    if not outcomes:
        raise ValueError("truths must hold at least one box, got none")
    return 100 * float(np.mean([np.mean(own) for own in outcomes.values()]))


def proposal_recall(
    proposals: Sequence[ArrayLike],
    true_boxes: Sequence[ArrayLike],
    threshold: float = 0.5,
    inclusive: bool = False,
) -> float:
    """The share of true boxes with which some proposal has an IoU of `threshold` or more."""
    check_threshold(threshold)
    if len(proposals) != len(true_boxes):
        raise ValueError(
            "proposals and true_boxes must have one entry for each image, "
            f"got {len(proposals)} and {len(true_boxes)}"
        )
    covered = [
        hit
        for boxes, truth in zip(proposals, true_boxes, strict=True)
        for hit in box_iou(boxes, truth, inclusive).max(0, initial=0) >= threshold
    ]
    if not covered:
        raise ValueError("true_boxes must hold at least one box, got none")
    return 100 * float(np.mean(covered))
