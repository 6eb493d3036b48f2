"""Manifests, Parquet and ready features."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from univfast.data import load_task, read_image


def labelled(task, split, describe):
    names = np.array(task.classes)
    labels = [list(names[row == 1]) if task.multilabel else names[row] for row in split.labels]
    return list(zip(map(describe, split.images), labels, strict=True))


def manifest(tmp_path, text):
    (tmp_path / "pets.csv").write_bytes(text.encode())
    task = load_task(tmp_path / "pets.csv")
    return [
        labelled(task, split, lambda path: path.relative_to(tmp_path).as_posix())
        for split in (task.train, task.test)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "image,label,split\nx/1.png,NA,train\n2.png,007,train\n3.png,NA,test\n",
        "\ufeffSplit;File;Class\r\nTrain;x\\1.png;NA\r\n;;\r\ntrain;2.png;007\r\nval;3.png;NA\r\n",
        "Pets, 1\n\npath\tlabel \tsplit\t\nx/1.png\t NA\ttrain\n2.png\t007\ttrain\n3.png\tNA\ttest",
    ],
)
def test_a_manifest_reads_as_spreadsheets_save_it(tmp_path, text):
    assert manifest(tmp_path, text) == [[("x/1.png", "NA"), ("2.png", "007")], [("3.png", "NA")]]


def test_labels_that_differ_only_in_case_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'Cat' and 'cat' count as two classes"):
        manifest(tmp_path, "image,label\n1.png,cat\n2.png,cat\n3.png,Cat\n")


def test_a_manifest_gives_several_labels_in_one_cell_or_in_several_rows(tmp_path):
    expected = [[("1.png", ["a", "b"]), ("2.png", ["b"])], [("3.png", ["a"])]]
    rest = "2.png,b,train\n3.png,a,test\n"
    assert manifest(tmp_path, f"image,labels,split\n1.png,b; a,train\n{rest}") == expected
    with pytest.warns(UserWarning, match=r"multi-label, as .*1\.png has a, b"):
        by_rows = manifest(tmp_path, f"image,label,split\n1.png,a,train\n1.png,b,train\n{rest}")
    assert by_rows == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,kind\n1.png,a\n", "needs a column label or .* and has image, kind"),
        ("image,label,Label\n1.png,a,b\n", "two columns named 'label'"),
        ("image,label\n1.png,a\n\n2.png,\n", "line 4: the label is empty"),
        ("image,label\n1,2.png,a\n", "line 2: 3 cells for 2 columns"),
        ("image,label,split\n1.png,a,dev\n", "line 2: the split must be .* got 'dev'"),
        ('image,label\n1.png,"a\n2.png,b\n3.png,a\n', "line 2: .*quot"),
    ],
)
def test_a_malformed_manifest_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"pets\.csv.*{message}"):
        manifest(tmp_path, text)


def png(grey):
    content = io.BytesIO()
    Image.new("L", (4, 4), grey).save(content, "PNG")
    return content.getvalue()


def greys(path):
    task = load_task(path)
    return [
        labelled(task, split, lambda image: read_image(image).getpixel((0, 0))[0])
        for split in (task.train, task.test)
    ]


@pytest.mark.parametrize("labels", [["a", "b", "a"], [["a", "b"], [], ["b"]]])
def test_parquet_holds_image_bytes(tmp_path, labels):
    columns = {"image": map(png, (1, 2, 3)), "label": labels, "split": ["train", "train", "test"]}
    pq.write_table(pa.table({k: list(v) for k, v in columns.items()}), tmp_path / "t.parquet")
    assert greys(tmp_path / "t.parquet") == [[(1, labels[0]), (2, labels[1])], [(3, labels[2])]]


def test_hugging_face_shards_are_split_by_file_name_and_keep_their_class_names(tmp_path):
    info = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    for grey, (shard, label) in enumerate([("train-0", 0), ("train-1", 1), ("validation-0", 1)]):
        columns = {"img": [{"bytes": png(grey), "path": None}], "label": [label]}
        table = pa.table(columns, metadata={"huggingface": json.dumps(info)})
        pq.write_table(table, tmp_path / f"{shard}.parquet")
    assert greys(tmp_path) == [[(0, "dog"), (1, "cat")], [(2, "cat")]]


@pytest.mark.parametrize(
    ("image", "label", "message"),
    [("1.png", "b", "must be bytes"), (png(0), None, "label is missing"), (b"?", "b", "damaged")],
    ids=["path", "unlabelled", "damaged"],
)
def test_a_bad_parquet_row_is_named(tmp_path, image, label, message):
    columns = {"image": [image] * 3, "label": [label, "a", "a"]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(ValueError, match=rf"t\.parquet, row 0: .*{message}"):
        greys(tmp_path / "t.parquet")


READY = {
    "train_net": np.array([[1.0, 2], [3, 4]]),
    "train_labels": np.array([10, 2]),
    "test_net": np.array([[5.0, 6]]),
    "test_labels": np.array([10]),
}


def save_npy(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def test_ready_features_come_as_npy_or_safetensors(tmp_path):
    tensors = {name: torch.tensor(array) for name, array in READY.items()}
    save_file(tensors | {"test_net": tensors["test_net"].bfloat16()}, tmp_path / "t.safetensors")
    for task in map(load_task, (tmp_path / "t.safetensors", save_npy(tmp_path, READY))):
        assert [task.classes[label] for label in task.train.labels] == ["10", "2"]
        assert [task.classes[label] for label in task.test.labels] == ["10"]
        assert task.test.features["net"].tolist() == [[5, 6]]


def test_ready_features_without_a_split_stay_with_their_labels(tmp_path):
    arrays = {"net": np.arange(20)[:, None], "labels": np.array(["even", "odd"] * 10)}
    task = load_task(save_npy(tmp_path, arrays))
    assert len(task.test) == 6
    for split in (task.train, task.test):
        np.testing.assert_array_equal(split.features["net"][:, 0] % 2, split.labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test_net": np.ones((2, 2))}, "test_net must have a row for each of 1 labels"),
        ({"test_net": np.ones((1, 3))}, "the same columns in every split"),
        ({"test_net": np.full((1, 2), np.nan)}, "test_net must hold only finite numbers"),
        ({"train_other": np.ones((2, 2))}, "has train_other, but no test_other"),
        ({"test_labels": np.array([0.5])}, "whole numbers or text"),
        ({"test_labels": np.array([10], object)}, "not an array of numbers or text"),
    ],
)
def test_unusable_features_are_explained(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load_task(save_npy(tmp_path, READY | change))
