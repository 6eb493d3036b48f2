import unicodedata

import pytest

from univfast.data import load_task, read_image
from univfast.data.samples import write_sample_tasks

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


def test_a_loop_of_links_is_refused(tmp_path):
    (touch(tmp_path, MINIMAL) / "train/a/again").symlink_to("..")
    with pytest.raises(ValueError, match="again links to a folder that contains it"):
        load_task(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (MINIMAL[:2], "test is missing"),
        (MINIMAL[1:], "needs at least two"),
        ([*MINIMAL[:2], "test/a/notes.txt"], "test has no class folder with images"),
        ([*MINIMAL, "test/c/1.png"], "no training image: c"),
    ],
)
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
