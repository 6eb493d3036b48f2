"""The measured time of each network is reported, and decides nothing."""

import time

import pytest
from torch import nn

from univfast.evaluation import plan
from univfast.features import Backbone


class Sleeper(nn.Module):
    def forward(self, images):
        time.sleep(0.004 * len(images))
        return images.flatten(1)


def test_the_time_is_that_of_one_image(evaluate, hard_task, tiny_backbone):
    result = evaluate(hard_task, Backbone("slow", Sleeper(), tiny_backbone.preprocessing))
    (part,) = result.details["models"]["slow"]
    assert 0.004 <= part["seconds_per_image"] < 0.032  # Under that of a batch.


@pytest.mark.parametrize("remembered", [True, False])
def test_a_new_time_leaves_the_cached_features(
    evaluate, hard_task, tiny_backbone, images_run, monkeypatch, tmp_path, remembered
):
    monkeypatch.setattr(plan, "time_per_image", lambda *_: 1.0)
    evaluate(hard_task, tiny_backbone, cache=tmp_path / "cache")
    images_run.clear()
    monkeypatch.setattr(plan, "time_per_image", lambda *_: 2.0)
    if not remembered:
        monkeypatch.setattr(plan.torch, "get_num_threads", lambda: 61)
    again = evaluate(hard_task, tiny_backbone, cache=tmp_path / "cache")
    assert again.details["models"]["tiny"][0]["seconds_per_image"] == (1.0 if remembered else 2.0)
    assert not images_run
