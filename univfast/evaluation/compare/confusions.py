"""The mistakes that a model makes most often on a task, with pictures of the surest ones."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from univfast.data import ImageSource, Task
from univfast.data.images.reduced import USUAL_SIDE, ReducedImage

_CONFUSIONS = 3
_EXAMPLES = 5
_THUMBNAIL_SIDE = 128


@dataclass(frozen=True)
class Confusion:
    truth: str
    prediction: str
    count: int
    out_of: int  # Test images with that truth.
    examples: dict[str, str]  # A JPEG in base 64, by the image's name.


def worst_confusions(task: Task, decisions: NDArray) -> list[Confusion]:
    """An image is confused if its highest decision is for a class that is not in it."""
    labels, predictions = task.test.labels, decisions.argmax(axis=1)
    present = [np.flatnonzero(label) if task.multilabel else [label] for label in labels]
    truths = [" + ".join(task.classes[c] for c in classes) for classes in present]
    mistakes = defaultdict(list)
    for row in np.argsort(-decisions.max(axis=1), kind="stable"):
        if truths[row] and predictions[row] not in present[row]:
            mistakes[truths[row], task.classes[predictions[row]]].append(row)

    confusions = []
    for truth, prediction in sorted(mistakes, key=lambda k: (-len(mistakes[k]), k))[:_CONFUSIONS]:
        rows = mistakes[truth, prediction]
        images = task.test.take(np.array(rows[:_EXAMPLES])).images
        examples = {str(image): _thumbnail(image) for image in images}
        confusions.append(Confusion(truth, prediction, len(rows), truths.count(truth), examples))
    return confusions


def _thumbnail(source: ImageSource) -> str:
    # A copy, since Pillow's own WebP image cannot do without its `info`.
    image, content = ReducedImage(source, USUAL_SIDE).read().copy(), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.info.clear()  # A report gets passed around, and a photo's comments should not.
    image.save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()
