import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

from univfast.evaluation.encoders import ENCODERS
from univfast.evaluation.plan import downloads, models
from univfast.features import Backbone


def test_evaluate_writes_scores_that_score_reads_back(
    univfast, make_task, local_torchvision_model, tmp_path
):
    task, out = make_task("[bold]@home", mislabelled=2), tmp_path / "out"
    encoders = [f"--encoder={name}" for name in ENCODERS]
    status, table, progress = univfast(
        "evaluate", task, "--model", local_torchvision_model, *encoders, "--out", out
    )
    assert status == 0
    assert "[bold]@home" in table
    assert "[bold]@home: 22 images" in progress
    record = json.loads((out / "results.json").read_bytes())
    assert record["scores"] == {
        f"{local_torchvision_model}:{name}": {"[bold]@home": 80} for name in ENCODERS
    }

    _, text, _ = univfast("score", out / "scores.csv", "--reference", record["reference"], "--json")
    assert json.loads(text) == record["metrics"]


def test_score_prints_a_ranking_with_whole_names_and_a_one_line_note(univfast, tmp_path):
    name = ":smile:[red]" + "long" * 40
    (tmp_path / "t.csv").write_text(f"model,easy,hard\nbase,100,60\n{name},100,80\n")
    status, table, notes = univfast(
        "score", tmp_path / "t.csv", "--reference=base", "--vdc-factor=1"
    )
    assert status == 0
    assert [line.split() for line in table.splitlines()[-2:]] == [
        [name, "90.0", "10.0", "250.0", "3.5", "50.0", "50.0"],
        ["base", "80.0", "0.0", "0.0", "2.5", "0.0", "0.0"],
    ]
    (note,) = notes.splitlines()
    assert note.startswith("univfast: note: ")
    assert note.endswith("easy")


def test_score_takes_tasks_on_which_lower_is_better(univfast, tmp_path):
    (tmp_path / "t.csv").write_text("model, accuracy, error\nbase ,0.6,0.4\nnew,0.7,0.1\n")
    command = "score", tmp_path / "t.csv", "--reference=base", "--best=1", "--json"
    metrics = json.loads(univfast(*command, "--lower-is-better=error")[1])["new"]
    assert (metrics["Avg"], metrics["BC"]) == (None, 4)
    assert metrics["aNRG"] == pytest.approx((25 + 75) / 2)
    assert "'eror' is not one of the tasks" in univfast(*command, "--lower-is-better=eror")[2]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("evaluate nowhere --model timm/resnet18 --out out", "nowhere"),
        ("evaluate colours --model timm/resnet19 --out out", "timm/resnet19"),
        ("evaluate colours --model timm/resnet18 --encoder max --out out", "max"),
        ("evaluate colours --model facebook/dinov2-small", "hf/facebook/dinov2-small"),
        ("evaluate ready.safetensors", "--out"),
        ("evaluate colours --model timm/resnet18=gone.pth --out out", "gone.pth"),
        ("predict colours colours colours", "results.json"),
        ("score absent.csv --reference a", "error: absent.csv: No such file"),
        ("score colours/test/red/0.png --reference a", "0.png"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(
    univfast, make_task, monkeypatch, tmp_path, command, named
):
    monkeypatch.chdir(make_task().parent)
    status, output, errors = univfast(*command.split())
    (line,) = errors.splitlines()
    assert (status, output) == (1, "")
    assert line.startswith("univfast: error: ")
    assert named in line
    assert not (tmp_path / "out").exists()


def test_demo_learns_its_tasks(univfast, tiny_backbone, monkeypatch, tmp_path):
    pixels = Backbone("pixels", torch.nn.Flatten(), tiny_backbone.preprocessing)
    monkeypatch.setattr(models, "load_backbone", lambda _: pixels)
    monkeypatch.setattr(models, "weight_files", lambda *_: [])
    monkeypatch.setattr(downloads, "bytes_to_fetch", lambda *_: 0)
    status, table, _ = univfast("demo", "--out", tmp_path)
    assert status == 0
    assert "textures" in table
    scores = json.loads((tmp_path / "results.json").read_bytes())["scores"]
    assert {pair.rpartition(":")[2] for pair in scores} == {"avg", "fused"}
    assert all(own["digits"] > 80 for own in scores.values())


def test_info_shows_the_threads_in_use(univfast):
    facts = json.loads(univfast("info", "--json")[1])
    assert facts["threads"] == torch.get_num_threads()
    assert ["threads", str(facts["threads"])] in map(str.split, univfast("info")[1].splitlines())


def test_help_names_every_encoder_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "univfast", "evaluate", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in finished.stdout for name in ENCODERS)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "univfast.cli" in imported
    assert imported.isdisjoint(
        {"torch", "timm", "sklearn", "pandas", "numpy", "importlib.metadata"}
    )


def test_version_is_the_packages(univfast, capsys):
    with pytest.raises(SystemExit, match="0"):
        univfast("--version")
    assert capsys.readouterr().out.strip() == version("univfast")
