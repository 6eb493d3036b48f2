"""Headline shapes that nobody tuned on, drawn from the ranges that the usual ones span."""

import math
import random

from benchmarks import alignment, estimators, mixtures, neighbors, regions, similarity, sparsity

COUNT = 6


def replace_shapes(seed: int) -> None:
    generator = random.Random(seed)

    def spread(low: int, high: int) -> list[int]:
        """One size from each of COUNT equal steps on a log scale, in random order."""
        steps = generator.sample(range(COUNT), COUNT)
        return [round(low * (high / low) ** ((i + generator.random()) / COUNT)) for i in steps]

    sparsity.SHAPES["cpu"] = [
        (10_000_000 // columns, columns, k)
        for columns, k in zip(spread(300, 30_000), spread(5, 100), strict=True)
    ]
    mixtures.SHAPES["cpu"] = [
        (math.ceil(16_000 / count), count, dim, components, "DAISY")
        for count, dim, components in zip(
            spread(200, 20_000), spread(64, 128), spread(32, 1024), strict=True
        )
    ]
    sides = generator.sample(range(1, 8), COUNT)
    regions.SHAPES["cpu"] = [(1, *shape) for shape in zip(spread(256, 1024), sides, strict=True)]
    neighbors.SHAPES["cpu"] = [
        (1000, *shape) for shape in zip(spread(10_000, 50_000), spread(100, 1000), strict=True)
    ]
    # Only few rows are long, since the peer would take hours on many.
    estimators.CV_SHAPES = [
        (rows, 512 * (1 if rows > 4000 else multiple), 10)
        for rows, multiple in zip(spread(300, 20_000), spread(1, 64), strict=True)
    ]
    alignment.SHAPES["cpu"] = [
        (1, count, 16 * blocks, side, generator.choice([0, 2, 2]))
        for count, blocks, side in zip(spread(100, 1000), spread(8, 32), spread(5, 14), strict=True)
    ]
    similarity.SHAPES = list(
        zip(
            spread(500, 2000),
            spread(10_000, 50_000),
            2 * [384, 512, 1024],
            spread(5, 100),
            strict=True,
        )
    )
