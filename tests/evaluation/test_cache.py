import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from univfast.common import records
from univfast.common.records import Record
from univfast.data import Split, Task
from univfast.evaluation import cache as caching
from univfast.evaluation import extract
from univfast.evaluation.results import load_results
from univfast.features import Backbone, Preprocessing

IMAGES = 48


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cached(evaluate, hard_task, cache, monkeypatch):
    monkeypatch.setattr(extract, "CHUNK_IMAGES", 12)
    return partial(evaluate, hard_task, cache=cache, precision="float32")


def outcome(result):
    """The scores, and a checksum of all that was fitted."""
    summary = result._summary()
    return summary["scores"], summary["fitted"]


def test_each_image_passes_through_a_network_once(cached, tiny_backbone, images_run):
    first = cached(tiny_backbone, ["avg", "spm", "fisher", "super"])
    assert len(images_run) == IMAGES
    assert outcome(cached(tiny_backbone, ["avg", "spm", "fisher", "super"])) == outcome(first)
    cached(tiny_backbone, ["super", "avg"], probe="knn")
    assert len(images_run) == IMAGES


def relabel(task):
    (task / "train/green/7.png").rename(task / "train/red/!.png")


def move_to_the_other_split(task):
    (task / "train/red/3.png").rename(task / "test/red/moved.png")


def rename_and_convert(task):
    Image.open(task / "test/blue/0.png").save(task / "test/blue/z.bmp")
    (task / "test/blue/0.png").unlink()


def remove(task):
    (task / "train/blue/2.png").unlink()


def add_two(task):
    for split in ("train", "test"):
        Image.open(task / split / "red/0.png").rotate(180).save(task / split / "red/new.png")
    return 2


@pytest.mark.parametrize(
    "edit", [relabel, move_to_the_other_split, rename_and_convert, remove, add_two]
)
def test_an_edit_runs_the_network_only_on_new_pixels(
    cached, hard_task, tiny_backbone, images_run, edit
):
    run = partial(cached, tiny_backbone, ["avg", "spm"])
    run()
    new = edit(hard_task) or 0
    warm = run()
    assert len(images_run) == IMAGES + new
    assert outcome(warm) == outcome(run(cache=None))


def test_tasks_share_their_images(cached, evaluate, hard_task, cache, tiny_backbone, images_run):
    cached(tiny_backbone)
    evaluate(hard_task / "train", tiny_backbone, cache=cache, precision="float32")
    assert len(images_run) == IMAGES


def test_the_cache_drops_what_was_used_longest_ago(cached, cache, tiny_backbone, images_run):
    def run(size, **options):
        images_run.clear()
        cached(Backbone("pixels", nn.Flatten(), Preprocessing((3, size, size))), **options)
        return len(images_run)

    assert [run(16), run(15), run(16)] == [IMAGES, IMAGES, 0]
    assert run(16, probe="logistic") == 0
    limit = 1.1 * caching.cache_bytes(cache)
    run(14, cache_size=limit / 1e9)
    assert caching.cache_bytes(cache) <= limit
    assert run(16, probe="knn") == 0 < run(15, probe="knn")


def test_damaged_entries_do_not_hold_on_to_their_room(cached, cache, tiny_backbone):
    cached(tiny_backbone, "spm")
    for entry in cache.iterdir():
        os.truncate(entry, entry.stat().st_size // 2)
    cached(tiny_backbone, cache_size=0)
    assert not list(cache.iterdir())


def test_renaming_moves_neither_a_drawn_split_nor_its_shots(
    evaluate, hard_task, cache, tiny_backbone, images_run
):
    run = partial(evaluate, hard_task / "train", tiny_backbone, shots=2, cache=cache)
    run()
    images_run.clear()
    for path in list(hard_task.glob("train/*/*")):
        path.rename(path.with_stem(f"x{7 - int(path.stem)}"))
    run()
    assert not images_run


def test_an_edit_moves_few_shots_of_a_given_split(cached, hard_task, tiny_backbone, images_run):
    for seed in range(3):
        cached(tiny_backbone, shots=2, seed=seed)
    shutil.move(hard_task / "train/blue/0.png", hard_task / "train/green/!.png")
    for seed in range(3):
        images_run.clear()
        cached(tiny_backbone, shots=2, seed=seed)
        assert len(images_run) <= 1


def test_shots_of_a_given_split_leave_the_other_files_unread(
    cached, hard_task, tiny_backbone, monkeypatch
):
    read, read_bytes = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path) or read_bytes(path))
    cached(tiny_backbone, shots=2)
    assert len(read.intersection(hard_task.glob("train/*/*"))) == 6


def test_shots_of_ready_features_do_not_follow_their_order(evaluate):
    generator = np.random.default_rng(0)
    labels = np.arange(300) % 3
    features = generator.normal(labels[:, None], 2, (300, 4)).astype(np.float32)
    train, test = (Split((), labels[rows], {"x": features[rows]}) for rows in np.s_[:90, 90:])
    tasks = [
        Task(name, name, ("a", "b", "c"), own, test)
        for name, own in {"forth": train, "back": train.take(np.arange(90)[::-1])}.items()
    ]
    (scores,) = evaluate(tasks, shots=1).scores.to_numpy()
    assert scores[0] == scores[1]


