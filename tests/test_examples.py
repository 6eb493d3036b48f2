"""The examples run, and their own checks of equal outputs hold, at small sizes."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "command",
    [
        "sparse_autoencoder.py --batch 32 --width 16 --latents 512 -k 8",
        "knn_classification.py --rows 2000 --queries 50 --width 64",
    ],
)
def test_example(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    assert "are equal" in capsys.readouterr().out
