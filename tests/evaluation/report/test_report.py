import base64
import html
import io
import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from univfast.evaluation.report.charts import Axis

MARKUP = "\"><script>alert('é')<{{ 7 * 7 }}"


def test_names_stay_text_and_nothing_is_fetched(evaluate, make_task, tiny_backbone, tmp_path):
    task = make_task(MARKUP, mislabelled=2)
    for split in ("train", "test"):
        (task / split / "red").rename(task / split / f"red{MARKUP}")
    evaluate(task, {MARKUP: tiny_backbone}, ["avg", "spm"], out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert f"<b>red{MARKUP}</b> taken for <b>blue</b>" in html.unescape(page)
    assert set(re.findall(r'(?:src="|href="|url\()(\w*)', page)) == {"data"}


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


def test_the_reports_command_repeats_the_run(
    univfast, hard_task, checkpoint_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = "--probe=knn", "--shots=3", "--seed=4", "--encoder=spm", "--encoder=cbs", "--no-cache"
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
