import html
import json
import re
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import stats
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

from univfast.data import load_task
from univfast.evaluation import extract, load_predictor
from univfast.evaluation.plan.episodes import task_episodes
from univfast.evaluation.plan.settings import Settings

SMALL = {"episodes": 20, "ways": 3, "queries": 4}


@pytest.fixture
def planted(tmp_path):
    """Six classes, of which `good` and its `twin` know more than `noise`."""
    generator, arrays = np.random.default_rng(0), {}
    for split in ("train", "test"):
        arrays[f"{split}_labels"] = labels = np.arange(6).repeat(20)
        noise = generator.normal(size=(120, 6)).astype(np.float32)
        good = noise + 3 * np.eye(6, dtype=np.float32)[labels]
        arrays |= {f"{split}_noise": noise, f"{split}_good": good, f"{split}_twin": good.copy()}
    save_file(arrays, tmp_path / "planted.safetensors")
    return tmp_path / "planted.safetensors"


def test_scores_and_intervals_are_those_of_a_plain_loop(evaluate, planted):
    result = evaluate(planted, episodes=30, shots=3, reference="features/noise:avg")
    task = load_task(planted, 0)
    settings = Settings.resolve(episodes=30, shots=3, precision="auto", metric="balanced", seed=0)
    episodes = task_episodes(task, 30, settings)
    assert episodes.support.max() < len(task.train) <= episodes.queries.min()
    accuracy = {}
    for name in ("good", "noise"):
        rows = normalize(np.concatenate([task.train.features[name], task.test.features[name]]))
        fits = (NearestCentroid().fit(rows[s], episodes.support_labels) for s in episodes.support)
        pairs = zip(fits, rows[episodes.queries], strict=True)
        accuracy[name] = 100 * np.array([fit.score(q, episodes.query_labels) for fit, q in pairs])

    good, cell = accuracy["good"], ("features/good:avg", "planted")
    assert result.reference == "features/noise:avg"
    assert result.tied_with_best == ["features/twin:avg"]
    assert result.episodes["planted"]["features/twin:avg"].tolist() == pytest.approx(good)
    assert result.scores.at[cell] == pytest.approx(good.mean())
    for interval, values in (
        (result.intervals.scores, good),
        (result.intervals.gains, good - accuracy["noise"]),
    ):
        ends = values.mean() + 1.96 * stats.sem(values) * np.array([-1, 1])
        assert [interval.low.at[cell], interval.high.at[cell]] == pytest.approx(ends)
    assert result.intervals.metrics.high.at[cell[0], "Avg"] > good.mean() + 1.96 * stats.sem(good)


def test_more_episodes_do_not_make_the_luck_of_few_images_a_lead(evaluate, tmp_path):
    generator, labels, leads = np.random.default_rng(0), np.arange(5).repeat(40), 0
    np.save(tmp_path / "labels.npy", labels)
    for _ in range(12):
        for name in "ab":
            np.save(tmp_path / f"{name}.npy", generator.normal(2 * np.eye(5)[labels]))
        leads += not evaluate(tmp_path, episodes=600, shots=5, queries=10).tied_with_best
    assert leads <= 2


def test_the_command_prints_saves_repeats_and_refuses_to_predict(univfast, planted, monkeypatch):
    monkeypatch.chdir(planted.parent)
    options = "--episodes=40", "--ways=4", "--shots=2", "--queries=3", "--probe=svm"
    options += ("--reference=features/noise:avg",)
    status, table, _ = univfast("evaluate", planted, *options, "--out=first")
    first = json.loads((planted.parent / "first/results.json").read_bytes())
    assert status == 0
    assert first["tasks"]["planted"]["episodes"] == {
        "count": 40,
        "ways": 4,
        "shots": 2,
        "queries": 3,
    }
    for name, sign in (("scores", ""), ("gains", "+")):
        low, high = first["intervals"][name]["features/good:avg"]["planted"]
        assert f"{(low + high) / 2:{sign}.1f} ± {(high - low) / 2:.1f}" in table

    page = (planted.parent / "first/report.html").read_text("utf-8")
    assert "4-way accuracy" in page
    command = html.unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1])
    assert univfast(*shlex.split(command.replace("\\\n", ""))[1:], "--no-cache")[0] == 0
    assert json.loads((planted.parent / "results/results.json").read_bytes()) == first

    status, _, error = univfast("predict", "first", "planted", "photo.jpg")
    assert status == 1
    assert "evaluate again without episodes" in error


