"""Labels are coin flips, so any score far above 50 comes from a leak."""

import numpy as np
import pandas as pd
import pytest
import skimage.data
from PIL import Image
from torch import nn

from univfast.data import load_task
from univfast.features import Backbone, Preprocessing

PHOTOS = 80


@pytest.fixture
def pixels():
    return Backbone("pixels", nn.Flatten(), Preprocessing(input_size=(3, 12, 12), crop_pct=1))


@pytest.fixture(scope="module")
def photos():
    scenes = skimage.data.astronaut(), skimage.data.immunohistochemistry()
    corners = [(y, x) for y in range(0, 448, 64) for x in range(0, 448, 64)]
    tiles = [scene[y : y + 64, x : x + 64] for scene in scenes for y, x in corners]
    return [Image.fromarray(tile) for tile in sorted(tiles, key=lambda t: -t.std((0, 1)).min())]


@pytest.fixture
def coins():
    return np.random.default_rng(0).permutation(["heads", "tails"] * (PHOTOS // 2))


@pytest.fixture
def crops(tmp_path, coins):
    """A table of four crops of each photo."""
    generator, rows = np.random.default_rng(1), []
    for photo, label in enumerate(coins):
        coarse = Image.fromarray(generator.integers(256, size=(5, 5, 3), dtype=np.uint8))
        whole = coarse.resize((44, 44), Image.Resampling.BICUBIC)
        for crop, (x, y) in enumerate([(0, 0), (0, 2), (2, 0), (2, 2)]):
            whole.crop((x, y, x + 40, y + 40)).save(tmp_path / f"{photo}-{crop}.png")
            rows.append({"image": f"{photo}-{crop}.png", "label": label, "patient_id": photo})
    return pd.DataFrame(rows)


@pytest.fixture
def write(tmp_path):
    def save(table):
        table.to_csv(tmp_path / "coins.csv", index=False)
        return tmp_path / "coins.csv"

    return save


@pytest.mark.parametrize("options", [{}, {"shots": 20}, {"episodes": 50, "shots": 20, "ways": 2}])
def test_a_drawn_split_keeps_each_patient_whole(evaluate, crops, write, pixels, options):
    result = evaluate(write(crops), pixels, **options)
    assert result.scores.iat[0, 0] < 70
    assert result.intervals.metrics.low["Avg"].iloc[0] < 50
    facts = result.details["tasks"]["coins"]
    assert (facts["test_images"], facts["test_groups"], facts["left_out"]) == (96, 24, {})


def test_groups_can_be_named_or_turned_off(univfast, evaluate, crops, write, pixels, tmp_path):
    assert evaluate(write(crops), pixels, group="none").scores.iat[0, 0] > 85
    table = write(crops.rename(columns={"patient_id": "slide", "label": "side"}))
    options = "--group=slide", "--label=side", f"--images={tmp_path}", f"--out={tmp_path}/out"
    assert univfast("evaluate", table, "--model=color", *options)[0] == 0
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "56 groups in training and 24 in testing" in page
    assert "--label=side --group=slide" in page


def test_a_given_split_loses_the_test_images_of_trained_patients(evaluate, crops, write, pixels):
    leaked = (crops.patient_id < 10) & crops.image.str.endswith("3.png")
    crops["split"] = np.where(leaked | (crops.patient_id >= 60), "test", "train")
    with pytest.warns(UserWarning, match="leaving out 10 test image.*patient_id"):
        facts = evaluate(write(crops), pixels).details["tasks"]["coins"]
    assert facts["test_images"] == 80
    pairs = [[path.rpartition("/")[2] for path in pair] for pair in facts["left_out"].items()]
    assert pairs == [[f"{photo}-3.png", f"{photo}-0.png"] for photo in range(10)]


@pytest.mark.parametrize("given", [False, True])
def test_a_guessed_group_that_would_empty_a_class_names_both_readings(crops, write, given):
    crops = crops.rename(columns={"patient_id": "subject"})
    crops.loc[crops.subject == 0, "label"] = "edge"
    if given:
        crops["split"] = np.where((crops.index == 0) | (crops.subject >= 60), "test", "train")
    with pytest.raises(ValueError, match=r"for edge: pass --group subject .* --group none"):
        load_task(write(crops))
    with pytest.warns(UserWarning, match="no test image for edge|leaving out"):
        assert 0 not in load_task(write(crops), group="subject").test.labels
    assert 0 in load_task(write(crops), group="none").test.labels


def test_a_split_far_from_its_share_says_so(crops, write):
    with pytest.warns(UserWarning, match="tested on 32 of its 320 images"):
        task = load_task(write(crops.assign(patient_id=crops.patient_id < 8)))
    assert "10% in whole groups" in task.tested_on


def test_groups_that_leave_nothing_to_test_are_refused(crops, write):
    with pytest.raises(ValueError, match="no test image left once each kind"):
        load_task(write(crops.assign(kind=crops.label)), group="kind")


def test_a_blank_in_many_patients_joins_none_of_them(evaluate, crops, write, pixels, tmp_path):
    for photo in range(PHOTOS):
        Image.new("RGB", (40, 40)).save(tmp_path / f"{photo}-0.png")
    with pytest.warns(UserWarning, match="leaving out 24 test image"):
        facts = evaluate(write(crops), pixels).details["tasks"]["coins"]
    assert (facts["test_images"], facts["test_groups"]) == (72, 24)


def test_a_shared_picture_joins_two_patients(evaluate, crops, write, pixels, tmp_path):
    (tmp_path / "79-0.png").write_bytes((tmp_path / "0-0.png").read_bytes())
    crops["split"] = np.where(crops.patient_id >= 60, "test", "train")
    with pytest.warns(UserWarning, match="leaving out 4 test image"):
        evaluate(write(crops), pixels)


def save_copy(photo, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    photo.resize((48, 48), Image.Resampling.LANCZOS).save(path, quality=70)


def test_resized_copies_in_a_given_test_split_are_left_out(
    evaluate, photos, coins, pixels, tmp_path
):
    task, twins = tmp_path / "coins", {}
    for index, (photo, label) in enumerate(zip(photos, coins, strict=False)):
        save_copy(photo, copy := task / "test" / label / f"{index}.jpg")
        if index < 50:
            (task / "train" / label).mkdir(parents=True, exist_ok=True)
            photo.save(original := task / "train" / label / f"{index}.png")
            twins[str(copy)] = str(original)
    with pytest.warns(UserWarning, match="leaving out 50 test image"):
        facts = evaluate(task, pixels).details["tasks"]["coins"]
    assert (facts["test_images"], facts["left_out"]) == (30, twins)


@pytest.mark.parametrize("shots", [None, 20])
def test_copies_stay_together_in_a_drawn_split(evaluate, photos, coins, pixels, tmp_path, shots):
    for index, (photo, label) in enumerate(zip(photos, coins, strict=False)):
        save_copy(photo, tmp_path / "coins" / label / f"{index}-small.jpg")
        for suffix in "png", "bmp":
            photo.save(tmp_path / "coins" / label / f"{index}.{suffix}")
    result = evaluate(tmp_path / "coins", pixels, shots=shots)
    facts = result.details["tasks"]["coins"]
    assert (facts["test_images"], facts["test_groups"], facts["left_out"]) == (72, 24, {})
    assert facts["train_groups"] == (40 if shots else 56)
    assert result.intervals.scores.low.iat[0, 0] < 50


def test_one_image_in_two_classes_is_named_in_the_report(evaluate, hard_task, tiny_backbone):
    assert evaluate(hard_task, tiny_backbone).details["tasks"]["hard"]["notes"] == []
    (hard_task / "train/red/copy.png").write_bytes((hard_task / "train/blue/3.png").read_bytes())
    (note,) = evaluate(hard_task, tiny_backbone).details["tasks"]["hard"]["notes"]
    assert "blue/3.png" in note
    assert "red/copy.png" in note
