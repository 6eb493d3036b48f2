import base64
import html
import io
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from univfast.evaluation.report.charts import Axis

MARKUP = "\"><script>alert('é')<{{ 7 * 7 }}"


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def test_names_stay_text_and_nothing_is_fetched(evaluate, make_task, tiny_backbone, tmp_path):
    task = make_task(MARKUP, mislabelled=2)
    for split in ("train", "test"):
        (task / split / "red").rename(task / split / f"red{MARKUP}")
    evaluate(task, {MARKUP: tiny_backbone}, ["avg", "spm"], out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert f"red{MARKUP} taken for blue" in words(page)
    assert set(re.findall(r'(?:src="|href="|url\()(#|\w*)', page)) == {"data", "#"}


def test_names_are_no_formulas_in_the_tables(evaluate, make_task, tiny_backbone, tmp_path):
    task = make_task("@task", mislabelled=2)
    for split in ("train", "test"):
        (task / split / "red").rename(task / split / "=1+1")
    result = evaluate(task, tiny_backbone, out=tmp_path / "out")
    rows = pd.read_csv(tmp_path / "out/predictions.csv")
    assert sorted(rows.image) == sorted(map(str, task.glob("test/*/*")))
    assert (set(rows.task), set(rows.label)) == ({"'@task"}, {"'=1+1", "green"})
    assert list(rows.predicted[:5]) == ["blue"] * 2 + ["'=1+1"] * 3
    assert set(result.predictions.label) == {"=1+1", "green"}


def test_what_was_left_out_is_named_with_the_reason(evaluate, hard_task, tiny_backbone):
    trained, copy = hard_task / "train/red/0.png", hard_task / "test/red/copy.png"
    for file in copy, hard_task / "train/loose.png":
        file.write_bytes(trained.read_bytes())
    for file in hard_task.glob("test/green/*"):
        file.unlink()
    (hard_task / "test/green").rmdir()
    with pytest.warns(UserWarning, match="no class folder|copy a training image"):
        text = words(evaluate(hard_task, tiny_backbone).report)
    assert f"1 test image, each a copy of a training image {copy} goes with {trained}" in text
    assert f"ignoring 1 image(s) in no class folder, such as {hard_task}/train/loose.png" in text
    assert "Not scored, for want of a test image: green." in text


def test_the_experts_weights_are_shown_by_part(evaluate, hard_task, tiny_backbone):
    result = evaluate(hard_task, [(tiny_backbone, "color")], ["avg", "fused"])
    experts = result.details["probes"]["tiny+color:fused"]["hard"]["experts"]
    tables = re.findall(r'<table class="heat experts">.*?</table>', result.report, re.DOTALL)
    assert len(tables) == 2
    cells = re.findall(r'<td class="gain"[^>]*>(\d*)<', "".join(tables))
    assert sorted(int(cell or 0) for cell in cells) == sorted(
        round(100 * e["weight"]) for e in experts
    )


def test_noise_is_not_recommended(evaluate, ready_task):
    rows = np.random.default_rng(0).normal(size=(200, 5))
    text = words(evaluate(ready_task(labels=np.arange(200) % 4, x=rows)).report)
    assert "Nothing clearly beats guessing" in text
    assert "Guessing would score 25.0%" in text
    assert "mNRG is" not in text


def test_one_image_a_class_still_gets_a_report(evaluate, hard_task, tiny_backbone):
    text = words(evaluate(hard_task, tiny_backbone, shots=1).report)
    assert "too few training images to check the labels" in text
    assert "too few to halve" in text


def test_confusions_show_the_planted_mistakes(evaluate, make_task, tiny_backbone):
    task = make_task(mislabelled=2)
    (confusion,) = evaluate(task, tiny_backbone).confusions["colours"]
    assert (confusion.truth, confusion.prediction) == ("red", "blue")
    assert (confusion.count, confusion.out_of) == (2, 5)
    assert set(confusion.examples) == {str(task / f"test/red/{index}.png") for index in (0, 1)}
    for path, jpeg in confusion.examples.items():
        shown = Image.open(io.BytesIO(base64.b64decode(jpeg)))
        np.testing.assert_allclose(
            np.mean(shown, (0, 1)), np.mean(Image.open(path), (0, 1)), atol=3
        )


@pytest.mark.parametrize("suffix", ["jpg", "webp", "tif", "bmp", "gif", "ppm", "jp2", "avif"])
def test_a_task_in_any_format_gets_its_thumbnails(evaluate, hard_task, tiny_backbone, suffix):
    for path in list(hard_task.glob("test/*/*.png")):
        Image.open(path).save(path.with_suffix(f".{suffix}"))
        path.unlink()
    assert evaluate(hard_task, tiny_backbone).confusions["hard"][0].examples


@pytest.mark.parametrize("option", ["--probe=knn", "--encoder=fused"])
def test_the_reports_command_repeats_the_run(
    univfast, hard_task, checkpoint_model, tmp_path, monkeypatch, option
):
    monkeypatch.chdir(tmp_path)
    options = option, "--shots=3", "--seed=4", "--encoder=spm", "--encoder=cbs", "--no-cache"
    univfast("evaluate", hard_task, "--model", checkpoint_model, *options, "--out=first")
    assert not (tmp_path / ".cache").exists()
    page = (tmp_path / "first/report.html").read_text("utf-8")
    command = html.unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1])
    assert univfast(*shlex.split(command.replace("\\\n", ""))[1:])[0] == 0
    first, again = (
        json.loads((tmp_path / o / "results.json").read_bytes()) for o in ("first", "results")
    )
    for summary in first, again:
        del summary["models"][checkpoint_model][0]["seconds_per_image"]  # Each run measured it.
    assert first == again


@given(st.lists(st.floats(1e-6, 1e6), min_size=1), st.sampled_from([Axis.linear, Axis.log]))
def test_an_axis_holds_all_its_values(values, make):
    axis = make(values)
    assert all(axis(value) == pytest.approx(50, abs=50) for value in values)