def test_a_read_only_cache_is_read(
    cached, cache, hard_task, tiny_backbone, images_run, monkeypatch
):
    def refusing(call):
        def guarded(path, *arguments, **options):
            if Path(path).is_relative_to(cache):
                raise OSError(errno.EROFS, "Read-only file system")
            return call(path, *arguments, **options)

        return guarded

    cached(tiny_backbone)
    new, entries = add_two(hard_task), set(cache.iterdir())
    with monkeypatch.context() as patch:  # Permissions would not stop root.
        for name in ("open", "utime", "unlink", "replace"):
            patch.setattr(os, name, refusing(getattr(os, name)))
        with pytest.warns(UserWarning, match="Read-only file system; it is only read") as notes:
            warm = cached(tiny_backbone, cache_size=0)
    assert (len(notes), len(images_run), set(cache.iterdir())) == (1, IMAGES + new, entries)
    assert outcome(warm) == outcome(cached(tiny_backbone, cache=None))


def test_info_shows_the_cache(univfast, hard_task, tmp_path):
    univfast("evaluate", hard_task, "--model=sift", "--encoder=fisher", "--out", tmp_path / "out")
    facts = json.loads(univfast("info", "--json")[1])
    stored = sum(path.stat().st_size for path in Path(facts["cache"]).iterdir())
    assert facts["cache_megabytes"] == round(stored / 1e6, 1) > 0


def test_adding_a_model_computes_only_that_model(cached, tiny_backbone, images_run):
    pixels = Backbone("pixels", nn.Flatten(), tiny_backbone.preprocessing)
    cached(tiny_backbone)
    images_run.clear()
    result = cached([tiny_backbone, pixels, (tiny_backbone, pixels)])
    assert images_run == ["pixels"] * IMAGES
    assert result.details["probes"]["tiny+pixels:avg"]["hard"]["dimension"] == 8 + 3 * 16 * 16


def other_weights(backbone, _task):
    backbone.network.conv.bias.data[0] += 1


def other_code(backbone, _task):
    backbone.network.relu.forward = torch.sigmoid


def other_preprocessing(backbone, _task):
    backbone.preprocessing = Preprocessing(input_size=(3, 16, 16), crop_pct=0.5)


def other_pixels_under_the_same_name_size_and_time(_backbone, task):
    path = task / "train/red/0.bmp"
    before = path.stat()
    Image.open(path).rotate(180).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def other_label(_backbone, task):
    (task / "train/green/7.png").rename(task / "train/red/!.png")  # Its row stays the same.


@pytest.mark.parametrize(
    "change",
    [
        other_weights,
        other_code,
        other_preprocessing,
        other_pixels_under_the_same_name_size_and_time,
        other_label,
        lambda *_: {"precision": "bfloat16"},
        lambda *_: {"seed": 1},
        lambda *_: {"shots": 5},
        lambda *_: {"probe": "logistic"},
    ],
)
def test_a_warm_cache_gives_what_none_would_after(cached, hard_task, tiny_backbone, change):
    Image.open(hard_task / "train/red/0.png").save(hard_task / "train/red/0.bmp")
    before = cached(tiny_backbone, "super")
    run = partial(cached, tiny_backbone, "super", **(change(tiny_backbone, hard_task) or {}))
    assert outcome(run()) == outcome(run(cache=None)) != outcome(before)


def test_a_named_model_is_known_by_its_weights(cached, checkpoint_model, images_run):
    before = cached(checkpoint_model, shots=2)
    save_file(timm.create_model("test_resnet").state_dict(), checkpoint_model.partition("=")[2])
    assert outcome(cached(checkpoint_model, shots=2)) != outcome(before)
    assert len(images_run) == 2 * (6 + 24)


def test_an_interrupted_run_resumes(cached, tiny_backbone, images_run):
    def interrupt(_, inputs):
        done.append(len(inputs[0]) if images_run else 0)
        if sum(done) > 40:
            raise KeyboardInterrupt

    done, cached = [], partial(cached, batch_size=4)
    hook = tiny_backbone.network.register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        cached(tiny_backbone, "fisher")
    images_run.clear()
    resumed = cached(tiny_backbone, "fisher")
    assert len(images_run) == IMAGES - 36
    assert outcome(resumed) == outcome(cached(tiny_backbone, "fisher", cache=None))


def flip_a_bit(contents):
    return [
        c[: len(c) // 2] + bytes([c[len(c) // 2] ^ 64]) + c[len(c) // 2 + 1 :] for c in contents
    ]


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda all_: [c[:-9] for c in all_], lambda all_: all_[1:] + all_[:1]],
    ids=["flipped", "cut", "swapped"],
)
def test_damaged_entries_are_computed_again(cached, cache, tiny_backbone, images_run, damage):
    expected = outcome(cached(tiny_backbone, "fisher"))
    entries = list(cache.iterdir())
    for entry, content in zip(entries, damage([e.read_bytes() for e in entries]), strict=True):
        entry.write_bytes(content)
    for _ in range(2):
        assert outcome(cached(tiny_backbone, "fisher")) == expected
        assert len(images_run) == 2 * IMAGES


