"""Coarser source problems: the same images, whose classes are gathered into fewer groups."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from univfast.common.checks import check_integer
from univfast.data.semantics.hierarchy import Hierarchy, check_hierarchy
from univfast.ops.clustering.kmeans import kmeans_labels
from univfast.universal.source_problems import SourceProblem, check_problem


def group_at_random(problem: SourceProblem, groups: int, seed: int = 0) -> SourceProblem:
    """Shuffle the classes and deal them into groups of near-equal size: the control."""
    groups = _check_groups(problem, groups)
    order = np.random.default_rng(seed).permutation(len(problem.classes))
    return problem.grouped(order % groups, f"random-{groups}")


def group_by_clustering(
    problem: SourceProblem, model: Any, groups: int, seed: int = 0
) -> SourceProblem:
    """Run k-means on the mean features of the classes.

    Args:
        model: The network trained on `problem`, any other model, or features `[images, D]`.
    """
    groups = _check_groups(problem, groups)
    features, labels = problem.features(model), torch.from_numpy(problem.labels)
    sums = features.new_zeros(len(problem.classes), features.shape[1])
    means = sums.index_add_(0, labels, features) / labels.bincount()[:, None]
    return problem.grouped(kmeans_labels(means, groups, seed), f"clusters-{groups}")


def group_by_depth(
    problem: SourceProblem,
    hierarchy: Hierarchy,
    depth: int | None = None,
    *,
    height: int | None = None,
) -> SourceProblem:
    """Move each label up to `depth` steps under the root, or else up by `height` steps."""
    check_hierarchy(hierarchy)
    if depth is not None and height is None:
        return _group_by(problem, lambda c: hierarchy.at_depth(c, depth), f"depth-{depth}")
    if height is not None and depth is None:
        return _group_by(problem, lambda c: hierarchy.at_height(c, height), f"height-{height}")
    raise TypeError(f"expected either depth or height, got depth={depth} and height={height}")


def group_by_level(
    problem: SourceProblem, hierarchy: Hierarchy, level: str = "basic"
) -> SourceProblem:
    """Name each class at the "basic" level (dog) or the "superordinate" one (animal)."""
    check_hierarchy(hierarchy)
    return _group_by(problem, lambda name: hierarchy.at_level(name, level), level)


def _group_by(problem: SourceProblem, group_of: Callable[[str], str], name: str) -> SourceProblem:
    check_problem(problem)
    groups = [group_of(label) for label in problem.classes]
    if len(set(groups)) == len(groups):
        raise ValueError(
            f"grouping by {name} joins none of the {len(groups)} classes: choose a broader level"
        )
    return problem.grouped(groups, name)


def _check_groups(problem: SourceProblem, groups: int) -> int:
    check_problem(problem)
    if len(problem.classes) < 3:
        raise ValueError(f"grouping needs at least three classes, got {len(problem.classes)}")
    return check_integer("groups", groups, 2, len(problem.classes) - 1)
