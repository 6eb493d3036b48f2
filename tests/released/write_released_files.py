"""Writes one small file of every format with a release, and records what that release answers.

    PYTHONPATH=<the release, built> python tests/released/write_released_files.py <new folder>

What it has written is never written again: those files stand for the ones that users hold.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import released_questions as questions
import safetensors.numpy
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn

import univfast as uf
from univfast import experts, fewshot, universal
from univfast.features import Backbone, Embedder, Preprocessing

RANDOM = np.random.default_rng(0)
CLASSES = ["blue", "green", "réd"]
LABELS = np.resize(CLASSES, 12)
SCENE = RANDOM.uniform(40, 200, (10, 12, 3)).repeat(4, 0).repeat(4, 1)
SMALL = Preprocessing((3, 6, 6), 1.0, mean=(0.5, 0.4, 0.3), std=(0.25, 0.3, 0.2))
CHECKPOINT = "timm/test_efficientnet=checkpoint.safetensors"


def draw_image(label, kind):
    tint = RANDOM.normal(30 * np.eye(3)[label] + 12 * label, 4)
    pixels = RANDOM.normal(SCENE + tint, 6).clip(0, 255)
    if kind == "colour":
        return Image.fromarray(pixels.astype(np.uint8))
    grey = pixels.mean(2) + 20 * np.indices((40, 48))[label % 2] % 3 * label
    return Image.fromarray((grey * {"grey16": 240, "grey12": 15}[kind]).astype(np.uint16))


def write_images():
    for kind in ("colour", "grey16", "grey12"):
        Path("images", kind).mkdir(parents=True)
        for index in range(6):
            draw_image(index % 3, kind).save(f"images/{kind}/{index}.png")
        for index in range(36):
            split = "train" if index < 24 else "test"
            folder = Path("tasks", kind, split, CLASSES[index % 3])
            folder.mkdir(parents=True, exist_ok=True)
            draw_image(index % 3, kind).save(folder / f"{index}.png")


def draw_inputs():
    onehot = np.eye(3)[np.arange(12) % 3]
    odds = np.exp(onehot + RANDOM.normal(size=(12, 3)))
    return {
        "rows": np.float32(onehot.repeat(2, 1) + 0.3 * RANDOM.random((12, 6))),
        "probabilities": np.float32(odds / odds.sum(1, keepdims=True)),
        "pixels": RANDOM.random((12, 3, 6, 6), np.float32),
        "boxes": np.float32([(0, 0, 32, 32), (16, 8, 48, 40), (0, 0, 48, 40)]),
    }


def estimators(inputs):
    rows, probabilities = inputs["rows"], inputs["probabilities"]
    files = questions.images(".", "colour")
    yield "LinearSVM", uf.LinearSVM(class_weight={"blue": 2.0}).fit(rows, LABELS)
    yield "LinearSVM-multi-label", uf.LinearSVM().fit(np.float64(rows), rows[:, :3] > 0.5)
    yield "LinearSVMCV", uf.LinearSVMCV(np.logspace(-1, 1, 3)).fit(rows, LABELS.astype(object))
    yield "AveragedLinearSVM", uf.AveragedLinearSVM().fit(rows, np.arange(12) % 3)
    yield "GaussianMixture", uf.GaussianMixture(2, random_state=0).fit(rows)
    for encoding in ("fisher", "super"):
        encoder = uf.MixtureEncoder(2, encoding, random_state=0)
        yield f"MixtureEncoder-{encoding}", encoder.fit([rows + 0.1 * RANDOM.random(rows.shape)])
    yield "WeightedFusion", uf.WeightedFusion().fit(probabilities, LABELS)
    yield "Rectifier", uf.Rectifier(ks=(2, 3), n_judges=4).fit(probabilities, LABELS)
    yield "Rectifier-fixed", uf.Rectifier(False, ks=(2, 3)).fit(probabilities, LABELS)
    latent = {"levels": (1, 2), "min_areas": (1, 0.3)}
    yield "LatentSVM", uf.LatentSVM(**latent).fit(questions.scenes(inputs), LABELS)
    sizes = {"n_components": 2, "dimension": 4, "min_side": 64, "max_side": 64}
    yield "ImageEncoder", experts.ImageEncoder(("sift", "hog", "color"), **sizes).fit(files)
    training = sorted(Path("tasks/colour/train").glob("*/*"))
    names = [file.parent.name for file in training]
    yield "ShallowExpert", uf.ShallowExpert(experts.ImageEncoder(**sizes)).fit(training, names)
    centric = experts.ObjectCentricClassifier("llc", uf.LatentSVM(**latent), side=96, n_words=8)
    yield "ObjectCentricClassifier", centric.fit(training, names, [inputs["boxes"]] * 24)
    table = pd.DataFrame([*np.eye(3), (1, 1, 0)], [*CLASSES, "cyan"])
    topics = fewshot.LatentAttributes(free_topics=1, rounds=3)
    for method in (fewshot.DAP(), topics, fewshot.SSVoc(rivals=2), fewshot.WMMVoc(rivals=2)):
        yield type(method).__name__, method.fit(rows, LABELS, table, ["cyan"])


def embedder():
    first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
    first(torch.rand(4, 3, 6, 6))  # Moves the running statistics.
    return Embedder(nn.Sequential(first, nn.ReLU(), nn.Conv2d(4, 6, 2, 2)), SMALL).eval()


def modules(inputs):
    rows, pixels = inputs["rows"], torch.tensor(inputs["pixels"])
    yield "Embedder", embedder()
    yield "Embedder-own-class", Embedder(questions.OwnNetwork(inputs), SMALL)
    yield "SourceNetwork", universal.SourceNetwork(embedder(), CLASSES, 4)
    yield "MulDiPNet", universal.MulDiPNet([embedder(), embedder()])
    yield "TwoBranch", universal.TwoBranch(6, 4, 5, 3)
    amecon = universal.Amecon(6, 4, 3, 5)
    amecon.centres.normal_()
    yield "Amecon", amecon
    bank = universal.ConceptBank(torch.randn(100, 6)).add(rows, LABELS)
    yield "ConceptBank", bank
    hierarchy = uf.data.Hierarchy(dict.fromkeys(CLASSES, "colour") | {"colour": "look"})
    code = universal.SemanticCode(bank, 2, hierarchy=hierarchy)
    yield "SemanticCode", code
    yield "ConceptLevels", code.levels
    yield "SemanticFeatures", universal.SemanticFeatures(embedder(), code, regions=True)
    layers = nn.Sequential(embedder(), nn.Linear(6, 4), uf.nn.TopK(2))
    layers.preprocessing = SMALL
    yield "Sequential", layers

    generator = nn.Sequential(
        nn.Linear(4, 27), nn.BatchNorm1d(27), nn.Unflatten(1, (3, 3, 3)), nn.Tanh()
    )
    tuner = fewshot.GeneratorTuner(generator, 4, steps=0)
    yield "GeneratorTuner", tuner
    words = uf.data.WordVectors([*CLASSES, "cyan", "grey"], RANDOM.normal(size=(5, 3)))
    episodes = {"widths": (2,), "ways": 2, "queries": 1}
    training = uf.training.Training(1, 6, 1e-2, 0, "adam", device="cpu", progress=False)
    for augmenter in (
        fewshot.DualTriNet(embedder(), ("0", "2"), words, gaussian=1, neighbors=1),
        fewshot.SelfJig(embedder(), copies=2, candidates=3),
        fewshot.IDeMeNet(embedder(), copies=2, candidates=3, warmup_epochs=1, **episodes),
        fewshot.MetaIRNet(embedder(), tuner, samples=2, **episodes),
    ):
        yield type(augmenter).__name__, augmenter.fit(pixels, LABELS, training)
    clips = pixels.view(6, 2, 3, 6, 6)
    video = fewshot.VideoSegments(embedder(), segment=1)
    yield "VideoSegments", video.fit(clips, LABELS[:6], training)


def evaluations(inputs):
    """The name of each folder, its task, and the other arguments of `evaluate`."""
    network = timm.create_model("test_efficientnet", num_classes=5)
    for _ in range(40):  # Running statistics under which the features differ.
        network(torch.randn(4, 3, 8, 8).repeat_interleave(8, 2).repeat_interleave(8, 3))
    halves = {k: t.half() if t.is_floating_point() else t for k, t in network.state_dict().items()}
    safetensors.torch.save_file(halves, "checkpoint.safetensors")

    tags = {"blue": "cold;pure", "green": "pure", "réd": "warm"}
    files = sorted(file.relative_to("tasks") for file in Path("tasks/colour").rglob("*.png"))
    lines = [f"{file},{tags[file.parent.name]},{file.parts[1]}" for file in files]
    Path("tasks/tags.csv").write_text("\n".join(["image,labels,split", *lines]), "utf-8")
    Path("tasks/ready").mkdir()
    np.save("tasks/ready/labels.npy", LABELS.repeat(3))
    np.save("tasks/ready/rows.npy", inputs["rows"].repeat(3, 0) + 0.1 * RANDOM.random((36, 6)))

    saved = "modules/Embedder.safetensors"
    own = Backbone("own", questions.OwnNetwork(inputs), Preprocessing((3, 16, 16)))
    yield "svm", "colour", {"models": saved, "encoders": ["avg", "spm", "fisher", "super"]}
    yield "logistic", "colour", {"models": saved, "probe": "logistic"}
    yield "knn", "colour", {"models": saved, "probe": "knn"}
    yield "multi-label", "tags.csv", {"models": saved}
    yield "multi-label-knn", "tags.csv", {"models": saved, "probe": "knn"}
    yield "ready-features", "ready", {}
    yield "descriptor", "colour", {"models": ["color", f"hog+{saved}"]}
    yield "network", "colour", {"models": own, "encoders": ["avg", "fisher"]}
    layer = CHECKPOINT.replace("=", "@blocks.1=")
    yield "checkpoint", "colour", {"models": [CHECKPOINT, layer], "encoders": ["avg", "spm", "cbs"]}
    yield "grey16", "grey16", {"models": saved}
    yield "grey12", "grey12", {"models": saved}
    yield "episodes", "colour", {"models": saved, "episodes": 4, "ways": 2, "queries": 2}


def ask_results(name, result, inputs):
    (task,) = result.scores.columns
    answers = {"task": task, "scores": result.scores[task].to_dict(), "pairs": {}}
    network = {"network": questions.OwnNetwork(inputs)} if name == "network" else {}
    for pair in [] if name == "episodes" else result.scores.index:
        predictor = uf.evaluation.load_predictor(f"results/{name}", task, pair, **network)
        if name == "ready-features":
            found = {"forward": predictor(torch.tensor(inputs["rows"]))}
        else:
            files = questions.images(".", name if "grey" in name else "colour")
            found = questions.ask_predictor(predictor, files)
        answers["pairs"][pair] = questions.as_json(found)
    return answers


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    torch.manual_seed(0)
    inputs = draw_inputs()
    safetensors.numpy.save_file(inputs, "inputs.safetensors")
    write_images()
    answers = {kind: {} for kind in ("estimators", "modules", "checkpoints", "results")}
    for kind in answers:
        Path(kind).mkdir()

    for name, estimator in estimators(inputs):
        estimator.save(path := f"estimators/{name}.safetensors")
        found = questions.ask_estimator(uf.estimators.load(path), inputs, ".")
        answers["estimators"][name] = questions.as_json(found)
    for name, module in modules(inputs):
        universal.save(module, path := f"modules/{name}.safetensors")
        found = questions.ask_module(universal.load(path, questions.OwnNetwork(inputs)), inputs)
        answers["modules"][name] = questions.as_json(found)
    for optimizer in ("sgd", "adam"):
        with suppress(InterruptedError):
            questions.train(inputs, f"checkpoints/{optimizer}", optimizer, steps=7)
        copy = shutil.copytree(f"checkpoints/{optimizer}", f"tasks/{optimizer}")
        found = questions.train(inputs, copy, optimizer, steps=6)
        answers["checkpoints"][optimizer] = questions.as_json(found)
    for name, task, options in evaluations(inputs):
        options |= {"device": "cpu", "precision": "float32", "progress": False}
        result = uf.evaluate(f"tasks/{task}", out=f"results/{name}", **options)
        for file in Path("results", name).glob("*.*"):  # Paths become relative to the folder.
            file.write_bytes(file.read_bytes().replace(os.fsencode(f"{folder}/"), b""))
        answers["results"][name] = ask_results(name, result, inputs)

    shutil.rmtree("tasks")
    for kind, found in answers.items():
        lines = [f"{json.dumps(name)}: {json.dumps(own)}" for name, own in found.items()]
        Path(kind, "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
