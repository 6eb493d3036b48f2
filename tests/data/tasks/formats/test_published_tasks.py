"""torchvision's own classes read miniatures of each data set, laid out as the originals are."""

import json
import pickle

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

from univfast.data import load_task, read_image
from univfast.data.tasks.task import DIFFICULT


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def stems(task):
    return [
        [(image.stem, task.classes[c]) for image, c in zip(s.images, s.labels, strict=True)]
        for s in (task.train, task.test)
    ]


def test_voc07_is_multi_label_and_marks_difficult_objects(tmp_path):
    def annotation(*objects):
        head = "<part><name>head</name></part>"
        items = (
            f"<object>{head}<name>{n}</name><difficult>{d}</difficult></object>" for n, d in objects
        )
        return f"<annotation>{''.join(items)}</annotation>"

    files = {
        "ImageSets/Main/trainval.txt": "1\n2\n",
        "ImageSets/Main/test.txt": "3\n",
        "Annotations/1.xml": annotation(("cat", 0), ("cat", 1), ("dog", 0)),
        "Annotations/2.xml": annotation(("dog", 0)),
        "Annotations/3.xml": annotation(("cat", 0), ("dog", 1)),
    }
    write(tmp_path / "VOCdevkit/VOC2007", files)
    task = load_task(f"torchvision/VOC07={tmp_path}")
    assert (task.name, task.classes) == ("voc07", ("cat", "dog"))
    assert task.train.labels.tolist() == [[1, 1], [0, 1]]
    assert task.test.labels.tolist() == [[1, DIFFICULT]]
    assert task.test.images == (tmp_path / "VOCdevkit/VOC2007/JPEGImages/3.jpg",)


def test_caltech101_trains_on_thirty_of_each_class_without_the_background(tmp_path):
    sizes = {"BACKGROUND_Google": 40, "ant": 31, "yin_yang": 35}
    files = {f"{c}/image_{i + 1:04}.jpg": "" for c, size in sizes.items() for i in range(size)}
    write(tmp_path / "caltech101/101_ObjectCategories", files)
    task = load_task(f"torchvision/caltech-101={tmp_path}")
    assert task.classes == ("ant", "yin_yang")
    assert [np.bincount(s.labels).tolist() for s in (task.train, task.test)] == [[30, 30], [1, 5]]


def test_flowers102_trains_on_train_and_val(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.flowers102, "check_integrity", lambda *_: True)
    folder = tmp_path / "flowers-102"
    (folder / "jpg").mkdir(parents=True)
    scipy.io.savemat(folder / "imagelabels.mat", {"labels": [1, 4, 1, 4, 4, 1]})
    scipy.io.savemat(folder / "setid.mat", {"trnid": [1, 2], "valid": [5, 6], "tstid": [3, 4]})
    train, test = stems(load_task(f"torchvision/flowers102={tmp_path}"))
    assert [stem[-1] for stem, _ in train] == ["1", "2", "5", "6"]
    assert test == [("image_00003", "pink primrose"), ("image_00004", "sweet pea")]


DTD = {
    "dtd/dtd/labels/train1.txt": "woven/1.jpg\n",
    "dtd/dtd/labels/val1.txt": "dotted/2.jpg\n",
    "dtd/dtd/labels/test1.txt": "woven/3.jpg\n",
}
FOOD = {
    "food-101/images/.keep": "",
    "food-101/meta/train.json": json.dumps({"woven": ["woven/1"], "dotted": ["dotted/2"]}),
    "food-101/meta/test.json": json.dumps({"woven": ["woven/3"]}),
}


@pytest.mark.parametrize(("name", "files"), [("dtd", DTD), ("food101", FOOD)])
def test_listed_files_are_matched_by_class_name(tmp_path, name, files):
    write(tmp_path, files)
    task = load_task(f"torchvision/{name}={tmp_path}")
    assert stems(task) == [[("1", "woven"), ("2", "dotted")], [("3", "woven")]]


def test_cifar100_keeps_its_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    planes = np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8)
    files = {
        "train": {"data": planes[:2], "fine_labels": [0, 1]},
        "test": {"data": planes[2:], "fine_labels": [0]},
        "meta": {"fine_label_names": ["pear", "apple"]},
    }
    (tmp_path / "cifar-100-python").mkdir()
    for name, content in files.items():
        (tmp_path / "cifar-100-python" / name).write_bytes(pickle.dumps(content))
    task = load_task(f"torchvision/cifar100={tmp_path}")
    expected, _ = datasets.CIFAR100(tmp_path, train=False)[0]
    np.testing.assert_array_equal(read_image(task.test.images[0]), expected)
    assert task.classes[task.test.labels[0]] == "pear"


def test_only_a_name_without_a_root_downloads_and_only_once(tmp_path, monkeypatch):
    downloads = []

    def download(data):
        downloads.append(data.root)
        write(data.root, DTD)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(datasets.DTD, "_download", download)
    with pytest.raises(OSError, match=r"cannot read torchvision/dtd in .*: Dataset not found\.$"):
        load_task(f"torchvision/dtd={tmp_path}")
    assert not downloads
    load_task("torchvision/dtd")
    assert set(downloads) == {tmp_path / "univfast/datasets/dtd"}
    downloads.clear()
    assert len(load_task("torchvision/dtd").train) == 2
    assert not downloads


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown data set .*cifar100, dtd"):
        load_task("torchvision/cifar1000")
