"""Images in which the number of objects, or their size and place, is under control."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

CELL, COLUMNS, ROWS = 96, 3, 2
SCENE = 256, 192

Tiles = Sequence[Sequence[Image.Image]]  # The photographs of each class.


def mosaics(
    tiles: Tiles, count: int, random: np.random.Generator
) -> tuple[list[Image.Image], np.ndarray]:
    """One to six objects in a grey grid, and `[count, classes]`: which classes each one shows.

    An object has the same size however many there are. Classes take turns, so that all occur.
    """
    images, shown, cells = [], np.zeros((count, len(tiles)), int), COLUMNS * ROWS
    for row in range(count):
        rarest = np.argsort(shown.sum(0) + 3 * random.random(len(tiles)))[: 1 + row % cells]
        image = Image.new("RGB", (COLUMNS * CELL, ROWS * CELL), "grey")
        for label, cell in zip(rarest.tolist(), random.permutation(cells), strict=False):
            tile = tiles[label][int(random.integers(len(tiles[label])))].resize((CELL, CELL))
            image.paste(tile, (cell % COLUMNS * CELL, cell // COLUMNS * CELL))
        images.append(image)
        shown[row, rarest] = 1
    return images, shown


def small_objects(
    tiles: Tiles, grounds: Sequence[Image.Image], random: np.random.Generator
) -> tuple[list[Image.Image], np.ndarray, np.ndarray]:
    """Each tile at a random place on a random ground, its class, and whether it is near a side."""
    images, labels, near_side = [], [], []
    for label, own in enumerate(tiles):
        for tile in own:
            image = grounds[int(random.integers(len(grounds)))].resize(SCENE)
            left, top = random.integers(np.subtract(SCENE, tile.size) + 1).tolist()
            image.paste(tile, (left, top))
            images.append(image)
            labels.append(label)
            near_side.append(min(left, image.width - tile.width - left) < tile.width / 2)
    return images, np.array(labels), np.array(near_side)
