"""Version 1 results get the very features that their probes were fitted to, or none."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from version1_networks import HERE, PIXELS, answers, log_softmax, noise, shufflenet, source_of

from univfast.evaluation.predictor.restore import restore_backbone
from univfast.features import Backbone, Embedder

CARDS = json.loads((HERE / "version1.json").read_text())
ANSWERS = load_file(HERE / "version1.safetensors")


def restore(name, source, encoder="avg", dimension=None, version=1, **changes):
    card = CARDS[name] | changes
    return restore_backbone(
        name, card, source, encoder=encoder, dimension=dimension, format_version=version
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "encoders"),
    [
        ("plain", "avg spm cbs"),
        ("sound", "avg cbs"),
        ("log-softmax", "spm"),
        ("parallel", "spm"),
        ("parallel layer", "avg spm"),
        ("cut", "avg"),
        ("levit", "avg cbs"),
        ("hiera", "avg spm"),
        ("hiera layer", "avg"),
    ],
)
def test_a_sound_pair_gets_the_features_that_it_had(name, encoders, tmp_path):
    source = source_of(name, tmp_path)
    for encoder in encoders.split():
        found = answers(restore(name, source, encoder))
        assert_close(found[encoder], ANSWERS[f"{name}:{encoder}"])


@pytest.mark.parametrize(
    ("name", "encoder", "reason"),
    [
        ("log-softmax", "avg", "class scores"),
        ("parallel", "avg", "class scores"),
        ("cut", "cbs", "taken for its class scores"),
        ("levit", "fisher", "from 'stem', was not a late stage"),
        ("hiera layer", "spm", "cells in place"),
        ("average", "avg", "other weights in it"),
        ("deeper", "avg", r"layer3\.1"),
        ("googlenet", "avg", "transform_input"),
    ],
)
def test_a_faulty_pair_asks_for_a_new_evaluation(name, encoder, reason, tmp_path):
    with pytest.raises(ValueError, match=f"{reason}.*evaluate it again"):
        restore(name, source_of(name, tmp_path), encoder)


def test_the_record_decides_and_not_how_the_network_is_passed_today(tmp_path):
    backbone = restore("parallel layer", Backbone("other", shufflenet(), layer="stage2"), "spm")
    assert backbone.preprocessing == PIXELS
    assert_close(answers(backbone)["spm"], ANSWERS["parallel layer:spm"])
    assert_close(
        answers(restore("plain", nn.DataParallel(shufflenet())))["avg"], ANSWERS["plain:avg"]
    )
    with pytest.raises(ValueError, match="class scores"):
        restore("parallel", shufflenet())
    smaller = CARDS["sound"]["preprocessing"] | {"input_size": [3, 96, 96]}
    backbone = restore("sound", source_of("sound", tmp_path), preprocessing=smaller)
    assert backbone.preprocessing.input_size == (3, 96, 96)


def test_newer_results_check_the_network_against_its_card(tmp_path):
    assert restore("log-softmax", log_softmax(), dimension=12, version=2).has_classifier
    with pytest.raises(ValueError, match="gave 5 features, and now gives 12"):
        restore("log-softmax", log_softmax(), dimension=5, version=2)
    with pytest.raises(ValueError, match="no longer has the layers"):
        restore("levit", source_of("levit", tmp_path), "spm", version=2)
    with pytest.raises(ValueError, match="not the ones that were evaluated"):
        restore("plain", log_softmax(), version=2)
    with pytest.raises(ValueError, match="was a Python module"):
        restore("plain", None, version=2)


def test_a_module_from_an_early_file_answers_as_it_did_and_a_new_one_rightly(tmp_path):
    images, path = noise(0, 1, 3, 64, 64), tmp_path / "again.safetensors"
    old = Embedder.load(HERE / "version1_embedder.safetensors", log_softmax())
    old.save(path)
    for module in (old, Embedder.of(old), Embedder.load(path, log_softmax())):
        assert_close(module(images), ANSWERS["log-softmax:avg"])
    Embedder(log_softmax(), PIXELS).save(path)
    assert_close(Embedder.load(path, log_softmax())(images), ANSWERS["plain:avg"])
