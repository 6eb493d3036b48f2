"""Work overlaps where it can, and none is done twice."""

import threading
from collections import Counter
from itertools import count

import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from univfast.common.processes import ProcessGroup
from univfast.common.records import Record
from univfast.data.images.reduced import ReducedImage
from univfast.evaluation import extract, plan
from univfast.evaluation.plan import scan, settings
from univfast.evaluation.rows import RowTables
from univfast.features import Backbone
from univfast.features.backbones import precision

IMAGES = 48
PATIENCE = 30  # Seconds, which pass only if a test fails.


class Calls:
    """Counts the calls of a function, in any thread."""

    def __init__(self, monkeypatch, owner, name):
        self.arguments, self._changed, call = [], threading.Condition(), getattr(owner, name)

        def counted(*arguments, **options):
            result = call(*arguments, **options)
            with self._changed:
                self.arguments.append(arguments)
                self._changed.notify_all()
            return result

        monkeypatch.setattr(owner, name, counted)

    def reach(self, number):
        with self._changed:
            return self._changed.wait_for(lambda: len(self.arguments) >= number, PATIENCE)


def test_the_first_pass_runs_during_the_imports(evaluate, hard_task, tiny_backbone, monkeypatch):
    decodes, waits = Calls(monkeypatch, scan, "decode"), []
    monkeypatch.setattr(plan, "_import_libraries", lambda _: waits.append(decodes.reach(IMAGES)))
    overlapped = evaluate(hard_task, tiny_backbone)._summary()
    assert waits == [True]
    assert set(Counter(call[0] for call in decodes.arguments if len(call) > 1).values()) == {1}

    def fail_off_the_scan(scanner, *arguments, summarise=scan.Scanner._summarise):
        return summarise(scanner, *arguments) if next(attempts) else 1 / 0

    attempts = count()
    monkeypatch.setattr(plan, "_import_libraries", lambda _: None)
    monkeypatch.setattr(scan.Scanner, "_summarise", fail_off_the_scan)
    unaided = evaluate(hard_task, tiny_backbone)._summary()
    assert (unaided["scores"], unaided["fitted"]) == (overlapped["scores"], overlapped["fitted"])


def test_a_bad_argument_does_not_wait_for_the_first_pass(evaluate, hard_task, monkeypatch):
    def slow(*_):
        started.append(threading.current_thread())
        threading.Event().wait(0.2)

    started = []
    monkeypatch.setattr(scan.Scanner, "_summarise", slow)
    with pytest.raises(ValueError, match="the reference 'other' is not one of"):
        evaluate(hard_task, "color", reference="other")
    assert len(started) < IMAGES / 2
    assert not any(thread.is_alive() for thread in started)


def test_a_network_is_tuned_once(evaluate, hard_task, checkpoint_model, monkeypatch):
    monkeypatch.setattr(settings, "choose_precision", lambda *_: "bfloat16")
    monkeypatch.setattr(precision, "MAX_DRIFT", np.inf)
    tunings = Calls(monkeypatch, Backbone, "for_inference")
    assert evaluate(hard_task, checkpoint_model).details["settings"]["precision"] == "bfloat16"
    assert len(tunings.arguments) == 1


def test_equal_damaged_files_are_each_named(evaluate, hard_task, tiny_backbone, images_run):
    paths = [hard_task / "train/red/a.png", hard_task / "test/blue/b.png"]
    for path in paths:
        path.write_bytes((hard_task / "train/red/0.png").read_bytes()[:-300])
    with pytest.raises(ValueError, match="truncated") as caught:
        evaluate(hard_task, tiny_backbone)
    assert [str(caught.value).count(f"cannot read the image {p}: ") for p in paths] == [1, 1]
    assert not images_run


def test_decoding_runs_ahead_across_chunks(evaluate, hard_task, tiny_backbone, monkeypatch):
    """A network that is not copied takes the path of a GPU. Storing is the slow consumer."""
    reads, stored, add = Calls(monkeypatch, ReducedImage, "read"), [], RowTables.add

    def slow_add(tables, rows, record):
        if "avg" in record.arrays:
            stored.append(len(rows))
            assert reads.reach(min(sum(stored) + 8, IMAGES))
            assert len(reads.arguments) <= sum(stored) + 8
        add(tables, rows, record)

    monkeypatch.setattr(extract, "CHUNK_IMAGES", 12)
    monkeypatch.setattr(RowTables, "add", slow_add)
    evaluate(hard_task, tiny_backbone, batch_size=4)
    assert stored == [12] * 4


@pytest.mark.filterwarnings("ignore:.*leaving out")
def test_an_edit_compares_only_new_pairs(evaluate, tiny_backbone, tmp_path, monkeypatch):
    def write(number):
        photo = Image.fromarray(skimage.data.astronaut()[50 * number :, 40 * number :][:96, :96])
        for split, image in {"train": photo, "test": photo.resize((72, 72))}.items():
            (folder := task / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{number}.jpg", quality=90)
        photo.rotate(90).save(folder / f"turned{number}.jpg")

    def left_out(cache):
        return evaluate(task, tiny_backbone, cache=cache).details["tasks"]["task"]["left_out"]

    task = tmp_path / "task"
    for number in range(4):
        write(number)
    assert len(left_out(tmp_path / "cache")) == 4
    write(4)
    decodes = Calls(monkeypatch, scan, "decode")
    warm = left_out(tmp_path / "cache")
    in_full = Counter(call[0].name for call in decodes.arguments if len(call) == 1)
    assert in_full["4.jpg"] == 2
    assert in_full.total() <= 2 + 4  # The new pair, and its look-alikes.
    assert len(warm) == 5
    assert warm == left_out(None)


@given(st.integers(2, 4).flatmap(lambda n: st.lists(st.tuples(*[st.booleans()] * n), min_size=1)))
def test_each_item_is_dealt_once_and_to_one_who_has_it(at_hand):
    def share(rank):
        group = ProcessGroup()
        group.rank, group.size = rank, len(held)
        group.all_gather = lambda _: [Record({"marks": own}) for own in held]
        return group.deal(held[rank])

    held = np.array(at_hand).T
    shares = np.stack([share(rank) for rank in range(len(held))])
    assert (shares.sum(axis=0) == 1).all()
    assert ((shares & held).any(axis=0) == held.any(axis=0)).all()
    held[:] = False
    assert np.ptp([share(rank).sum() for rank in range(len(held))]) <= 1
