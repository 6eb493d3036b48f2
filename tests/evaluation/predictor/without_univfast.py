"""Run exported files as a stranger would: by their metadata alone, with no univfast to import.

Usage: without_univfast.py JOBS.json, which holds {exported file: [images]}. Prints the answers.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

for name in ("univfast", "timm", "torchvision", "transformers"):
    sys.modules[name] = None


def prepare(file, how):
    image, (height, width) = Image.open(file).convert("RGB"), how["size"]
    size = how["resize"][::-1]
    if how["crop_mode"] == "center":
        size = [int(size[0] * side / min(image.size)) for side in image.size]
    image = image.resize(size, Image.Resampling[how["interpolation"].upper()])
    whole = {"even": round, "down": int}[how["crop_rounding"]]
    left, top = whole((image.width - width) / 2), whole((image.height - height) / 2)
    pixels = np.asarray(image.crop((left, top, left + width, top + height)), np.float32)
    return pixels.transpose(2, 0, 1) / 255


def load(path):
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return session.get_modelmeta().custom_metadata_map, lambda feed: session.run(None, feed)[0]
    import torch

    metadata = dict.fromkeys(["classes", "multilabel", "preprocessing"])
    module = torch.export.load(path, extra_files=metadata).module()
    return metadata, lambda feed: module(*map(torch.from_numpy, feed.values())).numpy()


def answer(path, images):
    texts, run = load(path)
    metadata = {key: json.loads(text) for key, text in texts.items()}
    inputs = {
        name: np.stack([prepare(image, how) for image in images])
        for name, how in metadata["preprocessing"].items()
    }
    batches = (slice(1), slice(1, None))
    rows = [run({name: pixels[batch] for name, pixels in inputs.items()}) for batch in batches]
    assert all(own.dtype == np.float32 for own in rows)
    return {**metadata, "probabilities": np.concatenate(rows).tolist()}


jobs = json.loads(Path(sys.argv[1]).read_bytes())
print(json.dumps({path: answer(path, images) for path, images in jobs.items()}))
