"""The lines that `univfast evaluate` ends with."""

import json
import shlex

import numpy as np
import pytest

from univfast.cli.tables import print_evaluation
from univfast.evaluation.report.wording import duration


def next_words(output):
    return shlex.split(output.rpartition("\nNext")[2].splitlines()[0])


@pytest.mark.parametrize("name", ["my task", "-task"])
def test_the_next_command_runs(univfast, make_task, tmp_path, name):
    task, out = make_task(name, mislabelled=1), tmp_path / "my results"
    status, output, _ = univfast(
        "evaluate", task, "--model=color", "--encoder=fisher", "--out", out
    )
    summary = json.loads((out / "results.json").read_bytes())
    score, (low, high) = (
        own["color:fisher"][name] for own in (summary["scores"], summary["intervals"]["scores"])
    )
    assert status == 0
    assert f"{score:.1f}% balanced accuracy (95% interval {low:.1f} to {high:.1f})" in output
    assert "mNRG" not in output
    assert "export" not in output  # It would refuse `color`.
    _, *command, placeholder = next_words(output)
    assert placeholder == "IMAGE..."
    assert univfast(*command, task / "test/green/0.png")[1].split()[-1] == "green"


def test_episodes_lead_to_a_classifier(univfast, hard_task, tmp_path):
    options = "--model=color", "--episodes=10", "--out", tmp_path / "out"
    output = univfast("evaluate", hard_task, *options)[1]
    assert "3-way accuracy (95% interval" in output
    assert not (tmp_path / "out/predictions.csv").exists()
    assert univfast(*next_words(output)[1:], "--out", tmp_path / "out")[0] == 0
    assert (tmp_path / "out/predictions.csv").exists()


def test_the_fastest_is_chosen_among_those_within_noise(evaluate, ready_task, capsys):
    generator, labels = np.random.default_rng(0), np.arange(300) % 3
    best = generator.normal(2 * np.eye(3)[labels])
    noise = generator.normal(size=best.shape)
    task = ready_task(labels=labels, a=best, b=best.copy(), c=best.copy(), poor=noise)
    result = evaluate(task)
    assert result.fastest_within_noise is None
    for name, seconds in {"a": 0.2, "b": 0.1, "c": 0.0123, "poor": 0.001}.items():
        result.details["models"][f"features/{name}"][0]["seconds_per_image"] = seconds
    assert (result.best, result.fastest_within_noise) == ("features/a:avg", "features/c:avg")
    print_evaluation(result, None)
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert first.split()[:2] == ["Fastest", "features/c:avg,"]
    assert second.endswith("12 ms an image")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.00004, "0.04 ms"), (0.1234, "120 ms"), (2.46, "2.5 s"), (1234, "1,200 s")],
)
def test_times_have_two_figures(seconds, text):
    assert duration(seconds) == text
