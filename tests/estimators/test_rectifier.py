import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

import univfast as uf


def predictions(count, experts=2, classes=6, seed=0, margin=2.0):
    """Logits that are calibrated as they stand, and their labels."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, classes, count)
    noise = generator.normal(size=(count, experts, classes))
    return margin * (noise + margin * np.eye(classes)[labels, None]), labels


def probabilities(*arguments, **options):
    logits, labels = predictions(*arguments, **options)
    return softmax(logits, 2), labels


def partly_confused(count, seed):
    """An expert that swaps classes 0 and 1."""
    P, labels = probabilities(count, 1, seed=seed, margin=3.0)
    return P[:, 0, [1, 0, 2, 3, 4, 5]], labels


def rectify(P, bank, labels, k, alpha, bandwidth):
    keys, bank_keys = (np.sqrt(some).reshape(len(some), -1) for some in (P, bank))
    return uf.ops.rectify(P.mean(1), keys, bank_keys, labels, k, alpha, bandwidth)


@given(st.integers(0, 1000), st.integers(2, 14), st.booleans())
def test_losses_are_those_of_the_op_with_each_item_deleted(seed, count, duplicates):
    P, labels = probabilities(count, seed=seed)
    if duplicates:
        P[: count // 2 + 2] = P[0]
    rectifier = uf.Rectifier(ks=(1, 5), alphas=(0, 0.3, 1), bandwidths=(0.1, 1)).fit(P, labels)
    k, alpha, bandwidth = rectifier.settings_.T
    for item, losses in enumerate(rectifier.losses_):
        rest = np.arange(count) != item
        out = rectify(P[[item] * len(k)], P[rest], labels[rest], k.astype(int), alpha, bandwidth)
        expected = np.square(out - np.eye(6)[labels[item]]).sum(1)
        np.testing.assert_allclose(losses, expected, atol=1e-9)


@pytest.mark.parametrize("adaptive", [False, True])
def test_predictions_use_the_setting_with_the_least_loss(adaptive):
    (bank, labels), (P, _) = probabilities(300, margin=1.0), probabilities(40, seed=1)
    rectifier = uf.Rectifier(adaptive).fit(bank, labels)
    distances = np.square(np.sqrt(P)[:, None] - np.sqrt(bank)).sum((2, 3))
    judges = distances.argsort(1)[:, : 50 if adaptive else None]
    k, alpha, bandwidth = rectifier.settings_[rectifier.losses_[judges].mean(1).argmin(1)].T
    assert (len(set(alpha)) > 1) == adaptive
    expected = rectify(P, bank, labels, k.astype(int), alpha, bandwidth)
    np.testing.assert_allclose(rectifier.predict_proba(P), expected, atol=1e-12)


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_planted_confusion_is_undone(adaptive):
    P, labels = partly_confused(500, 1)
    assert np.mean(P.argmax(1) == labels) < 0.7
    bank = partly_confused(600, 0)
    assert uf.Rectifier(adaptive).fit(*bank).score(P, labels) > 0.9
    assert uf.Rectifier(adaptive, alphas=[0]).fit(*bank).score(P, labels) < 0.7


def test_the_explanation_adds_up_to_the_prediction():
    (bank, labels), (P, truth) = partly_confused(600, 0), partly_confused(50, 1)
    rectifier = uf.Rectifier().fit(bank, labels)
    why = rectifier.explain(P)
    votes = np.einsum("qk,qkc->qc", why.shares, np.eye(6)[labels[why.items]])
    np.testing.assert_allclose((1 - why.settings[:, 1:2]) * P + votes, rectifier.predict_proba(P))
    np.testing.assert_array_equal(why.rectified, rectifier.predict_proba(P))
    assert np.mean(why.labels[truth < 2, 0] == truth[truth < 2]) > 0.8


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_layer_agrees_and_passes_gradients_at_zero(adaptive, device):
    bank, labels = probabilities(200)
    rectifier = uf.Rectifier(adaptive, weights=[3, 1], alphas=[0.2]).fit(bank, labels)
    P = torch.eye(6, dtype=torch.float64, device=device).view(3, 2, 6).requires_grad_()
    out = rectifier.as_layer().to(device)(P)
    torch.testing.assert_close(out, rectifier.predict_proba(P))
    out.sum().backward()
    torch.testing.assert_close(P.grad, P.new_tensor([[0.6], [0.2]]).expand_as(P))


def test_chunks_and_array_kinds_change_nothing(monkeypatch, device):
    P, labels = probabilities(100)
    expected = uf.Rectifier().fit(P, labels).predict_proba(P)
    monkeypatch.setattr("univfast.estimators.rectifier._CHUNK_ROWS", 7)
    tensor = torch.tensor(P, device=device)
    rectifier = uf.Rectifier().fit(tensor, torch.tensor(labels))
    np.testing.assert_allclose(rectifier.predict_proba(tensor).cpu(), expected)
    assert rectifier.predict_proba(P[:0]).shape == (0, 6)


@pytest.mark.parametrize("estimator", [uf.Rectifier(), uf.Rectifier(False), uf.WeightedFusion()])
def test_named_classes_survive_saving(estimator, tmp_path):
    P, labels = probabilities(120, margin=3.0)
    names = np.array(list("abcdef"))[labels]
    fitted = clone(estimator).fit(np.float32(P), names)
    fitted.save(tmp_path / "model")
    loaded = type(estimator).load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(P), fitted.predict_proba(P))
    assert loaded.score(P, names) > 0.95


def test_fusion_finds_planted_temperatures_and_drops_noise():
    logits, labels = predictions(4000, 3, margin=1.5)
    logits[:, 2] = np.random.default_rng(1).normal(size=(4000, 6))
    fusion = uf.WeightedFusion("scores").fit(logits * [[0.01], [30], [1]], labels)
    np.testing.assert_allclose(fusion.temperatures_[:2], [0.01, 30], rtol=0.06)
    np.testing.assert_allclose(fusion.weights_, [0.5, 0.5, 0], atol=0.05)


@given(st.integers(0, 1000))
def test_fusion_is_no_worse_than_its_best_expert(seed):
    P, labels = probabilities(60, 3, seed=seed, margin=1.0)
    fusion = uf.WeightedFusion().fit(P, labels)
    best = min(log_loss(labels, P[:, expert], labels=range(6)) for expert in range(3))
    assert log_loss(labels, fusion.predict_proba(P), labels=range(6)) <= best + 1e-5


@pytest.mark.parametrize("experts", [2, 3])
def test_binary_decisions_are_fused_and_not_taken_for_one_experts_classes(experts):
    logits, labels = predictions(400, experts, classes=2, margin=1.0)
    decisions = logits[..., 1] - logits[..., 0]
    with pytest.raises(ValueError, match=r"Pass P\[:, :, None\]"):
        uf.WeightedFusion("scores").fit(decisions, labels)
    fused = uf.WeightedFusion("scores").fit(decisions[..., None], labels)
    expected = uf.WeightedFusion("scores").fit(logits, labels).predict_proba(logits)
    np.testing.assert_allclose(fused.predict_proba(decisions[..., None]), expected, atol=1e-6)


@pytest.mark.parametrize("experts", [2, 3])
def test_binary_decisions_are_noticed_beside_a_loud_and_useless_expert(experts):
    logits, labels = predictions(400, experts, classes=2, margin=1.0)
    decisions = logits[..., 1] - logits[..., 0]
    decisions[:, 0] = 30 * np.roll(decisions[:, 0], 1)
    with pytest.raises(ValueError, match="decisions between two classes"):
        uf.WeightedFusion("scores").fit(decisions, labels)


@pytest.mark.parametrize("estimator", [uf.Rectifier, uf.WeightedFusion])
def test_labels_from_one_without_their_last_class_are_not_taken_for_columns(estimator):
    P, labels = probabilities(300)
    with pytest.raises(ValueError, match="pass y - 1"):
        estimator().fit(P[labels < 5], labels[labels < 5] + 1)
    without_first = P[labels > 0], labels[labels > 0]
    assert estimator().fit(*without_first).score(*without_first) > 0.8


@given(st.integers(0, 999), st.integers(2, 200), st.sampled_from([0.1, 1, 3]))
def test_one_experts_logits_for_two_classes_are_still_taken(seed, count, margin):
    logits, labels = predictions(count, 1, classes=2, seed=seed, margin=margin)
    for scores in logits[:, 0] - logits[:, 0, :1], logits[:, 0] - logits[:, 0].mean(1)[:, None]:
        assert uf.WeightedFusion("scores").fit(scores, labels).weights_.tolist() == [1]


@pytest.mark.parametrize("estimator", [uf.Rectifier, uf.WeightedFusion])
def test_bad_input_is_named(estimator):
    P, labels = probabilities(30)
    for table, y, message in [
        (2 * P, labels, r"P\[0, 0\] sums to 2"),
        (np.log(P), labels, r"P\[0, 0, 0\] is -"),
        (P * np.nan, labels, "is nan"),
        (P[:, 0, 0], labels, "must have shape"),
        (P, labels[1:], "got 30 and 29"),
        (P, labels % 2 + 7, "column numbers from 0 to 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator().fit(table, y)
    with pytest.raises(NotFittedError):
        estimator().predict(P)
    with pytest.raises(ValueError, match=r"shape \[n, 2, 6\]"):
        estimator().fit(P, labels).predict(P[:, 0])


@pytest.mark.parametrize(
    "setting", [{"weights": [1]}, {"weights": [0, 0]}, {"ks": []}, {"alphas": [2]}, {"n_judges": 0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        uf.Rectifier(**setting).fit(*probabilities(30))


def test_the_layer_takes_numpy_arrays():
    P, labels = probabilities(30)
    rectifier = uf.Rectifier().fit(P, labels)
    np.testing.assert_allclose(rectifier.as_layer()(P), rectifier.predict_proba(P))
