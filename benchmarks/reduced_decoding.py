"""Compare features from reduced and from full decodes, on tasks enlarged to a camera's size."""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

import univfast as uf
from benchmarks.tables import Row, report
from univfast.data.images.reduced import USUAL_SIDE, ReducedImage
from univfast.data.images.spool import Spool, SpooledImage
from univfast.features import load_backbone

SHORT_SIDE = 4 * USUAL_SIDE  # The hardest case: it is reduced to exactly the least side.


def enlarged(image: Image.Image, spool: Spool) -> SpooledImage:
    width, height = (round(side * SHORT_SIDE / min(image.size)) for side in image.size)
    content = io.BytesIO()
    image.resize((width, height), Image.Resampling.BILINEAR).save(content, "JPEG", quality=90)
    return spool.add("enlarged", content.getvalue())


def compare(folders: list[Path]) -> Iterator[Row]:
    cpu = torch.device("cpu")
    backbone = load_backbone("timm/resnet18.a1_in1k").for_inference(torch.float32)
    for task in map(uf.data.load_task, folders):
        spool, count = Spool(), len(task.train)
        files = [
            enlarged(uf.data.read_image(i), spool) for i in task.train.images + task.test.images
        ]
        rows, scores = [], []
        for images in files, [ReducedImage(file, USUAL_SIDE) for file in files]:
            with backbone.frozen_on(cpu):
                own = F.normalize(torch.cat([o.pooled for o in backbone.stream(images, 8, cpu)]))
            svm = uf.LinearSVMCV().fit(own[:count], task.train.labels)
            rows.append(own)
            scores.append(100 * svm.score(own[count:], task.test.labels))
        yield {
            "Task": task.name,
            "Mean cosine": f"{(rows[0] * rows[1]).sum(1).mean():.4f}",
            "Accuracy, full (%)": f"{scores[0]:.1f}",
            "Accuracy, reduced (%)": f"{scores[1]:.1f}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--save", type=Path, metavar="FILE.csv", help="also write the table there")
    arguments = parser.parse_args()
    report(compare(arguments.tasks), 1, arguments.save)