def test_features_are_shared_with_other_runs(
    evaluate, hard_task, tiny_backbone, images_run, tmp_path
):
    arguments = hard_task, tiny_backbone, ["avg", "fisher"]
    evaluate(*arguments, cache=tmp_path / "cache")
    images_run.clear()
    changes = [
        {},
        {"shots": 3},
        {"seed": 1, "encoders": "avg"},
        {"shots": 3, "probe": "knn"},
        {"ways": 2},
    ]
    results = [
        evaluate(
            *arguments[:2],
            **{"encoders": arguments[2], **SMALL, **change},
            cache=tmp_path / "cache",
        )
        for change in changes
    ]
    assert not images_run
    assert len({tuple(result.episodes["hard"]["tiny:avg"]) for result in results}) == len(changes)


def test_the_vocabulary_never_sees_a_query(evaluate, hard_task, tiny_backbone, monkeypatch):
    fit, vocabularies = extract.fit_vocabulary, []

    def recording(*arguments):
        vocabularies.append(fit(*arguments))
        return vocabularies[-1]

    monkeypatch.setattr(extract, "fit_vocabulary", recording)
    evaluate(hard_task, tiny_backbone, "super", **SMALL)
    for image in hard_task.glob("test/*/[0-3].png"):
        image.unlink()
    evaluate(hard_task, tiny_backbone, "super", **SMALL)
    assert vocabularies[0].means.equal(vocabularies[1].means)


def test_defaults_shrink_to_the_task_and_say_so(evaluate, make_task, tiny_backbone):
    with pytest.warns(UserWarning, match="no test image: blue; .* 2-way.*; queries are 5"):
        result = evaluate(make_task(mislabelled=1), tiny_backbone, episodes=10)
    sizes = result.details["tasks"]["colours"]["episodes"]
    assert sizes == {"count": 10, "ways": 2, "shots": 1, "queries": 5}
    assert 80 <= result.scores.iat[0, 0] <= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": 4}, "hard: 4-way episodes need 4 classes, got 3"),
        ({"shots": 9}, "hard: the class 'blue' has 8 image.* shots"),
        ({"queries": 9}, "hard: the class 'blue' has 8 image.* queries"),
        ({"probe": "logistic"}, "for episodes: expected one of prototype, knn, svm"),
        ({"episodes": 1}, "episodes must be at least 2"),
        ({"episodes": None}, "give the number of episodes"),
    ],
)
def test_impossible_episodes_stop_before_any_model(
    evaluate, hard_task, tiny_backbone, images_run, options, message
):
    with pytest.raises(ValueError, match=message):
        evaluate(hard_task, tiny_backbone, **SMALL | options)
    assert not images_run


def test_a_multilabel_task_is_refused(evaluate, tmp_path):
    rows = np.random.default_rng(0).random((20, 3), np.float32)
    save_file({"labels": (rows > 0.4).astype(int), "x": rows}, tmp_path / "tags.safetensors")
    with pytest.raises(ValueError, match="tags is multi-label"):
        evaluate(tmp_path / "tags.safetensors", episodes=10)


def test_results_with_no_word_on_episodes_still_open(evaluate, make_task, tiny_backbone, tmp_path):
    task, summary = make_task(), tmp_path / "out/results.json"
    evaluate(task, tiny_backbone, out=summary.parent)
    saved = json.loads(summary.read_bytes())
    for name in ("episodes", "ways", "queries"):
        del saved["settings"][name]
    summary.write_text(json.dumps(saved))
    predictor = load_predictor(summary, "colours", network=tiny_backbone)
    assert predictor.predict([task / "test/red/0.png"]) == ["red"]
