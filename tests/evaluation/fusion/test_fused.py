import csv
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file
from sklearn.linear_model import RidgeClassifier
from torch import nn

import univfast as uf
from univfast.evaluation import join
from univfast.evaluation.fusion import sample
from univfast.features import Backbone, Preprocessing

CORNERS = {"high": (2, 2), "low": (14, 2), "right": (8, 14)}


def picture(generator, *places):
    """Only where its bright squares are tells the class, and a global average cannot."""
    pixels = generator.uniform(0, 120, (24, 24, 3))
    for row, column in map(CORNERS.get, places):
        pixels[row : row + 8, column : column + 8] += 100
    return Image.fromarray(pixels.astype(np.uint8))


def network(name="net", seed=0, gain=1):
    torch.manual_seed(seed)
    layers = OrderedDict(
        early=nn.Sequential(nn.Conv2d(3, 6, 2, 2), nn.ReLU()),
        late=nn.Sequential(nn.Conv2d(6, 12, 2, 2), nn.ReLU()),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
    )
    layers["early"][0].weight.data *= gain
    framing = Preprocessing(input_size=(3, 24, 24), crop_pct=1)
    return Backbone(name, nn.Sequential(layers), framing)


@pytest.fixture
def places(tmp_path):
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        for place in CORNERS:
            (folder := tmp_path / "places" / split / place).mkdir(parents=True)
            for index in range(10):
                picture(generator, place).save(folder / f"{index}.png")
    return tmp_path / "places"


def experts(evaluation, pair="net:fused", task="places"):
    return evaluation.details["probes"][pair][task]["experts"]


def share(described, **wanted):
    return sum(own["weight"] for own in described if wanted.items() <= own.items())


def confidences(folder):
    with (folder / "predictions.csv").open(encoding="utf-8-sig") as file:
        return {row["image"]: float(row["confidence"]) for row in csv.DictReader(file)}


def test_it_finds_the_pooling_that_holds_the_answer(evaluate, places):
    evaluation = evaluate(places, network(), ["avg", "fused"])
    assert evaluation.scores.loc["net:avg", "places"] < 60
    assert evaluation.scores.loc["net:fused", "places"] == 100
    assert share(experts(evaluation)) == pytest.approx(1)
    assert share(experts(evaluation), pooling="grid") > 0.6
    probes = {pair: own["places"]["probe"] for pair, own in evaluation.details["probes"].items()}
    assert probes == {"net:avg": "svm", "net:fused": "ridge"}


@pytest.mark.parametrize("landmarks", [12, 1000])
@pytest.mark.parametrize("probe", ["ridge", "svm", "logistic", "knn"])
def test_a_saved_predictor_answers_as_the_evaluation_did(
    evaluate, hard_task, tmp_path, monkeypatch, probe, landmarks
):
    monkeypatch.setattr(sample, "LANDMARKS", landmarks)
    monkeypatch.setattr(join, "BLOCK_IMAGES", 10)
    parts, out = (network(), network("other", 1)), tmp_path / "out"
    evaluate(hard_task, [parts], "fused", probe=probe, out=out)
    predictor = uf.load(out).predictor("hard", network=parts)
    images = uf.data.load_task(hard_task).test.images
    found = predictor.predict_proba(images).max(axis=1)
    np.testing.assert_allclose(found, list(confidences(out).values()), atol=2e-3)


