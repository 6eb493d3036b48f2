"""Labels give one task however pandas, NumPy, spreadsheets and competitions spell them."""

import itertools
import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from univfast.data import load_task
from univfast.data.tasks.cells import parse_list
from univfast.data.tasks.task import DIFFICULT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TAGS = ["haze", "road", "water"]
HOT = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1], [1, 0, 1]] * 2)
ONE_HOT = np.eye(3, dtype=int)[[0, 1, 2] * 4]
SPLIT = ["train"] * 6 + ["test"] * 6
FORMATS = ["csv", "jsonl", "parquet"]


def named(matrix, names=TAGS):
    return [[names[column] for column in np.flatnonzero(row)] for row in matrix]


def save(folder, kind, columns, split=SPLIT):
    frame = pd.DataFrame(columns | ({"split": split} if split else {}))
    frame.insert(0, "image", [f"{row}.png" for row in range(len(frame))])
    (folder / "0.png").touch()
    path = folder / f"t.{kind}"
    if kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{kind}")(path)  # With pandas' index.
    return path


def labels(task):
    """By row of the file: a name, or a list of names if the task is multi-label."""
    found = {}
    for split in (task.train, task.test):
        own = named(split.labels == 1, task.classes) if task.multilabel else split.labels
        for image, label in zip(split.images, own, strict=True):
            found[int(image.stem)] = label if task.multilabel else task.classes[label]
    return [found[row] for row in sorted(found)]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("dtype", [int, np.float32, bool])
@pytest.mark.parametrize("cell", [np.array, np.ndarray.tolist])
def test_vectors_of_0_and_1_mark_classes_by_place(tmp_path, kind, dtype, cell):
    task = load_task(save(tmp_path, kind, {"labels": list(map(cell, HOT.astype(dtype)))}))
    assert labels(task) == named(HOT, "012")
    task = load_task(save(tmp_path, kind, {"label": list(map(cell, ONE_HOT.astype(dtype)))}))
    assert labels(task) == list("012" * 4)


def test_fixed_size_lists_and_structs_are_vectors(tmp_path):
    table = pq.read_table(path := save(tmp_path, "parquet", {}))
    vectors = pa.array(HOT.tolist(), pa.list_(pa.int8(), 3))
    pq.write_table(table.append_column("label", vectors), path)
    assert labels(load_task(path)) == named(HOT, "012")
    structs = pa.array([dict(zip(TAGS, row, strict=True)) for row in HOT.tolist()])
    pq.write_table(table.append_column("label", structs), path)
    assert labels(load_task(path)) == named(HOT)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("names", [TAGS, range(3)])
@pytest.mark.parametrize(
    "cell",
    [list, np.array, lambda tags: str(tuple(tags)), lambda tags: str(list(np.array(tags)))]
    + [lambda tags, s=s: s.join(map(str, tags)) for s in (" ", ";", ", ", "|")],
)
def test_lists_of_classes(tmp_path, kind, names, cell):
    path = save(tmp_path, kind, {"labels": list(map(cell, named(HOT, names)))})
    assert labels(load_task(path)) == named(HOT, list(map(str, names)))


@given(st.lists(st.text(min_size=1).map(str.strip), max_size=30))
def test_printed_lists_of_any_names_read_back(names):
    assert parse_list(str(names)) == tuple(names)


def test_a_long_vector_is_read_though_numpy_wraps_it_and_refused_if_cut(tmp_path):
    vectors = list(np.tile(np.eye(60, dtype=int), (2, 1)))
    assert labels(load_task(save(tmp_path, "csv", {"label": vectors}, None)))[59] == "59"
    with pytest.raises(ValueError, match="cut short"):
        load_task(save(tmp_path, "csv", {"label": list(np.eye(12, 2000))}))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "spell",
    [(0, 1), (0.0, 1.0), (False, True), ("FALSE", "TRUE"), (None, 1), (-1, 1), ("0,0", "1,0")],
)
def test_one_column_for_each_class(tmp_path, kind, spell):
    for matrix, expected in ((HOT, named(HOT)), (ONE_HOT, TAGS * 4)):
        columns = {tag: [spell[v] for v in matrix[:, c]] for c, tag in enumerate(TAGS)}
        note = pytest.warns(UserWarning, match="the classes are the columns haze, road, water")
        with note if matrix is HOT else nullcontext():
            assert labels(load_task(save(tmp_path, kind, columns))) == expected


def test_dummy_columns_lose_their_prefix(tmp_path):
    columns = pd.get_dummies(pd.DataFrame({"label": TAGS * 4, "flash": [0, 1] * 6}))
    assert labels(load_task(save(tmp_path, "csv", dict(columns)))) == TAGS * 4