def test_a_full_disk_costs_only_the_cache(cached, cache, tiny_backbone, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = outcome(cached(tiny_backbone, cache=None))
    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(UserWarning, match="cannot add to the cache.*No space") as notes:
        assert outcome(cached(tiny_backbone)) == expected
    assert (len(notes), list(cache.iterdir())) == (1, [])


def test_the_cache_leaves_the_last_of_a_disk_alone(cached, cache, tiny_backbone, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.warns(UserWarning, match="cannot add to the cache.*nearly full"):
        cached(tiny_backbone)
    assert not list(cache.iterdir())


def test_the_cache_gives_up_its_room_to_the_results(
    cached, cache, tiny_backbone, tmp_path, monkeypatch
):
    def full_while_anything_is_cached(_):
        if len(list(cache.iterdir())) > 1:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    cache.mkdir()
    save_file({"mine": torch.ones(3)}, stranger := cache / f"{'0' * 32}.safetensors")
    monkeypatch.setattr(os, "fsync", full_while_anything_is_cached)
    result = cached(tiny_backbone, out=tmp_path / "out")
    assert load_results(tmp_path / "out").scores.equals(result.scores)
    assert list(cache.iterdir()) == [stranger]


def test_rebuilt_kernels_compute_again(cached, tiny_backbone, images_run, tmp_path, monkeypatch):
    module, kernels = tmp_path / "_C.so", tmp_path / "_C.baseline.so"
    module.write_bytes(b"bindings")
    monkeypatch.setattr(caching, "find_spec", lambda _: SimpleNamespace(origin=module))
    monkeypatch.setattr(caching, "_software", caching._software.__wrapped__)
    for build, runs in (b"one", 1), (b"one", 1), (b"two", 2):
        kernels.write_bytes(build)
        cached(tiny_backbone)
        assert len(images_run) == runs * IMAGES


def test_runs_share_a_cache_at_the_same_time(cached, tiny_backbone):
    def run(_):
        return outcome(cached(Backbone("pixels", nn.Flatten(), tiny_backbone.preprocessing)))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, range(3)))
    assert together == [run(0)] * 3


def test_an_image_edited_during_the_run_is_not_cached(
    cached, hard_task, tiny_backbone, monkeypatch
):
    def edit_then_stream(*arguments, stream=Backbone.stream):
        shutil.copy(hard_task / "test/red/0.png", hard_task / "test/red/1.png")
        return stream(*arguments)

    monkeypatch.setattr(Backbone, "stream", edit_then_stream)
    with pytest.raises(ValueError, match=r"1\.png changed during the run"):
        cached(tiny_backbone)


def test_test_images_change_nothing_that_is_fitted(evaluate, make_task, tiny_backbone):
    tasks = [make_task("first", mislabelled=1), make_task("second", mislabelled=5, test_seed=2)]
    _, fitted = outcome(evaluate(tasks, tiny_backbone, ["avg", "spm", "fisher", "super"]))
    assert all(by_task["first"] == by_task["second"] for by_task in fitted.values())


def test_only_a_bounded_sample_of_maps_is_held(evaluate, hard_task, tiny_backbone, monkeypatch):
    held, fit = [], extract.fit_vocabulary

    def watched(sample, *settings):
        held.append(sum(batch.map.nbytes for batch in sample))
        return fit(sample, *settings)

    monkeypatch.setattr(extract, "MAX_HELD_BYTES", 10_000)
    monkeypatch.setattr(extract, "fit_vocabulary", watched)
    evaluate(hard_task, tiny_backbone, ["fisher", "super"], batch_size=3)
    assert held == [4 * 8 * 8 * 8 * 4]


def test_a_warm_rerun_loads_no_model_library(univfast, hard_task, checkpoint_model, tmp_path):
    arguments = ["evaluate", hard_task, "--model", checkpoint_model, "--device=cpu", "--out"]
    assert univfast(*arguments, tmp_path / "cold")[0] == 0
    command = [sys.executable, "-X", "importtime", "-m", "univfast", *arguments, tmp_path / "warm"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "torch" in imported
    assert imported.isdisjoint({"timm", "torchvision", "sklearn"})
    cold, warm = (
        json.loads((tmp_path / o / "results.json").read_bytes()) for o in ("cold", "warm")
    )
    assert cold == warm
    reports = {(tmp_path / out / "report.html").read_bytes() for out in ("cold", "warm")}
    assert len(reports) == 1


def test_a_record_of_another_version_is_refused(monkeypatch):
    content = Record({"k": np.array(5)}).to_bytes()
    assert Record.from_bytes(content).arrays["k"].shape == ()
    monkeypatch.setattr(records, "FORMAT_VERSION", 2)
    with pytest.raises(ValueError, match="format version 1"):
        Record.from_bytes(content)
