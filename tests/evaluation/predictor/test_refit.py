import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

from univfast.evaluation import load_predictor


def all_in_training(task, folder):
    """A task that trains on every image of another, and is tested on a new one of each class."""
    for image in task.glob("*/*/*.png"):
        for split in ("train", "test"):
            (folder / split / image.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / "train" / image.parent.name / f"{image.parts[-3]}{image.name}")
    for shade, label in enumerate(sorted(folder.glob("test/*"))):
        Image.new("RGB", (9, 9), (99 * shade, 0, 50)).save(label / "new.png")
    return folder


@pytest.mark.filterwarnings("ignore:ignoring the val split")
@pytest.mark.parametrize("shots", [None, 2])
def test_a_refit_is_a_fit_to_every_labelled_image(
    evaluate, hard_task, tiny_backbone, tmp_path, shots
):
    for image in list(hard_task.glob("test/*/[01].png")):
        (hard_task / "val" / image.parent.name).mkdir(parents=True, exist_ok=True)
        image.rename(hard_task / "val" / image.parent.name / image.name)
    options = {"probe": "knn", "precision": "float32"}
    result = evaluate(hard_task, tiny_backbone, shots=shots, **options)
    refitted = result.predictor("hard", refit=True).head
    whole = evaluate(all_in_training(hard_task, tmp_path / "all"), tiny_backbone, **options)
    expected = whole.predictor("all").head
    distances, rows = torch.cdist(refitted.bank.double(), expected.bank.double()).min(dim=1)
    assert sorted(rows.tolist()) == list(range(48))
    assert distances.max() < 1e-5
    assert torch.equal(refitted.members, expected.members[rows])
    assert len(result.predictor("hard").head.bank) == 3 * (shots or 8)


@pytest.mark.parametrize("encoder", ["fisher", "fused"])
def test_the_command_refits_from_the_cache_and_finds_a_moved_task(
    univfast, hard_task, checkpoint_model, tmp_path, images_run, encoder
):
    out, file, moved = tmp_path / "out", tmp_path / "model.pt2", tmp_path / "moved"
    model = "--model", checkpoint_model, "--encoder", encoder, "--size", 64
    univfast("evaluate", hard_task, *model, "--precision", "float32", "--out", out)
    hard_task.rename(moved)
    status, _, errors = univfast("export", out, "hard", "--out", file, "--refit")
    assert status == 1
    assert "If hard has moved" in errors

    images_run.clear()
    status, _, errors = univfast("export", out, "hard", "--out", file, "--refit", "--data", moved)
    assert (status, images_run) == (0, [])
    assert "to 48 images" in errors
    images, before = sorted(moved.glob("test/*/*")), load_predictor(out, "hard")
    ((batch,),) = before.batches(images, len(images))
    pixels = before.parts[0].backbone.preprocessing.as_pixels(batch)
    found = torch.export.load(file).module()(pixels).numpy()
    after = load_predictor(out, "hard", refit=moved).predict_proba(images)
    np.testing.assert_allclose(found, after, atol=5e-3)
    assert np.abs(after - before.predict_proba(images)).max() > 0.05


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda task: (task / "test/red/0.png").unlink(), "had 48 images to use, and has 47"),
        (lambda task: (task / "test/red/0.png").rename(task / "test/blue/9.png"), "labels"),
        (lambda task: Image.new("RGB", (9, 9)).save(task / "train/red/0.png"), "images"),
        (lambda task: [r.rename(r.with_name("rose")) for r in task.glob("*/red")], "other classes"),
    ],
)
def test_a_task_that_has_changed_is_refused(evaluate, hard_task, tiny_backbone, change, cause):
    result = evaluate(hard_task, tiny_backbone, probe="knn", precision="float32")
    change(hard_task)
    with pytest.raises(ValueError, match=f"has changed since it was evaluated .*{cause}"):
        result.predictor("hard", refit=True)


def test_ready_features_of_a_drawn_split_are_refitted_too(evaluate, tmp_path):
    labels = np.arange(40) % 2
    rows = np.random.default_rng(0).normal(labels[:, None], 1, (40, 5))
    save_file({"rows": rows, "labels": labels}, tmp_path / "ready.safetensors")
    result = evaluate(tmp_path / "ready.safetensors", probe="knn", seed=3)
    assert len(result.predictor("ready", refit=True).head.bank) == 40