def test_chexperts_uncertain_findings_count_neither_way(tmp_path):
    columns = {"Edema": [1, None, -1, 0, 1, None] * 2, "Fracture": [None, 1, 1, None, 0, None] * 2}
    task = load_task(save(tmp_path, "csv", columns))
    assert task.test.labels.tolist() == [[1, 0], [0, 1], [DIFFICULT, 1], [0, 0], [1, 0], [0, 0]]


def test_flags_beside_another_likely_label_are_not_guessed(tmp_path):
    path = save(tmp_path, "csv", {"diagnosis": TAGS * 4, "male": HOT[:, 0], "smokes": HOT[:, 1]})
    with pytest.raises(ValueError, match=r"may be in diagnosis .*--label 'male,smokes'"):
        load_task(path)
    assert labels(load_task(path, label="Diagnosis")) == TAGS * 4
    assert labels(load_task(path, label="male,smokes")) == named(HOT[:, :2], ["male", "smokes"])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([0.0, 1.0], ["0", "1"]),
        (["1", "2.0", "1.0", "2"], ["1", "2", "1", "2"]),
        (["0.000000000000000000e+00", "1.000000000000000000e+00"], ["0", "1"]),
        (["0.00E+00", "1.00E+00"], ["0", "1"]),
        ([-1, 1], ["-1", "1"]),
        ([True, False], ["True", "False"]),
        (["True", "False", "TRUE", "false"], ["True", "False"] * 2),
        ([0, 0.5, 1], ["0", "0.5", "1"]),
        (["007", "7"], ["007", "7"]),
        (["(a)", "(b)"], ["(a)", "(b)"]),
        (["tench, Tinca tinca", "hen"], ["tench, Tinca tinca", "hen"]),
    ],
)
def test_single_labels(tmp_path, kind, cells, expected):
    times = 12 // len(cells)
    for column in (cells * times, pd.Categorical(cells * times)):
        assert labels(load_task(save(tmp_path, kind, {"target": column}))) == expected * times


@pytest.mark.parametrize("column", ["label", "target"])
def test_names_with_spaces_stay_whole(tmp_path, column):
    dogs = ["golden retriever", "labrador retriever", "poodle"] * 4
    assert labels(load_task(save(tmp_path, "csv", {column: dogs}))) == dogs


@pytest.mark.parametrize("names", [["golden retriever", "poodle"], ["hot dog", "dog", "cat"]])
def test_names_with_spaces_stay_whole_under_labels_with_a_note(tmp_path, names):
    with pytest.warns(UserWarning, match="may be one class, or the 2 classes .* Taking one"):
        assert labels(load_task(save(tmp_path, "csv", {"labels": names * 4}, None))) == names * 4


def test_bars_part_classes_in_a_column_of_any_name(tmp_path):
    path = save(tmp_path, "csv", {"Finding": ["Mass|Pleural Thickening", "No Finding"] * 6})
    with pytest.warns(UserWarning, match="Taking several"):
        assert load_task(path, label="Finding").classes == (
            "Mass",
            "No Finding",
            "Pleural Thickening",
        )


def test_padded_lists_and_printed_dictionaries(tmp_path):
    padded = [[*row, -1, -1][:3] for row in named(HOT, range(3))]
    assert labels(load_task(save(tmp_path, "parquet", {"labels": padded}))) == named(HOT, "012")
    printed = [dict(zip(TAGS, row, strict=True)) for row in HOT.tolist()]
    assert labels(load_task(save(tmp_path, "csv", {"labels": printed}))) == named(HOT)


def test_tags_that_never_stand_alone_are_told_by_their_combinations(tmp_path):
    tags = [["clear", *more] for n in (1, 2, 3) for more in itertools.combinations(TAGS, n)] * 2
    path = save(tmp_path, "csv", {"tags": list(map(" ".join, tags))}, None)
    assert labels(load_task(path, label="tags")) == tags


def test_two_readings_of_spaces_are_both_named(tmp_path):
    cars = ["red car", "blue car", "red bus", "blue bus"] * 3
    with pytest.raises(ValueError, match="'red car' may be one class, or the 2 classes 'red', 'c"):
        load_task(save(tmp_path, "csv", {"labels": cars}))
    assert labels(load_task(save(tmp_path, "csv", {"label": cars}))) == cars
    weather = ["haze road", "haze", "clear", "clear water"] * 3
    with pytest.raises(ValueError, match="'haze road' may be one class"):
        load_task(save(tmp_path, "csv", {"labels": weather}))

    tags = list(map(" ".join, named(HOT)))
    with pytest.raises(ValueError, match=r"'haze road' may be one class.*--label label"):
        load_task(path := save(tmp_path, "csv", {"label": tags}))
    with pytest.warns(UserWarning, match="Taking one"):
        assert labels(load_task(path, label="label")) == tags


