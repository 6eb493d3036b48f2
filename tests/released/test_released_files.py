"""Files that a release stored still open, and answer as they did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released_questions as questions
import safetensors.numpy
import torch

import univfast as uf
from univfast.cli import main

RELEASE = Path(__file__).parent / "a91f8ff"
INPUTS = safetensors.numpy.load_file(RELEASE / "inputs.safetensors")
ESTIMATORS, MODULES, CHECKPOINTS, RESULTS = (
    json.loads((RELEASE / kind / "answers.json").read_bytes())
    for kind in ("estimators", "modules", "checkpoints", "results")
)
PAIRS = [(name, pair) for name, answers in RESULTS.items() for pair in answers["pairs"]]


@pytest.fixture(autouse=True)
def in_the_releases_folder(monkeypatch):
    """The results name their weights by relative paths."""
    monkeypatch.chdir(RELEASE)


def assert_answers(found, expected):
    found = questions.as_json(found)
    for name, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            assert found[name] == value, name


def images_for(results):
    return questions.images(RELEASE, results if "grey" in results else "colour")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_answers_as_it_did(name, tmp_path):
    estimator = uf.load(f"estimators/{name}.safetensors")
    assert type(estimator).__name__ == name.partition("-")[0]
    estimator.save(tmp_path / "again")
    by_class = type(estimator).load(f"estimators/{name}.safetensors")
    for own in (estimator, by_class, uf.estimators.load(tmp_path / "again")):
        assert_answers(questions.ask_estimator(own, INPUTS, RELEASE), ESTIMATORS[name])


@pytest.mark.parametrize("name", MODULES)
def test_a_module_answers_as_it_did(name, tmp_path):
    instances = [questions.OwnNetwork({"rows": 0 * INPUTS["rows"]})] if "own" in name else []
    module = uf.load(f"modules/{name}.safetensors", *instances)
    assert type(module).__name__ == name.partition("-")[0]
    uf.universal.save(module, tmp_path / "again")
    for own in (module, uf.universal.load(tmp_path / "again", *instances)):
        assert_answers(questions.ask_module(own, INPUTS), MODULES[name])


@pytest.mark.parametrize("optimizer", CHECKPOINTS)
def test_training_resumes_to_the_same_weights(optimizer, tmp_path):
    folder = shutil.copytree(f"checkpoints/{optimizer}", tmp_path / "run")
    # Six steps are too few unless the first two epochs are taken from the file.
    assert_answers(questions.train(INPUTS, folder, optimizer, steps=6), CHECKPOINTS[optimizer])


@pytest.mark.parametrize(("name", "pair"), PAIRS)
def test_results_predict_as_they_did(name, pair):
    network = {"network": questions.OwnNetwork(INPUTS)} if name == "network" else {}
    task = RESULTS[name]["task"]
    predictor = uf.evaluation.load_predictor(f"results/{name}", task, pair, **network)
    if name == "ready-features":
        found = {"forward": predictor(torch.tensor(INPUTS["rows"]))}
    else:
        found = questions.ask_predictor(predictor, images_for(name))
    assert_answers(found, RESULTS[name]["pairs"][pair])


@pytest.mark.parametrize("name", sorted(RESULTS.keys() - {"network", "ready-features", "episodes"}))
def test_the_command_predicts_with_the_same_winner(name, capsys):
    task, files = RESULTS[name]["task"], images_for(name)
    assert main(["predict", f"results/{name}", task, *files, "--json", "--device", "cpu"]) == 0
    labels = json.loads(capsys.readouterr().out)
    winner = next(iter(RESULTS[name]["pairs"].values()))
    assert [str(labels[file]) for file in files] == winner["predict"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("episodes", "episodes"), ("network", "Python module"), ("ready-features", "ready features")],
)
def test_results_that_never_could_label_images_say_why(name, cause, capsys):
    assert main(["predict", f"results/{name}", RESULTS[name]["task"], *images_for(name)]) != 0
    assert cause in capsys.readouterr().err