def test_landmarks_lose_nothing_of_the_weighted_experts(evaluate, hard_task):
    evaluation, task = evaluate(hard_task, network(), "fused"), uf.data.load_task(hard_task)
    predictor, notes = evaluation.predictor("hard"), evaluation.details["probes"]["net:fused"]
    (part,), used = predictor.parts, [own for own in notes["hard"]["experts"] if own["weight"]]
    batches = (next(predictor.batches(split.images, 99))[0] for split in (task.train, task.test))
    train, test = (part(batch).double().numpy() for batch in batches)

    channels = {"early": 6, "late": 12, "output": 12}
    sizes = {"grid": lambda c: 9 * c, "covariance": lambda c: c * (c + 1) // 2}
    widths = [sizes.get(e["pooling"].split()[-1], int)(channels[e["stage"]]) for e in used]
    variances = [own.var(0).sum() for own in np.split(train, np.cumsum(widths)[:-1], axis=1)]
    scale = np.sqrt([e["weight"] for e in used] / (np.array(variances) + 1e-5)).repeat(widths)
    peer = RidgeClassifier(notes["hard"]["alpha"]).fit(train * scale, task.train.labels)
    found = predictor(next(predictor.batches(task.test.images, 99))[0])
    np.testing.assert_allclose(found, peer.decision_function(test * scale), atol=0.02)


def test_nothing_is_fitted_to_test_images(evaluate, places):
    before = evaluate(places, network(), "fused")
    for image in (places / "test").glob("*/[1-9].png"):
        image.unlink()
    after = evaluate(places, network(), "fused")
    assert experts(after) == experts(before)
    assert torch.equal(*(own.predictor("places").head.weight for own in (before, after)))


def test_an_edit_runs_the_network_only_on_new_images(evaluate, places, tmp_path, images_run):
    evaluate(places, network(), ["avg", "fused"], cache=tmp_path / "cache")
    assert len(images_run) == 60
    shutil.move(places / "train/low/0.png", places / "train/high/moved.png")
    picture(np.random.default_rng(5), "low").save(places / "train/low/new.png")
    warm = evaluate(places, network(), ["avg", "fused"], cache=tmp_path / "cache")
    assert len(images_run) == 61
    cold = evaluate(places, network(), ["avg", "fused"])
    weights = [[own["weight"] for own in experts(run)] for run in (warm, cold)]
    np.testing.assert_allclose(*weights, atol=1e-3)


def test_one_pass_serves_it_beside_a_vocabulary(evaluate, places, images_run):
    together = evaluate(places, network(), ["fisher", "fused"])
    assert images_run == ["net"] * 60
    for encoder in ("fisher", "fused"):
        alone = evaluate(places, network(), encoder).scores
        assert together.scores.loc[f"net:{encoder}"].equals(alone.iloc[0])


def test_a_part_without_weight_is_never_run(evaluate, places, images_run):
    parts = network("blind", gain=0), network()
    evaluation = evaluate(places, [parts], "fused")
    predictor, images = evaluation.predictor("places"), sorted(places.glob("test/low/*"))
    assert share(experts(evaluation, "blind+net:fused"), part="blind") == 0
    images_run.clear()
    assert predictor.predict(images) == ["low"] * 10
    assert set(images_run) == {"net"}


@pytest.mark.parametrize("options", [{"shots": 1}, {"episodes": 20, "ways": 3, "shots": 5}])
def test_one_shot_and_episodes_take_fixed_weights(evaluate, places, hard_task, options):
    evaluation = evaluate([places, hard_task], network(), ["avg", "fused"], **options)
    assert experts(evaluation) == experts(evaluation, task="hard")
    scores = evaluation.scores["places"]
    assert scores["net:fused"] > scores["net:avg"] + 20


def test_several_labels(evaluate, tmp_path):
    generator, lines = np.random.default_rng(0), ["image,labels"]
    for index in range(90):
        shown = [place for place in CORNERS if generator.random() < 0.5] or ["low"]
        picture(generator, *shown).save(tmp_path / f"{index}.png")
        lines.append(f"{index}.png,{';'.join(shown)}")
    (tmp_path / "tags.csv").write_text("\n".join(lines))
    evaluation = evaluate(tmp_path / "tags.csv", network(), ["avg", "fused"])
    assert evaluation.scores.loc["net:avg", "tags"] < 90
    assert evaluation.scores.loc["net:fused", "tags"] > 99
    shown = picture(generator, "high", "right")
    assert evaluation.predictor("tags").predict([shown]) == [["high", "right"]]


def test_related_rows_do_not_make_what_recognises_them_look_good(evaluate, tmp_path):
    """`identity` tells the subjects apart, and so every training label. Only `signs` carries on."""
    generator, subjects = np.random.default_rng(0), np.arange(600) // 10
    signs = generator.normal(size=(600, 8)) + 1.2 * (subjects % 2)[:, None] - 0.6
    identity = generator.normal(size=(60, 200))[subjects] + generator.normal(0, 0.1, (600, 200))
    arrays = {"signs": signs, "identity": identity, "labels": subjects % 2, "groups": subjects}
    save_file(arrays, tmp_path / "t.safetensors")
    evaluation = evaluate(tmp_path / "t.safetensors", "features/signs+features/identity", "fused")
    assert share(experts(evaluation, evaluation.scores.index[0], "t"), part="features/signs") > 0.5
    assert evaluation.scores.iloc[0, 0] > 90


def test_local_descriptors(evaluate, places):
    scores = evaluate(places, "hog", ["avg", "fused"]).scores["places"]
    assert scores["hog:fused"] > scores["hog:avg"] + 20


def test_of_two_perfect_pairs_the_cheaper_network_wins(evaluate, places):
    evaluation = evaluate(places, {"a": (network(), network(seed=1)), "b": network()}, "fused")
    assert evaluation.scores["places"].to_dict() == {"b:fused": 100, "a:fused": 100}
    assert evaluation.best == "b:fused"


def test_beyond_the_landmarks_a_probe_still_has_all_that_avg_gives(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "LANDMARKS", 6)
    generator, labels = np.random.default_rng(0), np.arange(600) % 20
    rows = generator.normal(size=(20, 40))[labels] + generator.normal(size=(600, 40))
    save_file({"rows": rows, "labels": labels}, tmp_path / "t.safetensors")
    scores = evaluate(tmp_path / "t.safetensors", None, ["avg", "fused"], probe="ridge").scores["t"]
    assert scores.min() > 90
