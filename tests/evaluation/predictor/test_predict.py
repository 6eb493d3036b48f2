import json

import numpy as np
import pytest
import torch
from torch import nn

from univfast.evaluation import load_predictor
from univfast.evaluation.encoders import ENCODERS
from univfast.features import Backbone, Preprocessing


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
