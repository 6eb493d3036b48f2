"""Compare two images closely: do resizing, compression and conversion explain their difference?"""


import numpy as np
from numpy.typing import NDArray
from PIL import Image

Plane = NDArray[np.float32]

# The weights by which programs make grey: Rec. 601, Rec. 709 and the mean.
GREYS = np.array([[0.299, 0.587, 0.114], [0.2126, 0.7152, 0.0722], [1 / 3] * 3], np.float32)
CHROMA = np.array([[-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)


def is_copy(first: Image.Image, second: Image.Image) -> bool:
    size = min(first.width, second.width), min(first.height, second.height)
    a, b = (np.asarray(i.resize(size).convert("L"), np.float32) for i in (first, second))
    if first.size == second.size or min(size) < 12:
        return False
    low = np.asarray(Image.fromarray(a - b).reduce(4))
    return bool(np.abs(low).max() < 5 and low.std() < 0.2 * a.std())
