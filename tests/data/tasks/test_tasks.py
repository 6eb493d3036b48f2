import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from univfast.data import load_task, read_image
from univfast.data.samples import write_sample_tasks
from univfast.data.tasks.examples import Example, task_from_examples

MINIMAL = ["train/a/1.png", "train/b/1.png", "test/b/1.png"]


def touch(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def listing(task, split):
    return [
        (task.classes[label], image.name)
        for image, label in zip(split.images, split.labels, strict=True)
    ]


def test_finds_images_in_any_case_and_depth_and_passes_over_the_rest(tmp_path):
    images = ["train/b/2.JPG", "train/b/1.Png", "train/a/day 1/3.tiff", "test/b/4.jpeg"]
    strays = ["train/a/Thumbs.db", "train/a/._3.jpg", "train/.cache/5.png", "test/notes.txt"]
    task = load_task(touch(tmp_path / "pets", images + strays))
    assert task.name == "pets"
    assert listing(task, task.train) == [("a", "3.tiff"), ("b", "1.Png"), ("b", "2.JPG")]
    assert listing(task, task.test) == [("b", "4.jpeg")]


def test_classes_match_however_their_accents_are_spelt(tmp_path):
    decomposed = unicodedata.normalize("NFD", "été")
    task = load_task(
        touch(tmp_path, ["train/a/1.png", "train/été/1.png", f"test/{decomposed}/2.png"])
    )
    assert listing(task, task.test) == [("été", "2.png")]


def test_a_task_is_named_by_the_folder_as_given(tmp_path, monkeypatch):
    touch(tmp_path / "pets", MINIMAL)
    (tmp_path / "alias").symlink_to("pets")
    monkeypatch.chdir(tmp_path / "pets")
    assert [load_task(path).name for path in (".", "../alias/")] == ["pets", "alias"]


def test_images_in_no_class_are_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"1 image.*loose\.png"):
        task = load_task(touch(tmp_path, [*MINIMAL, "train/loose.png"]))
    assert len(task.train) == 2


def test_val_is_the_test_split_only_if_there_is_no_other(tmp_path):
    task = load_task(touch(tmp_path, ["Train/a/1.png", "Train/b/1.png", "valid/a/2.png"]))
    assert listing(task, task.test) == [("a", "2.png")]
    with pytest.warns(UserWarning, match="ignoring the val split"):
        task = load_task(touch(tmp_path, ["test/b/3.png"]))
    assert (len(task.train), listing(task, task.test)) == (2, [("b", "3.png")])


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_without_a_test_split_the_seed_draws_one(tmp_path, prefix):
    sizes = {"a": 20, "b": 10, "c": 1}
    touch(tmp_path, [f"{prefix}{c}/{i}.png" for c, size in sizes.items() for i in range(size)])
    first, again, other = (load_task(tmp_path, seed) for seed in (0, 0, 1))
    assert np.bincount(first.test.labels).tolist() == [6, 3]
    assert len({*first.train.images, *first.test.images}) == len(first.train) + 9 == 31
    assert first.test.images == again.test.images != other.test.images


@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=1), max_size=30), st.integers(1, 4))
def test_splits_and_shots_keep_every_label_of_a_multi_label_task(label_sets, shots):
    label_sets = [{"a"}, {"a"}, {"b"}, {"b"}, {"c"}, {"d"}, *label_sets]
    examples = [Example(str(row), sorted(labels)) for row, labels in enumerate(label_sets)]
    task = task_from_examples("t", "t", {"train": examples}, multilabel=True, seed=0)
    few, more = task.with_shots(shots, 0).train, task.with_shots(shots + 1, 0).train
    assert (few.labels.sum(axis=0) >= task.train.labels.sum(axis=0).clip(1, shots)).all()
    assert len(few) <= shots * len(task.classes)
    assert set(few.images) <= set(more.images) <= set(task.train.images) - set(task.test.images)


def test_shots_limit_each_class_and_leave_the_test_split(tmp_path):
    task = load_task(touch(tmp_path, [*MINIMAL, *(f"train/a/x{i}.png" for i in range(9))]))
    few = task.with_shots(3, seed=0)
    assert np.bincount(few.train.labels).tolist() == [3, 1]
    assert all(image.parent.name == "a" for image in few.train.images[:3])
    assert few.test is task.test


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, [f"{vehicle}/{i}.png" for vehicle in ("bus", "train") for i in range(3)])
    assert load_task(tmp_path).classes == ("bus", "train")


def test_a_loop_of_links_is_refused(tmp_path):
    (touch(tmp_path, MINIMAL) / "train/a/again").symlink_to("..")
    with pytest.raises(ValueError, match="again links to a folder that contains it"):
        load_task(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (MINIMAL[:2], "too few labelled images"),
        (MINIMAL[1:], "needs at least two"),
        ([*MINIMAL[:2], "test/a/notes.txt"], "test has no class folder with images"),
        ([*MINIMAL, "test/c/1.png"], "no training image: c"),
        (["train/1.png", "test/2.png"], "has no class folder"),
        (MINIMAL[2:], "no training images"),
        ([*MINIMAL, "Training/a/1.png"], "both the train split"),
        ([f"pets/{file}" for file in MINIMAL], "holds tasks, such as pets"),
    ],
)
@pytest.mark.filterwarnings("ignore:the test split")
def test_a_wrong_layout_is_explained(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        load_task(touch(tmp_path / "task", files))


def test_sample_tasks_share_no_image_between_their_splits(tmp_path):
    tasks = [load_task(folder) for folder in write_sample_tasks(tmp_path)]
    assert {task.name: len(task.classes) for task in tasks} == {
        "digits": 10, "photos": 6, "textures": 4
    }  # fmt: skip
    for task in tasks:
        train, test = ({read_image(i).tobytes() for i in s.images} for s in (task.train, task.test))
        assert train
        assert train.isdisjoint(test)
