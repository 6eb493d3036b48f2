import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import univfast as uf
from univfast.evaluation.results import load_results


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("beside_results", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", b'{"format_version": 1, "accuracy": 0.9}'),
        ("results.json", b"[1, 2]"),
        ("results.json", b"\xff not JSON"),
        ("scores.csv", b"student,grade\nAda,A\n"),
        ("scores.csv", b"model,colours\r\nmine:avg,91.5\r\n"),
        ("predictions.csv", b"task,image,label,predicted,confidence\r\na,b,c,d,0.5000\r\n"),
        ("doubtful_labels.csv", b"image,checked\n"),
        ("report.html", b"<title>My thesis</title>"),
    ],
)
def test_someone_elses_file_is_refused_before_any_work(
    evaluate, make_task, tiny_backbone, images_run, tmp_path, name, content, beside_results
):
    task, out = make_task(mislabelled=1), tmp_path / "out"
    out.mkdir()
    result = evaluate(task, tiny_backbone, out=out if beside_results else None)
    (out / name).write_bytes(content)
    before = contents(out)
    images_run.clear()
    with pytest.raises(FileExistsError, match=f"{name} is not as an evaluation wrote it"):
        evaluate(task, tiny_backbone, out=out)
    with pytest.raises(FileExistsError, match=name):
        result.save(out)
    assert (contents(out), images_run) == (before, [])


def test_tables_are_recognised_wherever_a_run_was_killed(
    evaluate, make_task, hard_task, tiny_backbone, tmp_path
):
    earlier, later = evaluate(make_task(), tiny_backbone), evaluate(hard_task, tiny_backbone)
    later.save(tmp_path / "later")
    earlier.save(out := tmp_path / "out")
    order = ["report.html", "scores.csv", "predictions.csv", "doubtful_labels.csv"]
    for written in range(1, len(order) + 1):
        for name in order[:written]:
            shutil.copy(tmp_path / "later" / name, out)
        earlier.save(out)
        assert uf.load(out).predictions.equals(earlier.predictions)


def test_episodes_remove_only_the_predictions_that_an_evaluation_wrote(
    evaluate, hard_task, tiny_backbone, tmp_path
):
    evaluate(hard_task, tiny_backbone, out=(out := tmp_path / "out"))
    (out / "doubtful_labels.csv").write_text("checked by me")
    evaluate(hard_task, tiny_backbone, out=out, episodes=5, ways=3)
    assert sorted(file.name for file in out.glob("*.csv")) == ["doubtful_labels.csv", "scores.csv"]


def test_the_first_releases_results_are_replaced(evaluate, hard_task, tiny_backbone, tmp_path):
    released = Path(__file__).parents[2] / "released/a91f8ff/results/svm"
    evaluate(hard_task, tiny_backbone, out=shutil.copytree(released, tmp_path / "out"))
    assert len(list((tmp_path / "out/fitted").iterdir())) == 1


def test_the_demo_writes_nothing_beside_someone_elses_file(univfast, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    assert univfast("demo", "--out", tmp_path)[0] == 1
    assert list(contents(tmp_path)) == [tmp_path / "scores.csv"]


@pytest.mark.parametrize("lost", [None, "results.json", "report.html", "scores.csv"])
def test_earlier_results_are_replaced_and_other_files_stay(
    evaluate, make_task, tiny_backbone, tmp_path, lost
):
    task, out = make_task("<a & b>", mislabelled=1), tmp_path / "out"
    evaluate(task, tiny_backbone, "spm", out=out)
    mine = [out / "notes.txt", out / "fitted" / f"{'a' * 32}.safetensors"]
    for path in mine:
        path.write_text("mine")
    if lost:
        (out / lost).unlink()
    evaluate(task, tiny_backbone, out=out)
    assert list(load_results(out).scores.index) == ["tiny:avg"]
    assert [path.read_text() for path in mine] == ["mine", "mine"]


@pytest.mark.parametrize("options", [{}, {"reference": "tiny:spm"}, {"episodes": 5, "ways": 3}])
def test_saved_results_open_whole_and_save_the_same_again(
    evaluate, hard_task, tiny_backbone, tmp_path, options
):
    result = evaluate(hard_task, tiny_backbone, ["avg", "spm"], out=tmp_path / "out", **options)
    loaded = uf.load(tmp_path / "out")
    pd.testing.assert_frame_equal(loaded.metrics, result.metrics)
    pd.testing.assert_frame_equal(loaded.intervals.gaps.low, result.intervals.gaps.low)
    assert loaded.details == json.loads(json.dumps(result.details))
    loaded.save(tmp_path / "again")
    first, again = (sorted(contents(tmp_path / out).values()) for out in ("out", "again"))
    assert first == again
