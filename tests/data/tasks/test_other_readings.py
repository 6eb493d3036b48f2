"""A table that can be read in another way is read rightly, or says so."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from univfast.data import load_task
from univfast.data.tasks.groups import group_names

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = np.arange(120)
UNITS = ROWS // 4
LABELS = UNITS % 3
HELD = ROWS >= 84
AGES = np.random.default_rng(0).integers(18, 60, 120)


def table(folder, name="t.csv", rows=slice(None), **columns):
    frame = pd.DataFrame({"image": [f"{row}.png" for row in ROWS], "label": LABELS} | columns)
    frame = frame.dropna(axis=1, how="all")[rows]
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / frame.image.iloc[0]).touch()
    getattr(frame, f"to_{name.partition('.')[2]}")(folder / name, index=False)
    return folder / name


def rows(split):
    return sorted(int(image.stem) for image in split.images)


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def ready(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


@pytest.mark.parametrize("column", ["groups", "Patient No.", "patient_name", "subject_num"])
def test_other_spellings_of_a_group_are_the_group(tmp_path, column):
    task = load_task(table(tmp_path, **{column: UNITS}))
    assert set(UNITS[rows(task.train)]).isdisjoint(UNITS[rows(task.test)])


def test_a_patients_name_gives_way_to_their_id(tmp_path):
    path = table(tmp_path, patient_name=UNITS // 2, patient_id=UNITS, study_id=ROWS % 7)
    assert load_task(path).group_column.name == "patient_id"


@pytest.mark.parametrize("column", ["lesion_id", "Case", "slideID", "StudyInstanceUID"])
def test_a_unit_on_both_sides_stops_the_run(tmp_path, column):
    path = table(tmp_path, **{column: UNITS})
    with pytest.raises(ValueError, match=f"--group {column}.*--group none"):
        load_task(path)
    task = load_task(path, group=column)
    assert set(UNITS[rows(task.train)]).isdisjoint(UNITS[rows(task.test)])
    assert load_task(path, group="none").train.groups is None


def test_any_other_id_on_both_sides_gets_a_note(tmp_path):
    with pytest.warns(UserWarning, match="--group farm_id.*--group none"):
        load_task(table(tmp_path, farm_id=UNITS))


@pytest.mark.parametrize(
    "columns",
    [
        {"case_id": ROWS, "class_id": LABELS + 7, "series": LABELS, "case": ROWS % 2},
        {"lesion_id": UNITS, "split": np.where(HELD, "test", "train")},
        {"lesion_id": np.where(ROWS % 2, "unknown", ROWS.astype(str))},
    ],
)
def test_ids_that_cannot_leak_are_left_alone(tmp_path, columns):
    assert load_task(table(tmp_path, **columns)).group_column is None


@pytest.mark.parametrize("nobody", ["unknown", "N/A", "-", "None", -1, "-1.0"])
def test_a_placeholder_is_no_patient(tmp_path, nobody):
    task = load_task(table(tmp_path, patient_id=[u if u < 10 else nobody for u in UNITS]))
    assert len({*task.train.groups, *task.test.groups}) == 10 + 80


@given(st.lists(st.integers(0, 9), min_size=1))
def test_placeholders_do_not_change_how_groups_are_spelt(numbers):
    names = group_names([*numbers, "unknown", *(f"{number}.0" for number in numbers)])
    assert names == [*map(str, numbers), "", *map(str, numbers)]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("subset", np.where(HELD, "val", "train")),
        ("group", np.where(HELD, "test", "train")),
        ("Usage", np.where(HELD, np.where(ROWS % 2, "PublicTest", "PrivateTest"), "Training")),
        ("is_valid", HELD),
        ("is_test", HELD * 1),
        ("is_training_image", ~HELD),
    ],
)
def test_a_split_is_known_by_its_values(tmp_path, name, column, cells):
    with pytest.warns(UserWarning, match=f"taking the column '{column}' as the split"):
        task = load_task(table(tmp_path, name, **{column: cells}))
    assert rows(task.test) == ROWS[HELD].tolist()
    assert task.group_column is None


def test_a_split_is_not_guessed_against_the_evidence(tmp_path):
    sides = np.where(HELD, "test", "train")
    assert load_task(table(tmp_path, label=sides, is_valid=ROWS > 5, by="train")).split_seed == 0
    for columns in ({"a": sides, "b": sides[::-1]}, {"a": np.where(ROWS, sides, "extra")}):
        with pytest.warns(UserWarning, match="ignoring the splits in a"):
            assert load_task(table(tmp_path, **columns)).split_seed == 0
    (tmp_path / "t.csv").unlink()
    for name, own in (("train.csv", ~HELD), ("test.csv", HELD)):
        table(tmp_path, name, own, origin=np.where(ROWS % 2, "test", "train"))
    assert rows(load_task(tmp_path).test) == ROWS[HELD].tolist()


def test_metadata_that_lists_some_images_says_so(tmp_path):
    touch(tmp_path, names := [f"{LABELS[row]}/{row}.png" for row in ROWS])
    with pytest.warns(UserWarning, match="only the 60 of 120 images"):
        task = load_task(table(tmp_path, "metadata.csv", slice(60), image=names).parent)
    assert len(task.train) + len(task.test) == 60


def test_a_second_label_column_is_named_unless_it_agrees(tmp_path):
    with pytest.warns(UserWarning, match="from 'category'.*--label target"):
        task = load_task(table(tmp_path, label=None, category=ROWS % 2, target=LABELS))
    assert task.classes == ("0", "1")
    assert len(load_task(table(tmp_path, category=LABELS + 5)).classes) == 3


def test_columns_of_0_and_1_name_their_other_reading(tmp_path):
    hot = dict(zip(["car", "tree", "road"], np.eye(3, dtype=int)[LABELS].T, strict=True))
    with pytest.warns(UserWarning, match="--label 'car,tree,road,target'"):
        assert not load_task(table(tmp_path, label=None, **hot, target=ROWS % 2)).multilabel
    with pytest.warns(UserWarning, match="the classes are the columns car, tree, road, cloudy"):
        assert load_task(table(tmp_path, label=None, **hot, cloudy=ROWS % 2)).multilabel


def test_whole_measurements_are_no_classes_unless_picked(tmp_path):
    path = table(tmp_path, label=AGES * 1.0, age=AGES)
    with pytest.raises(ValueError, match="look like measurements"):
        load_task(path)
    assert len(load_task(path, label="label").classes) == len(set(AGES))
    with pytest.warns(UserWarning, match="if they are measurements"):
        load_task(path, label="age")
    with pytest.warns(UserWarning, match="if they are measurements"):
        load_task(table(tmp_path, label=AGES))
    with pytest.raises(ValueError, match="look like measurements"):
        load_task(ready(tmp_path, labels=AGES * 1.0, net=np.c_[ROWS]))


@pytest.mark.parametrize("cells", [np.unique_inverse(AGES)[1] + n for n in (0, 1)] + [UNITS * 37])
def test_numbered_classes_may_be_written_as_floats(tmp_path, cells):
    assert len(load_task(table(tmp_path, label=cells * 1.0)).classes) == len(set(cells))


def test_dummy_test_labels_give_way_to_validation(tmp_path):
    split = np.repeat(["train", "val", "test"], 40)
    labels = np.where(split == "test", 0, LABELS)
    path = table(tmp_path, label=labels, split=split)
    for role in set(split):
        own = split == role
        ready(tmp_path, **{f"{role}_labels": labels[own], f"{role}_net": np.c_[ROWS[own]]})
    for source in (path, tmp_path):
        with pytest.warns(UserWarning, match="testing on its val split"):
            assert load_task(source).test.labels.tolist() == LABELS[40:80].tolist()
    (tmp_path / "val_labels.npy").unlink()
    for source in (table(tmp_path, rows=split != "val", label=labels, split=split), tmp_path):
        with pytest.warns(UserWarning, match="every test label .* is '0'"):
            load_task(source)


def test_parentheses_list_classes_only_in_a_plural_column(tmp_path):
    cells = np.array(["(2, 5)", "(2, 6)", "(5, 6)"])[LABELS]
    assert load_task(table(tmp_path, label=cells)).classes == ("(2, 5)", "(2, 6)", "(5, 6)")
    assert load_task(table(tmp_path, label=None, labels=cells)).classes == ("2", "5", "6")


def test_a_competitions_labels_lie_beside_its_flat_folders(tmp_path):
    touch(tmp_path, ["test/0.jpg", "sample_submission.csv", *(f"train/{r}.jpg" for r in ROWS)])
    pd.DataFrame({"id": ROWS, "breed": LABELS}).to_csv(tmp_path / "labels.csv")
    for images in (None, tmp_path / "train"):
        task = load_task(tmp_path, label="breed", images=images)
        assert {*task.train.images, *task.test.images} == set((tmp_path / "train").iterdir())
    touch(tmp_path, ["breeds.csv"])
    with pytest.raises(ValueError, match=r"breeds\.csv, labels\.csv: name the one"):
        load_task(tmp_path)


def test_a_class_named_train_is_no_competition(tmp_path):
    touch(tmp_path, ["notes.csv", *(f"{c}/{row}.png" for c in ("car", "train") for row in ROWS)])
    assert load_task(tmp_path).classes == ("car", "train")


def test_ready_features_know_a_group_by_its_name(tmp_path):
    task = load_task(ready(tmp_path, labels=LABELS, video=np.c_[UNITS], patient_id=UNITS))
    assert set(task.train.features["video"].flat).isdisjoint(task.test.features["video"].flat)
    assert list(load_task(tmp_path, group="none").train.features) == ["video"]
    with pytest.raises(ValueError, match=r"lesion_id .* --group"):
        load_task(ready(tmp_path, lesion_id=UNITS))
    with pytest.raises(ValueError, match=r"\.astype\(str\)"):
        load_task(ready(tmp_path, labels=LABELS.astype(str).astype(object)))


def test_a_table_of_other_columns_is_no_part_of_train(tmp_path):
    table(tmp_path, "train.csv")
    table(tmp_path, "train_boxes.csv", width=3)
    with pytest.warns(UserWarning, match="ignoring train_boxes"):
        task = load_task(tmp_path)
    assert len(task.train) + len(task.test) == len(ROWS)
