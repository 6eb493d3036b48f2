import itertools

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from sklearn.metrics import accuracy_score, balanced_accuracy_score


def write_features(path, labels, generator, **signals):
    """Each representation shows the class with the given strength, amid noise."""
    arrays = {}
    for split in ("train", "test"):
        arrays[f"{split}_labels"] = labels
        for name, signal in signals.items():
            arrays[f"{split}_{name}"] = generator.normal(signal * np.eye(16)[labels])
    save_file(arrays, path)
    return arrays


@pytest.mark.parametrize("probe", ["svm", "logistic", "knn"])
def test_signal_beats_noise_on_a_rare_class(evaluate, tmp_path, probe):
    task, labels = tmp_path / "rare.safetensors", (np.arange(1000) < 30).astype(int)
    write_features(task, labels, np.random.default_rng(0), a_noise=0, signal=1.6)
    result = evaluate(task, probe=probe)
    assert result.scores["rare"].to_dict() == {
        "features/signal:avg": pytest.approx(83, abs=10),
        "features/a_noise:avg": pytest.approx(50, abs=10),
    }
    assert result.tied_with_best == []


@pytest.mark.parametrize(
    ("metric", "score"), [("balanced", balanced_accuracy_score), ("accuracy", accuracy_score)]
)
def test_the_score_is_that_of_the_predictor(evaluate, tmp_path, metric, score):
    task, labels = tmp_path / "uneven.safetensors", np.repeat([0, 1, 2], [150, 40, 10])
    arrays = write_features(task, labels, np.random.default_rng(0), x=1.5)
    evaluate(task, cache=tmp_path / "cache")
    result = evaluate(task, metric=metric, cache=tmp_path / "cache")
    predicted = result.predictor("uneven")(torch.from_numpy(arrays["test_x"])).argmax(dim=1)
    assert result.scores.iat[0, 0] == pytest.approx(100 * score(labels, predicted))
    assert result.details["tasks"]["uneven"]["metric"].startswith(metric)
    assert ((predicted == 2).sum() > 15) == (metric == "balanced")


@pytest.mark.parametrize("reference", [None, "features/base:avg"])
@pytest.mark.parametrize("seed", range(4))
def test_a_bystander_never_reorders_the_others(evaluate, tmp_path, seed, reference):
    generator, tasks = np.random.default_rng(seed), [tmp_path / f"{t}.safetensors" for t in "xyz"]
    for task in tasks:
        signals = dict(zip(["a", "b", "base", "c"], generator.uniform(0.5, 3, 4), strict=True))
        write_features(task, np.arange(60) % 3, generator, **signals)

    def ranking(*names):
        models = [f"features/{name}" for name in names]
        result = evaluate(tasks, models, reference=reference, cache=tmp_path / "cache")
        assert result.metrics["mNRG" if reference else "Avg"].round(9).is_monotonic_decreasing
        return list(result.scores.index)

    everyone = ranking("c", "b", "a", "base")
    for pair in itertools.combinations("abc", 2):
        few = ranking(*pair, "base")
        assert few == [name for name in everyone if name in few]