MEASURED = np.random.default_rng(0).uniform(0, 10, 300)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("column", ["label", "labels"])
@pytest.mark.parametrize(
    "cells",
    [
        MEASURED,
        MEASURED[:8],
        MEASURED.round(1),
        MEASURED * 1e-9,
        [f"{x:.2f}".replace(".", ",") for x in MEASURED],
        [f"{x:.1f}%" for x in MEASURED],
        [f"{x:.3f} kg" for x in MEASURED],
        MEASURED.reshape(-1, 3).tolist(),
        [f"{x + 20:.1f}".replace(".", ",") for x in MEASURED],
        (MEASURED * 25).astype(int),
        np.arange(300),
        [f"ISIC_{n}" for n in range(300)],
    ],
)
def test_measurements_and_identifiers_are_no_classes(tmp_path, kind, column, cells):
    with pytest.raises(ValueError, match=r"look like .*measurements, not classes"):
        load_task(save(tmp_path, kind, {column: cells}, None))


def test_one_training_image_of_each_class_is_no_list_of_identifiers(tmp_path):
    path = save(tmp_path, "csv", {"label": [*range(40), 1, 2]}, ["train"] * 40 + ["test"] * 2)
    assert len(load_task(path).classes) == 40


def test_counts_are_neither_vectors_nor_lists(tmp_path):
    with pytest.raises(ValueError, match="neither a list of different classes nor a vector"):
        load_task(save(tmp_path, "parquet", {"labels": (2 * HOT).tolist()}))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("column", ["label", "labels"])
@pytest.mark.parametrize(
    ("classes", "withheld"),
    [([0, 1], -1), ([0, 1], None), ([-1, 1], -1), (["0", "1"], "NA"), (["a", "b"], "?")],
)
def test_withheld_test_labels_give_way_to_validation(tmp_path, kind, column, classes, withheld):
    cells, split = classes * 3 + [withheld] * 3, ["train"] * 4 + ["val"] * 2 + ["test"] * 3
    with pytest.warns(UserWarning, match="test split .* has no labels: testing on its val split"):
        task = load_task(save(tmp_path, kind, {column: cells}, split))
    assert labels(task) == list(map(str, classes)) * 3
    assert task.tested_on == "its val split"


@pytest.mark.parametrize("withheld", [None, [0, 0, 0], [-1, -1, -1]])
def test_withheld_vectors_give_way_to_a_draw(tmp_path, withheld):
    path = save(tmp_path, "parquet", {"labels": HOT[:6].tolist() + [withheld] * 6})
    with pytest.warns(UserWarning, match="has no labels: testing on a draw"):
        assert labels(load_task(path)) == named(HOT[:6], "012")


def test_single_unlabelled_test_rows_are_left_out(tmp_path):
    path = save(tmp_path, "csv", {"label": [0, 1] * 5 + [None, -1]})
    with pytest.warns(UserWarning, match=r"ignoring 2 test image.*line 12"):
        assert labels(load_task(path)) == list("01" * 5)


def ready(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return load_task(folder)


def test_ready_features_spell_labels_as_tables_do(tmp_path):
    net = np.arange(12.0)[:, None]
    for spelt in (ONE_HOT, ONE_HOT.astype(bool), np.arange(12.0) % 3):
        task = ready(tmp_path, net=net, labels=spelt)
        assert task.classes == ("0", "1", "2")
        np.testing.assert_array_equal(task.test.labels, task.test.features["net"][:, 0] % 3)
    for measured in (MEASURED[:12], MEASURED[:12].astype(str)):
        with pytest.raises(ValueError, match="look like measurements"):
            ready(tmp_path, labels=measured)


def test_ready_features_without_test_labels_are_tested_on_validation(tmp_path):
    nets = {f"{role}_net": np.eye(3) + n for n, role in enumerate(["train", "val", "test"])}
    with warnings.catch_warnings(action="ignore"):
        task = ready(
            tmp_path,
            train_labels=[0, 1, 1],
            val_labels=[1, np.nan, 0],
            test_labels=[-1] * 3,
            **nets,
        )
    assert task.test.labels.tolist() == [1, 0]
    assert task.test.features["net"].tolist() == [[2, 1, 1], [1, 1, 2]]
