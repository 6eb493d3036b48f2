"""Each method beats its baseline on a problem built for it, and only with its key term."""

import numpy as np
import pytest
import torch
from sklearn.preprocessing import normalize

from univfast.fewshot import DAP, LatentAttributes, SSVoc, WMMVoc
from univfast.fewshot.embedding import vocabulary_informed

RIDGE = {"alpha": 1, "epsilon": 0}


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def accuracy(model, X, y, among):
    return 100 * np.mean(model.predict(X, among) == y)


def test_dap_finds_classes_by_attributes_that_few_base_classes_have(generator):
    """Regression all but ignores a rare attribute, and so do posteriors without their priors."""
    common = generator.random((64, 4)) < 0.5
    common[60:] = common[60]  # The novel classes differ only in the rare ones.
    rare = np.vstack([np.eye(60, 2), [[0, 0], [0, 1], [1, 0], [1, 1]]])
    table, novel = np.hstack([common, ~common, rare]), range(60, 64)
    y, truth = np.arange(60).repeat(20), np.repeat(novel, 100)
    noise = [2] * 8 + [0.35] * 2
    X, test = (table[z] + noise * generator.normal(size=(len(z), 10)) for z in (y, truth))

    ridge = accuracy(SSVoc(**RIDGE).fit(X, y, table, novel), test, truth, "novel")
    dap = DAP(C=100).fit(X, y, table, novel)
    assert accuracy(dap, test, truth, "novel") > ridge + 15
    dap.priors_[:] = 0.5
    assert accuracy(dap, test, truth, "novel") < ridge + 15


def test_latent_topics_learn_from_one_shot_what_no_attribute_names(generator):
    """Two topics are named, and four are not. The novel classes differ only in the latter."""
    named = np.eye(2)[[0, 1] * 4 + [0] * 4]
    mixtures = np.hstack([named, np.eye(4)[[0, 0, 1, 1, 2, 2, 3, 3, 0, 1, 2, 3]]])
    y, truth, novel = np.arange(8).repeat(10), np.tile(range(8, 12), 30), range(8, 12)
    X, test = (generator.poisson(1 + 10 * mixtures[z].repeat(3, 1)) for z in (y, truth))

    def one_shot(model):
        model.fit(X, y, named, novel, shots=(test[:4], truth[:4]))
        return accuracy(model, test[4:], truth[4:], "novel")

    on, off = LatentAttributes(rounds=5), LatentAttributes(class_topics=0, free_topics=0, rounds=5)
    assert one_shot(on) > one_shot(DAP()) + 40 > one_shot(off)


def test_ss_voc_keeps_items_from_words_that_have_no_images(generator):
    """Each class's name has near twins in the vocabulary, as a word has its inflections."""
    names = normalize(generator.normal(size=(30, 12)))
    endings = generator.normal(size=12) + 0.3 * generator.normal(size=(5, 12))
    words = np.vstack([names, *(names + 0.15 * normalize(endings)[:, None])])
    y = np.arange(30).repeat(10)
    X, test = names[y] + 0.15 * generator.normal(size=(2, len(y), 12))

    def named(model, vocabulary=words):
        return 100 * np.mean(model.fit(X, y, vocabulary).search(test, words, 1)[0][:, 0] == y)

    clearly_better = named(SSVoc(**RIDGE)) + 15
    assert named(SSVoc()) > clearly_better  # So the default margin is wide enough to act.
    assert named(SSVoc(), vocabulary=names) < clearly_better
    assert named(SSVoc(margin=0)) < clearly_better


def test_wmm_voc_spends_its_precision_where_words_are_crowded(generator, monkeypatch):
    """Isolated classes look only roughly like their words. Fitting them bends the map."""
    crowd = np.eye(8)[0] + 0.06 * generator.normal(size=(80, 8))
    words = np.vstack([normalize(generator.normal(size=(10, 8))), normalize(crowd)])
    looks = words + 0.3 * generator.normal(size=words.shape) * (np.arange(90) < 10)[:, None]
    y, novel = np.arange(40).repeat(3), range(40, 90)
    X = looks[y] + 0.01 * generator.normal(size=(len(y), 8))

    def zero_shot(method, epsilon):
        model = method(alpha=1, epsilon=epsilon, penalty=0.01).fit(X, y, words, novel)
        return accuracy(model, looks[novel], novel, "novel")

    clearly_better = max(zero_shot(SSVoc, epsilon) for epsilon in (0, 0.3, 1)) + 15
    assert zero_shot(WMMVoc, 0.3) > clearly_better
    monkeypatch.setattr(vocabulary_informed, "weibull_median", lambda rows: torch.ones(len(rows)))
    assert zero_shot(WMMVoc, 0.3) < clearly_better
