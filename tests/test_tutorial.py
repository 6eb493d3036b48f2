"""The first tutorial's commands run as they are written, on the networks that a reader gets."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from skimage.data import chelsea

import univfast as uf
from tests.test_docs import ROOT, tokens
from univfast import cli
from univfast.data.samples import write_sample_tasks

PAGE = ROOT / "docs/tutorials/choose-a-network.md"


@pytest.mark.timeout(900)
def test_three_commands_lead_from_a_folder_to_an_onnx_prediction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("univfast.common.locations.cache_home", lambda: tmp_path / "cache")
    write_sample_tasks(Path("samples"))
    for label in ("cat", "rocket"):
        shutil.copytree(f"samples/photos/train/{label}", f"photos/{label}")
    Image.fromarray(chelsea()[100:148, 140:200]).save("photo.jpg")

    blocks = list(tokens(PAGE, "fence"))
    (script,) = (block.content for block in blocks if "classify.py" in block.info)
    Path("classify.py").write_text(script)
    for library in ("univfast", "torch"):  # These come first on the script's path.
        Path(f"{library}.py").write_text("raise ImportError")
    evaluate, export, classify = (shlex.split(b.content) for b in blocks if b.info == "sh")
    assert (evaluate[0], export[0], classify[0]) == ("univfast", "univfast", "python")
    assert cli.main(evaluate[1:]) == cli.main(export[1:]) == 0
    label, confidence = subprocess.check_output([sys.executable, *classify[1:]], text=True).split()

    (expected,) = uf.load("univfast-results").predictor("photos").classify(["photo.jpg"])
    assert label == expected.label == "cat"
    assert float(confidence) == pytest.approx(expected.confidence, abs=0.03)  # For bfloat16.
