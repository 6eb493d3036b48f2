"""The steps of `make gpu-check` go on past a failure, and keep their figures."""

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Step
from benchmarks.tables import read_table


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("Tesla T4", "t4"),
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA GeForce RTX 4090", "4090"),
    ],
)
def test_tables_are_named_for_the_card(card, name):
    assert gpu_check.short_name(card) == name


def test_later_steps_run_and_replace_only_their_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "RESULTS", tmp_path)
    monkeypatch.setattr(gpu_check, "LOG", tmp_path / "log")
    (tmp_path / "t4.csv").write_text("Op,Ratio\ntopk,1\ntopk,2\nrectify,3\n")
    (out := tmp_path / "out").mkdir()
    steps = [
        Step("rectify", "sh -c 'echo broken >&2; exit 3'", ""),
        Step("stuck", "sh -c 'sleep 600; true'"),
        Step("absent", "env no-such-sanitizer"),
        Step("topk", r"""sh -c 'printf "Op,Ratio\ntopk,9\n" > "$(echo $0 | cut -d= -f2)"'""", ""),
    ]
    rows = list(gpu_check.run_steps(steps, "t4", 1, out))
    outcomes = ["failed with 3", "timed out", "failed with 127", "passed"]
    assert [row["Outcome"] for row in rows] == outcomes
    assert (out / "t4.csv").read_text() == "Op,Ratio\ntopk,9\nrectify,3\n"
    assert read_table(out / "t4-checks.csv") == rows
    assert "\nbroken\n" in (out / "log").read_text()
