"""Splits under unusual names are never taken for classes, or dropped in silence."""

import pytest
from PIL import Image

from univfast.data import load_task


def write(root, *folders):
    for folder in folders:
        for label in "ab":
            (root / folder / label).mkdir(parents=True)
            for shade in range(3):
                Image.new("L", (4, 4), shade).save(root / folder / label / f"{shade}.png")
    return root


@pytest.mark.parametrize(
    "names", [("seg_train", "seg_test"), ("TrainSet", "ValSet"), ("train2017", "TEST-2017")]
)
def test_misnamed_splits_are_refused(tmp_path, names):
    with pytest.raises(ValueError, match="look like splits"):
        load_task(write(tmp_path, *names))


def test_a_folder_beside_a_lone_train_split_is_named(tmp_path):
    with pytest.warns(UserWarning, match="ignoring holdout"):
        load_task(write(tmp_path, "train", "holdout"))


def test_a_class_may_have_a_split_in_its_name(tmp_path):
    assert load_task(write(tmp_path, "bullet_train", "bus")).classes == ("bullet_train", "bus")
