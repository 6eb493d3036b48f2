"""A competition's table: its columns, its groups, and where its images are."""

import numpy as np
import pandas as pd
import pytest

from univfast.data import load_task
from univfast.data.tasks.task import GroupColumn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = [f"ISIC.{row}" for row in range(40)]
PATIENTS = [row // 4 for row in range(40)]
TARGETS = [patient % 2 for patient in PATIENTS]


def touch(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def table(folder, name="train.csv", **columns):
    frame = pd.DataFrame({"image_name": [f"{n}.jpg" for n in NAMES], "target": TARGETS} | columns)
    getattr(frame.dropna(axis=1, how="all"), f"to_{name.partition('.')[2]}")(folder / name)
    return folder / name


def files(task):
    return {*task.train.images, *task.test.images}


def patients(split):
    return {PATIENTS[NAMES.index(image.stem)] for image in split.images}


@pytest.mark.parametrize("name", ["train.csv", "train.parquet"])
@pytest.mark.parametrize("folder", ["jpeg", "jpeg/train"])
def test_images_are_found_without_folder_or_extension(tmp_path, name, folder):
    touch(tmp_path, [f"jpeg/{split}/{n}.JPG" for n in NAMES for split in ("train", "test")])
    path = table(tmp_path, name, image_name=NAMES, patient_id=PATIENTS)
    task = load_task(path, images=tmp_path / folder)
    assert files(task) == set((tmp_path / "jpeg/train").iterdir())
    assert task.group_column == GroupColumn("patient_id", guessed=True)
    assert patients(task.train).isdisjoint(patients(task.test))
    with pytest.raises(ValueError, match=r"ISIC\.0.*--images"):
        load_task(path)


@pytest.mark.parametrize("prefix", ["", "./", "photos/", "/kaggle/input/photos/", "C:\\photos\\"])
def test_paths_may_start_above_the_folder_of_images(tmp_path, prefix):
    photos = touch(tmp_path / "else/photos", [f"{n}.jpg" for n in NAMES])
    path = table(tmp_path, image_name=[prefix + name for name in NAMES])
    assert files(load_task(path, images=photos)) == set(photos.iterdir())


def test_a_table_whose_images_lie_beside_it_needs_no_folder(tmp_path):
    touch(tmp_path, ["other/a.jpg", *(f"{row}.png" for row in range(40))])
    path = table(tmp_path, image_name=None, id=range(40))
    for images in (None, tmp_path / "other"):
        assert files(load_task(path, images=images)) == set(tmp_path.glob("*.png"))


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (["a/ISIC.0.jpg", "b/ISIC.0.jpg"], r"line 2: ISIC\.0 may be .*a/ISIC.* or .*b/ISIC"),
        (["ISIC.0.jpg", "ISIC.0.png"], r"may be .*jpg or .*png"),
        (["ISIC.0.jpg"], r"line 3: no image ISIC\.1 in"),
    ],
)
def test_an_image_is_never_guessed(tmp_path, found, message):
    with pytest.raises(ValueError, match=message):
        load_task(table(tmp_path, image_name=NAMES), images=touch(tmp_path / "i", found))


def test_a_competitions_folder_is_read_whole(tmp_path):
    touch(tmp_path, ["test/x.jpg", *(f"train/{n}.jpg" for n in NAMES)])
    table(tmp_path)
    (tmp_path / "test.csv").write_text("image_name\nx.jpg\n")
    (tmp_path / "sample_submission.csv").write_text("image_name,target\nx.jpg,0\n")
    with pytest.warns(UserWarning, match="sample_submission|test split .* has no labels"):
        assert files(load_task(tmp_path, images=tmp_path)) == set((tmp_path / "train").iterdir())


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"target": None, "kind": TARGETS}, {}, "has image_name, kind: pick .* --label"),
        ({}, {"label": "kind"}, "no column 'kind' for --label; it has image_name, target"),
        ({}, {"group": "site"}, "no column 'site' for --group"),
        ({"patient": 1, "video_id": 2}, {}, "patient, video_id.*--group COLUMN.*--group none"),
        ({"image_name": None, "a": "1.png", "b": "2.png"}, {}, "has images in a, b"),
        ({"image_name": "https://example.org/1.png"}, {}, "is an address"),
        ({}, {"images": "nowhere"}, "--images must be a folder"),
    ],
)
def test_a_missing_or_ambiguous_column_is_named(tmp_path, columns, options, message):
    with pytest.raises(ValueError, match=message):
        load_task(table(tmp_path, **columns), **options)


def test_the_earlier_name_of_a_column_wins(tmp_path):
    with pytest.warns(UserWarning, match="--label target"):
        assert load_task(table(tmp_path, category=["a", "b"] * 20)).classes == ("a", "b")


@pytest.mark.parametrize("column", ["group", "Patient ID", "subject", "videoId"])
def test_groups_are_known_by_their_columns_name(tmp_path, column):
    path = table(tmp_path, **{column: PATIENTS})
    task = load_task(path)
    assert patients(task.train).isdisjoint(patients(task.test))
    assert load_task(path, group=column).group_column == GroupColumn(column, guessed=False)
    assert load_task(path, group="none").train.groups is None
    assert load_task(path, label=column).group_column is None


def test_groups_match_across_files_and_empty_cells_stand_alone(tmp_path):
    (tmp_path / "train.csv").write_text("image,label,video\n1.png,a,7\n2.png,b,\n3.png,b,8\n")
    (tmp_path / "test.csv").write_text("image,label,video\n4.png,a,7.0\n5.png,a,\n6.png,b,NaN\n")
    with pytest.warns(UserWarning, match="leaving out 1 test image"):
        task = load_task(tmp_path)
    assert [image.name for image in task.test.images] == ["5.png", "6.png"]
    assert len({*task.train.groups, *task.test.groups}) == 5


def test_a_task_without_columns_never_drops_a_named_group(tmp_path):
    touch(tmp_path, [f"{label}/{n}.png" for label in "ab" for n in range(3)])
    with pytest.warns(UserWarning, match="ignoring --label kind"):
        assert load_task(tmp_path, label="kind", group="none", images=tmp_path).classes == (
            "a",
            "b",
        )
    with pytest.raises(ValueError, match="no columns, so --group site"):
        load_task(tmp_path, group="site")


def test_ready_features_take_groups(tmp_path):
    for name, array in {"net": np.c_[PATIENTS], "labels": TARGETS, "groups": PATIENTS}.items():
        np.save(tmp_path / name, array)
    task = load_task(tmp_path)
    assert set(task.train.features["net"].flat).isdisjoint(task.test.features["net"].flat)
    ungrouped = load_task(tmp_path, group="none").train
    assert (ungrouped.groups, list(ungrouped.features)) == (None, ["net"])
    with pytest.raises(ValueError, match="no array site for --group"):
        load_task(tmp_path, group="site")


def test_ready_features_number_their_groups_across_splits(tmp_path):
    for role in ("train", "test"):
        np.save(tmp_path / f"{role}_net", np.eye(3))
        np.save(tmp_path / f"{role}_labels", [0, 1, 1])
    np.save(tmp_path / "train_groups", ["a", "b", "c"])
    with pytest.raises(ValueError, match="needs an array test_groups"):
        load_task(tmp_path)
    np.save(tmp_path / "test_groups", ["d", "e", "a"])
    with pytest.warns(UserWarning, match="leaving out 1"):
        assert load_task(tmp_path).left_out == {"test row 2": "train row 0"}
