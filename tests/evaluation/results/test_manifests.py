import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from PIL import Image

from univfast.data import Split, Task, load_task
from univfast.evaluation.results.manifests import format_manifest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def table(hard_task):
    """With no split, a few copies, and patients in no order."""
    files = sorted(hard_task.glob("*/*/*.png"))
    for file in files[:30:6]:
        files.append(file.with_name(f"copy-{file.name}"))
        files[-1].write_bytes(file.read_bytes())
    patients = np.random.default_rng(0).integers(30, size=len(files))
    return pd.DataFrame({"image": files, "label": [f.parent.name for f in files], "case": patients})


def plain(table):
    return table.drop(columns="case")[:48]


def with_copies(table):
    return table.drop(columns="case")


def with_patients(table):
    return table.rename(columns={"case": "patient"})


def with_blanks(table):
    """Once the tested patients' blanks are left out, two training patients share one."""
    blanks = [table.image[0].with_name(f"blank{index}.png") for index in range(3)]
    for blank in blanks:
        Image.new("RGB", (24, 20)).save(blank)
    more = pd.DataFrame({"image": blanks, "label": "red", "case": [0, 5, 9]})
    return with_patients(pd.concat([table[:48].assign(case=np.arange(48) // 2), more]))


def with_tags(table):
    tags = [label + ";dark" * (row % 3 == 0) for row, label in enumerate(table.label)]
    return with_patients(table).drop(columns="label").assign(labels=tags)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (plain, {}),
        (with_copies, {"seed": 3}),
        (with_patients, {}),
        (with_patients, {"shots": 4}),
        (with_patients, {"episodes": 20, "ways": 2}),
        *((with_blanks, {"seed": seed}) for seed in range(3)),
        (with_tags, {}),
    ],
)
def test_a_drawn_split_given_again_is_the_same_task(
    evaluate, table, tiny_backbone, tmp_path, form, options
):
    form(table).to_csv(tmp_path / "my.task.csv", index=False)
    first = evaluate(tmp_path / "my.task.csv", tiny_backbone, out=tmp_path / "out", **options)
    facts = first.details["tasks"]["my.task"]
    options = {name: value for name, value in options.items() if name != "shots"}
    again = evaluate(tmp_path / "out" / facts["manifest"], tiny_backbone, **options)
    assert again.details["tasks"]["my.task"]["digest"] == facts["digest"]  # Pixels, labels, groups.
    assert again.details["diagnoses"] == first.details["diagnoses"]
    pd.testing.assert_frame_equal(again.scores, first.scores)
    pd.testing.assert_frame_equal(again.intervals.scores.low, first.intervals.scores.low)


def test_a_manifest_finds_its_folder_after_a_move(evaluate, hard_task, tiny_backbone, tmp_path):
    photos = (hard_task / "train").rename(tmp_path / "photos")
    for _ in range(2):  # The results' own tables do not make the folder another task.
        first = evaluate(photos, tiny_backbone, out=photos / "results")
    moved = photos.rename(hard_task / "photos")
    again = evaluate(moved / "results/splits/photos.csv", tiny_backbone, images=moved)
    assert again.details["tasks"]["photos"]["digest"] == first.details["tasks"]["photos"]["digest"]


def test_a_manifest_outlives_the_results_that_are_made_from_it(
    evaluate, table, hard_task, tiny_backbone, tmp_path
):
    source, out = tmp_path / "photos.csv", tmp_path / "out"
    plain(table).to_csv(source, index=False)
    evaluate(source, tiny_backbone, out=out)
    manifest = out / "splits/photos.csv"
    assert list(pd.read_csv(manifest)) == ["image", "label", "split"]
    for _ in range(2):
        evaluate(manifest, tiny_backbone, out=out)
    evaluate(source, tiny_backbone, out=out, seed=1)
    (out / "splits/kept.csv").write_bytes(manifest.read_bytes())
    evaluate(hard_task, tiny_backbone, out=out)
    assert [file.name for file in (out / "splits").iterdir()] == ["kept.csv"]


def test_a_corrected_manifest_is_used_and_never_replaced(
    evaluate, table, tiny_backbone, images_run, tmp_path
):
    source, out = tmp_path / "photos.csv", tmp_path / "out"
    plain(table).to_csv(source, index=False)
    evaluate(source, tiny_backbone, out=out)
    manifest = out / "splits/photos.csv"
    corrected = manifest.read_bytes().replace(b",red,", b",blue,", 1)
    manifest.write_bytes(corrected)
    evaluate(manifest, tiny_backbone, out=out)
    images_run.clear()
    with pytest.raises(FileExistsError, match=r"photos\.csv is not as an evaluation wrote it"):
        evaluate(source, tiny_backbone, out=out)
    assert (manifest.read_bytes(), images_run) == (corrected, [])


def test_what_has_no_files_says_why_it_has_no_manifest(
    evaluate, table, ready_task, tiny_backbone, tmp_path
):
    rows = plain(table)
    rows.to_csv(tmp_path / "listed.csv", index=False)
    rows.assign(image=rows.image.map(Path.read_bytes)).to_parquet(tmp_path / "inside.parquet")
    features = ready_task(labels=np.arange(20) % 2, x=np.random.default_rng(0).random((20, 3)))
    for task, model, reason in [
        (tmp_path / "inside.parquet", tiny_backbone, "its images are not files of their own"),
        (features, None, "ready features have no files to list"),
        (replace(load_task(tmp_path / "listed.csv"), name="../up"), tiny_backbone, "no file can"),
    ]:
        result = evaluate(task, model, out=tmp_path / "out")
        (facts,) = json.loads((tmp_path / "out/results.json").read_bytes())["tasks"].values()
        assert (facts["manifest"], facts["no_manifest"][: len(reason)]) == (None, reason)
        assert f"no manifest, since {reason}" in result.report
        assert not (tmp_path / "out/splits").exists()
        assert result.predictions.image.nunique() == facts["test_images"]


WORDS = st.sampled_from(["red", "car", "red car", "1", "1.0", "-1", "NA", "a;b", "[x]", "=1", "é'"])


@given(st.sets(WORDS | st.text("ab ,;\"'=-01.", min_size=1), min_size=2, max_size=6), st.booleans())
@example({"red", "car", "red car"}, False)
@example({"1", "1.0"}, False)
@example({"-1", "+1"}, False)
def test_any_class_names_come_back_and_no_cell_is_a_formula(tmp_path, names, multilabel):
    classes = tuple(sorted(names))
    assume(all(name == name.strip() and name.strip(" .-") for name in classes))
    labels = np.arange(4 * len(classes)) % len(classes)
    if multilabel:
        labels = np.eye(len(classes), dtype=np.int64)[labels]
        labels[0], labels[-1] = 1, 0
    paths = [str(tmp_path / f'{row}, "a".png') for row in range(len(labels))]
    train, test = (Split((), own) for own in np.split(labels, 2))
    manifest = tmp_path / "task.csv"
    manifest.write_bytes(format_manifest(Task("task", "", classes, train, test), paths))

    read = load_task(manifest)
    assert read.classes == classes
    assert list(map(str, read.train.images + read.test.images)) == paths
    np.testing.assert_array_equal(np.r_[read.train.labels, read.test.labels], labels)
    with manifest.open(newline="", encoding="utf-8") as file:
        assert not [
            cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-"))
        ]
