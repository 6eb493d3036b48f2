"""Small JPEGs of a task's images, for a page that loads nothing."""

import base64
import io

from univfast.common.records import Record
from univfast.data.images.reduced import USUAL_SIDE
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.plan.tasks import PreparedTask

_SIDE = 160


def thumbnails(task: PreparedTask, rows: list[int], run: Run) -> dict[int, str]:
    """In base 64, by row. Ready features have none."""
    if not (rows and task.images):
        return {}

    def shrink(row: int) -> str:
        source = task.reduced(row, USUAL_SIDE, run.pixels)
        # A copy, since Pillow's own WebP image cannot do without its `info`.
        image, content = source.read().copy(), io.BytesIO()
        image.thumbnail((_SIDE, _SIDE))
        image.info.clear()  # A report gets passed around, and a photo's comments should not.
        image.save(content, "JPEG", quality=85)
        return base64.b64encode(content.getvalue()).decode()

    key = "thumbnails", [task.digests[row] for row in rows]
    jpegs = run.cached(key, lambda: Record(notes={"jpegs": list(map(shrink, rows))})).notes["jpegs"]
    return dict(zip(rows, jpegs, strict=True))
