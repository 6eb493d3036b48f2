"""What is asked of each stored file: by the release that wrote it, and by today's tests."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import univfast as uf


def ask_estimator(estimator, inputs, folder):
    """Its numbers, and its labels if it gives any."""
    name, arguments = type(estimator).__name__, [inputs["rows"]]
    if name in ("Rectifier", "WeightedFusion"):
        arguments = [inputs["probabilities"]]
    elif name == "MixtureEncoder":
        arguments = [inputs["rows"].reshape(3, -1, 6)]
    elif name == "LatentSVM":
        arguments = [scenes(inputs)]
    elif name in ("ImageEncoder", "ShallowExpert"):
        arguments = [images(folder, "colour")]
    elif name == "ObjectCentricClassifier":
        arguments = [images(folder, "colour"), [inputs["boxes"]] * 6]
    methods = ("decision_function", "predict_proba", "score_samples", "transform", "predict")
    return {m: getattr(estimator, m)(*arguments) for m in methods if hasattr(estimator, m)}


@torch.no_grad()
def ask_module(module, inputs):
    name = type(module).__name__
    rows, pixels = torch.tensor(inputs["rows"]), torch.tensor(inputs["pixels"])
    if name == "ConceptLevels":
        return {"forward": module(torch.tensor(inputs["probabilities"]), uf.nn.TopK(1))}
    if name == "GeneratorTuner":
        return {"generator": module.generator(rows[:2, :4]), "steps": module.steps}
    if name == "TwoBranch":
        return {"forward": module(rows), "embed_texts": module.embed_texts(rows[:, :4])}
    if name == "Amecon":
        return {"forward": module(rows), "centres": module.centres}
    if isinstance(module, uf.fewshot.Augmenter):
        items = pixels.view(6, 2, 3, 6, 6) if name == "VideoSegments" else pixels
        features, labels = module.augment(items[:2], ["x", "y"])
        return {"features": features, "labels": labels, "base_classes": module.base_classes}
    return {"forward": module(rows if module.preprocessing is None else pixels)}


def ask_predictor(predictor, files):
    (batch,) = predictor.batches(files)
    return {"forward": predictor(*batch), "predict": [str(x) for x in predictor.predict(files)]}


def train(inputs, checkpoints, optimizer, steps):
    """Four epochs of three steps, of which only `steps` may be taken."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 3))
    data, left = (torch.tensor(inputs["rows"]), torch.arange(12) % 3), iter(range(steps))

    def loss(rows, labels):
        if next(left, None) is None:
            raise InterruptedError
        return F.cross_entropy(model(rows), labels)

    training = uf.training.Training(
        4, 4, 0.05, optimizer=optimizer, device="cpu", progress=False, checkpoints=checkpoints
    )
    history = uf.training.train(model, data, loss, training, validate=lambda: -loss_on(model, data))
    return {"losses": history.losses, "scores": history.scores, **model.state_dict()}


def loss_on(model, data):
    return F.cross_entropy(model(data[0]), data[1])


class OwnNetwork(nn.Module):
    """A user's class, which no file can build."""

    def __init__(self, inputs):
        super().__init__()
        self.convolution = nn.Conv2d(3, 6, 2, stride=2, bias=False)
        self.convolution.weight.data = torch.tensor(inputs["rows"]).view(6, 3, 2, 2)

    def forward(self, pixels):
        return self.convolution(pixels).relu().mean((2, 3))


def scenes(inputs):
    return [uf.estimators.Scene(cells, inputs["boxes"], (48, 40)) for cells in inputs["pixels"]]


def images(folder, kind):
    return sorted(str(file) for file in Path(folder, "images", kind).iterdir())


def as_json(answers):
    return {name: np.asarray(value).tolist() for name, value in answers.items()}
