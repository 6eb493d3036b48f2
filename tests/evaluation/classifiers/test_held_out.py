"""What probes decide about rows that they have not seen, and the probabilities made from that."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, RidgeClassifier, RidgeClassifierCV
from sklearn.model_selection import LeaveOneGroupOut, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC
from torch.testing import assert_close

from univfast.common.sampling import some_groups, stratified_folds
from univfast.evaluation.classifiers import probes
from univfast.evaluation.classifiers.calibration import fit_temperature, probabilities
from univfast.evaluation.classifiers.heads import load_head
from univfast.evaluation.classifiers.probes import FOLDS, PROBES, fit_probe

every_probe = pytest.mark.parametrize("name", PROBES)


def clusters(count, classes, noise, width=20):
    generator, labels = np.random.default_rng(0), np.arange(count) % classes
    rows = generator.normal(generator.normal(size=(classes, width))[labels], noise)
    return torch.from_numpy(normalize(rows)).float(), labels


def tags(count):
    """Three labels, of which the last is rare."""
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(count, 10))
    labels = generator.normal(rows[:, :3], 0.5) > (0, 0.5, 1.5)
    return torch.from_numpy(normalize(rows)).float(), labels.astype(np.int64)


def peer_decisions(name, value, rows, labels, groups):
    folds = PredefinedSplit(stratified_folds(labels, FOLDS, 0, groups))
    if name == "knn":
        voter = KNeighborsClassifier(value, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
        return cross_val_predict(voter, rows, labels, cv=folds, method="predict_proba") - 0.5
    peer, cv = {
        "svm": (LinearSVC(C=value, tol=1e-8), folds),
        "logistic": (LogisticRegression(C=value, tol=1e-8), folds),
        "ridge": (RidgeClassifier(value), LeaveOneGroupOut().split(rows, groups=groups)),
    }[name]
    return cross_val_predict(peer, rows, labels, cv=cv, method="decision_function")


@pytest.mark.parametrize(("name", "classes"), [*((name, 3) for name in PROBES), ("svm", 2)])
def test_held_out_decisions_are_scikit_learns(name, classes):
    rows, labels = clusters(90, classes, noise=2)
    groups = np.arange(90) // 6
    probe = fit_probe(name, rows, labels, 0, groups)
    expected = peer_decisions(name, *probe.setting.values(), rows.double().numpy(), labels, groups)
    expected = np.stack([-expected, expected], 1) if expected.ndim == 1 else expected
    np.testing.assert_allclose(probe.held_out, expected, atol=2e-2)
    np.testing.assert_array_equal(probe.held_out_rows, np.arange(90))


@every_probe
def test_a_classes_only_group_is_not_held_out(name):
    rows, labels = clusters(30, 3, noise=1)
    probe = fit_probe(name, rows, labels, 0, np.where(labels == 2, -1, np.arange(30)))
    np.testing.assert_array_equal(np.isnan(probe.held_out).T, [labels == 2] * 3)


@every_probe
def test_a_huge_task_keeps_a_sample(name, monkeypatch):
    rows, labels = clusters(240, 4, noise=0.5)
    groups = np.arange(240) // 3
    monkeypatch.setitem(PROBES, name, replace(PROBES[name], values=(PROBES[name].unvalidated,)))
    whole = fit_probe(name, rows, labels, 0, groups)
    monkeypatch.setattr(probes, "MAX_HELD_OUT_DECISIONS", 60 * 4)
    sampled = fit_probe(name, rows, labels, 0, groups)
    assert np.bincount(groups[sampled.held_out_rows]).tolist().count(3) == 20
    np.testing.assert_allclose(sampled.held_out, whole.held_out[sampled.held_out_rows], atol=1e-5)


def test_a_sample_is_not_filled_by_one_large_group():
    groups = np.arange(1000) // 250
    assert np.bincount(groups[some_groups(np.arange(1000), 64, 0, groups)]).tolist() == [16] * 4


@pytest.mark.parametrize("width", [20, 89, 200])
def test_the_ridge_probe_is_scikit_learns(width):
    rows, labels = clusters(90, 4, noise=2, width=width)
    labels = labels.clip(max=2)
    probe = fit_probe("ridge", rows, labels, 0, balanced=True)
    peer = RidgeClassifierCV(PROBES["ridge"].values, class_weight="balanced")
    peer.fit(rows.double().numpy(), labels)
    assert probe.setting == {"alpha": peer.alpha_}
    np.testing.assert_allclose(probe.head(rows), peer.decision_function(rows.numpy()), atol=1e-4)


@pytest.mark.parametrize("shots", [1, 2])
def test_ridge_is_not_misled_by_tiny_classes(shots):
    """Its largest penalty would give every image to the one large class."""
    rows, labels = clusters(1000, 10, noise=1, width=50)
    train = np.union1d(np.arange(10 * shots), np.arange(0, 60, 10))
    head = fit_probe("ridge", rows[train], labels[train], 0).head
    assert (head(rows[100:]).argmax(1).numpy() == labels[100:]).mean() > 0.75


def test_the_ridge_probe_loads_no_scikit_learn():
    script = """
