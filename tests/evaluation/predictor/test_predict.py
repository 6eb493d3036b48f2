import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from univfast.data import read_image
from univfast.evaluation import load_predictor
from univfast.evaluation.encoders import ENCODERS
from univfast.features import Backbone, Preprocessing

EDGES = {"red": (255, 0, 0), "blue": (0, 0, 255)}


def accuracy(predictor, task):
    images = sorted(task.glob("test/*/*"))
    return 100 * np.mean(np.equal(predictor.predict(images), [i.parent.name for i in images]))


def test_every_saved_pair_gives_its_reported_score(evaluate, hard_task, checkpoint_model, tmp_path):
    result = evaluate(hard_task, checkpoint_model, ENCODERS, shots=3, out=tmp_path / "out")
    assert result.scores["hard"].nunique() > 1
    for pair, score in result.scores["hard"].items():
        predictor = load_predictor(tmp_path / "out", "hard", pair)
        assert accuracy(predictor, hard_task) == pytest.approx(score)
        images = sorted(hard_task.glob("test/red/*"))
        (batch,) = predictor.batches(images)
        best = predictor(*batch).argmax(dim=1)
        assert [predictor.classes[index] for index in best] == predictor.predict(images)


@pytest.mark.filterwarnings("ignore:left out of VDC")
@pytest.mark.parametrize("encoders", [["cle"], ["avg", "cle"]])
def test_cle_alone_sees_what_the_centre_crop_leaves_out(
    evaluate, tiny_classifier, tmp_path, encoders
):
    generator, task = np.random.default_rng(0), tmp_path / "edges"
    for split, (label, colour), index in product(("train", "test"), EDGES.items(), range(6)):
        pixels = generator.integers(120, 136, (20, 36, 3), np.uint8)
        pixels[:, :5] = colour
        (task / split / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(task / split / label / f"{index}.png")
    result = evaluate(task, tiny_classifier, encoders)
    assert (result.scores["edges"] == 100).to_dict() == {f"tiny:{e}": e == "cle" for e in encoders}
    assert accuracy(result.predictor("edges", "tiny:cle"), task) == 100


@pytest.mark.parametrize("probe", ["svm", "logistic", "knn"])
def test_a_concatenation_of_modules_is_a_module(
    evaluate, hard_task, tiny_backbone, tmp_path, probe
):
    other = Backbone("other", nn.Conv2d(3, 4, 2), Preprocessing(input_size=(3, 6, 6)))
    result = evaluate(hard_task, [(tiny_backbone, other)], "super", probe=probe, out=tmp_path)
    loaded = load_predictor(tmp_path, "hard", network=[tiny_backbone.network, other.network])
    for predictor in (result.predictor("hard"), loaded.train()):
        assert isinstance(predictor, nn.Module)
        assert accuracy(predictor, hard_task) == pytest.approx(result.scores.iloc[0, 0])
        assert predictor(torch.randn(5, 3, 16, 16), torch.randn(5, 3, 6, 6)).shape == (5, 3)


def test_the_command_labels_files_and_folders_with_the_winner(
    univfast, hard_task, checkpoint_model, tmp_path
):
    models = [checkpoint_model, checkpoint_model.replace("=", "@layer1=")]
    out = tmp_path / "out"
    univfast("evaluate", hard_task, *(f"--model={model}" for model in models), "--out", out)
    record = json.loads((out / "results.json").read_bytes())
    status, text, _ = univfast("predict", out, "hard", hard_task / "test")
    rows = [line.split("\t") for line in text.splitlines()]
    right = [f"/{label}/" in image for image, label in rows]
    assert (status, len(rows)) == (0, 24)
    assert 100 * np.mean(right) == pytest.approx(record["scores"][record["ranking"][0]]["hard"])
    assert json.loads(univfast("predict", out, "hard", rows[0][0], "--json")[1]) == dict(rows[:1])


def test_a_multi_label_task_predicts_lists(evaluate, make_task, tiny_backbone):
    task = make_task()
    labels = {"red": "warm;pure", "green": "pure", "blue": "cold"}
    rows = [f"{i},{labels[i.parent.name]},{i.parts[-3]}" for i in sorted(task.rglob("*.png"))]
    (task / "moods.csv").write_text("\n".join(["image,labels,split", *rows]))
    with pytest.warns(UserWarning, match="perfect"):
        predictor = evaluate(task / "moods.csv", tiny_backbone, probe="knn").predictor("moods")
    images = [task / "test/red/0.png", task / "test/green/0.png"]
    assert predictor.predict(images) == [["pure", "warm"], ["pure"]]


def test_results_that_cannot_give_the_evaluated_model_say_why(
    evaluate, hard_task, tiny_backbone, tmp_path
):
    def refusal(*arguments, **options):
        with pytest.raises(ValueError, match=r"\w") as raised:
            load_predictor(tmp_path, *arguments, **options)
        return str(raised.value)

    evaluate(hard_task, tiny_backbone, "spm", out=tmp_path)
    evaluate(hard_task, tiny_backbone, out=tmp_path)
    assert "no task 'easy', only hard" in refusal("easy")
    assert "no model 'tiny:spm', only tiny:avg" in refusal("hard", "tiny:spm")
    assert "was a Python module" in refusal("hard")
    tiny_backbone.network.conv.bias.data += 1
    assert "not the ones that were evaluated" in refusal("hard", network=tiny_backbone)
    (fitted,) = (tmp_path / "fitted").iterdir()
    fitted.write_bytes(fitted.read_bytes()[:-1])
    assert "damaged" in refusal("hard")
    (tmp_path / "results.json").write_text('{"format_version": 9}')
    assert "format version 9" in refusal("hard")


def test_local_descriptors_are_models_by_name(evaluate, make_task, tmp_path):
    task = make_task(mislabelled=1)
    result = evaluate(task, ["color", "sift+hog"], ["avg", "super"], shots=2, out=tmp_path / "out")
    assert result.scores.loc["color:avg", "colours"] == 90
    assert result.details["probes"]["sift+hog:super"]["colours"]["dimension"] > 2 * 2 * 64
    for pair, score in result.scores["colours"].items():
        predictor = load_predictor(tmp_path / "out", "colours", pair)
        assert accuracy(predictor, task) == pytest.approx(score)


def test_files_pil_images_and_arrays_get_the_same_probabilities(evaluate, hard_task, tiny_backbone):
    predictor = evaluate(hard_task, tiny_backbone, precision="float32").predictor("hard")
    files = sorted(hard_task.glob("test/*/*"))
    expected, pixels = predictor.predict_proba(files), np.stack(list(map(read_image, files)))
    assert (expected.shape, expected.dtype) == ((24, 3), np.float32)
    np.testing.assert_allclose(expected.sum(axis=1), 1, rtol=1e-5)
    labels = [predictor.classes[best] for best in expected.argmax(axis=1)]
    assert len(set(labels)) == 3
    mixed = [str(files[0]), read_image(files[1]), *pixels[2:]]
    for images in (mixed, pixels, pixels / 255, torch.tensor(pixels), pixels.astype(int)):
        np.testing.assert_allclose(predictor.predict_proba(images), expected, atol=1e-5)
        assert predictor.predict(iter(images)) == labels
    assert list(predictor.classify(files)) == list(zip(labels, expected.max(axis=1), strict=True))
    assert (predictor.predict([]), predictor.predict_proba([]).shape) == ([], (0, 3))
    for single in (files[0], read_image(files[0]), pixels[0], np.zeros((8, 8, 4), np.uint8)):
        with pytest.raises((TypeError, ValueError), match=r"single|one image"):
            predictor.predict(single)


def test_an_unreadable_image_spoils_no_other(evaluate, hard_task, tiny_backbone, monkeypatch):
    monkeypatch.setattr("univfast.evaluation.predictor.CHUNK_IMAGES", 3)
    other = Backbone("other", nn.Conv2d(3, 4, 2), Preprocessing(input_size=(3, 6, 6)))
    predictor = evaluate(hard_task, [(tiny_backbone, other)], precision="float32").predictor("hard")
    files = sorted(hard_task.glob("test/*/[01].png"))
    for file in files:  # Large enough for the parts to share a reduced copy.
        read_image(file).resize((700, 650)).save(file, compress_level=0)
    expected = torch.cat([predictor.probabilities(predictor(*b)) for b in predictor.batches(files)])

    @settings(max_examples=6)
    @given(st.lists(st.none() | st.integers(0, len(files) - 1), max_size=7))
    def check(rows):
        images = [hard_task / "absent.png" if row is None else files[row] for row in rows]
        for row, found in zip(rows, predictor.classify(images), strict=True):
            if row is None:
                assert "absent.png: there is no such file" in str(found)
            else:
                assert found.confidence == pytest.approx(expected[row].max().item(), abs=1e-4)

    check()
    for method in (predictor.predict, predictor.predict_proba):
        with pytest.raises(ValueError, match=r"absent\.png"):
            method([*files, hard_task / "absent.png"])


def test_the_command_labels_the_rest_and_writes_a_table(univfast, hard_task, moods, tmp_path):
    out, table = tmp_path / "out", tmp_path / "tables" / "labels.csv"
    univfast("evaluate", hard_task, moods, "--model", "color@24px", "--out", out)
    files = sorted(hard_task.glob("test/*/*"))
    files[0] = files[0].rename(files[0].with_name('0, "é".png'))
    (hard_task / "test/green/cut.png").write_bytes(files[0].read_bytes()[:200])
    status, text, errors = univfast("predict", out, "hard", hard_task / "test", "--csv", table)
    assert (status, len(text.splitlines())) == (1, 24)
    assert "cut.png" in errors
    assert "1 of 25 images could not be read" in errors
    found, predictor = pd.read_csv(table), load_predictor(out, "hard")
    assert list(found) == ["image", "label", "confidence"]
    assert list(found.image) == list(map(str, files))
    assert list(found.label) == predictor.predict(files)
    np.testing.assert_allclose(found.confidence, predictor.predict_proba(files).max(1), atol=1e-4)

    assert univfast("predict", out, "moods", files[-1], "--csv", table)[0] == 0
    ((_, labels, confidences),) = pd.read_csv(table, dtype=str).to_numpy()
    ((label, confidence),) = load_predictor(out, "moods").classify(files[-1:])
    assert labels.split(";") == label
    assert list(map(float, confidences.split(";"))) == pytest.approx(confidence, abs=1e-4)

    for precious in (moods, files[1]):
        before = precious.read_bytes()
        status, _, errors = univfast("predict", out, "hard", files[2], "--csv", precious)
        assert (status, precious.read_bytes()) == (1, before)
        assert "would be overwritten" in errors