import sys, numpy, torch
from univfast.evaluation.classifiers.probes import fit_probe
fit_probe("ridge", torch.eye(6), numpy.arange(6) % 2, 0)
assert "sklearn" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


@every_probe
@pytest.mark.parametrize("noise", [1, 2, 4])
def test_the_mean_confidence_is_the_accuracy(name, noise):
    rows, labels = clusters(5000, 5, noise)
    head = fit_probe(name, rows[:600], labels[:600], 0).head
    decisions = head(rows[600:])
    confidences, predictions = head.probabilities(decisions).max(dim=1)
    right = predictions.numpy() == labels[600:]
    assert torch.equal(predictions, decisions.argmax(1))
    assert confidences.mean().item() == pytest.approx(right.mean(), abs=0.05)


@every_probe
def test_a_labels_mean_probability_is_its_frequency(name):
    rows, labels = tags(5000)
    head = fit_probe(name, rows[:600], labels[:600], 0).head
    decisions = head(rows[600:])
    chances = head.probabilities(decisions)
    assert torch.equal(chances > 0.5, decisions > 0)
    np.testing.assert_allclose(chances.mean(0), labels[600:].mean(0), atol=0.04)
    assert ((chances.numpy() - labels[600:]) ** 2).mean() < 0.75 * labels.var(0).mean()


def test_ten_right_answers_do_not_make_it_certain():
    decisions, truth = torch.eye(10), torch.arange(10)
    temperature = fit_temperature(decisions, truth, torch.tensor(1.0))
    assert_close(
        probabilities(decisions, temperature).diag(), torch.full((10,), 11 / 12), rtol=1e-3, atol=0
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.sampled_from([1, 2, 30]),
    scale=st.sampled_from([0, 1e-6, 1, 1e6]),
    skill=st.sampled_from([-9, 0, 9]),
    held_out=st.sampled_from([0, 0.5, 1]),
    multilabel=st.booleans(),
)
def test_no_calibration_changes_an_answer(rows, scale, skill, held_out, multilabel):
    generator = torch.Generator().manual_seed(0)
    members = torch.eye(3)[torch.arange(rows) % 3]
    decisions = scale * (torch.randn(rows, 3, generator=generator) + skill * (members - 0.5))
    known = decisions.masked_fill(torch.arange(rows)[:, None] >= held_out * rows, torch.nan)
    truth, shape = (members.bool(), (2, 3)) if multilabel else (members.argmax(1), ())
    temperature = fit_temperature(known, truth, torch.full(shape, scale or 1.0))
    chances = probabilities(decisions, temperature)
    assert ((chances >= 0) & (chances <= 1)).all()
    if multilabel:
        assert torch.equal(chances > 0.5, decisions > 0)
    else:
        assert torch.equal(chances.argmax(1), decisions.argmax(1))


class Confident(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, features):
        return self.head.probabilities(self.head(features))


@pytest.mark.parametrize("name", ["ridge", "knn"])
@pytest.mark.parametrize("multilabel", [False, True])
def test_a_head_is_stored_and_exported_with_its_temperature(name, multilabel):
    rows, labels = tags(90) if multilabel else clusters(90, 3, noise=2)
    head = fit_probe(name, rows[:60], labels[:60], 0).head
    loaded, any_batch = Confident(load_head(head.state_dict())), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(loaded, (rows[:2].clone(),), dynamic_shapes=any_batch)
    assert "univfast" not in str(program.graph)
    assert_close(program.module()(rows[60:]), Confident(head)(rows[60:]))


@every_probe
@pytest.mark.parametrize("multilabel", [False, True])
def test_a_head_stored_without_a_temperature_gives_probabilities(name, multilabel):
    rows, labels = tags(300) if multilabel else clusters(300, 3, noise=1)
    stored = fit_probe(name, rows[:150], labels[:150], 0).head.state_dict()
    del stored["temperature"]
    chances = Confident(load_head(stored, multilabel))(rows[150:]).numpy()
    truth = labels[150:] if multilabel else np.eye(3)[labels[150:]]
    assert np.allclose(chances.sum(1), 1) != multilabel
    assert ((chances - truth) ** 2).mean() < truth.var(0).mean()
