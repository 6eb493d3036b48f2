import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from univfast import ops
from univfast.data import WordVectors
from univfast.fewshot import DAP, LatentAttributes, SSVoc, WMMVoc
from univfast.fewshot.embedding import descriptions

# 35 classes, each with three of seven attributes. Features are noisy copies of those.
GENERATOR = np.random.default_rng(0)
CODES = GENERATOR.permutation([np.eye(7)[[*c]].sum(0) for c in itertools.combinations(range(7), 3)])
NAMES = np.array([f"class {c:02}" for c in range(35)])
TABLE, BASE, NOVEL = pd.DataFrame(CODES, NAMES), NAMES[:28], NAMES[:27:-1]
METHODS = [DAP(), LatentAttributes(class_topics=0, free_topics=0, rounds=5), SSVoc(), WMMVoc()]


def items(classes, count):
    y = classes.repeat(count)
    return TABLE.loc[y].to_numpy().repeat(2, 1) + 0.3 * GENERATOR.random((len(y), 14)), y


TRAIN, SEEN, UNSEEN = items(BASE, 4), items(BASE, 2), items(NOVEL, 6)


@pytest.fixture(scope="module", params=METHODS, ids=lambda method: type(method).__name__)
def model(request):
    return clone(request.param).fit(*TRAIN, TABLE, NOVEL)


def test_every_use(model):
    assert list(model.classes_) == [*BASE, *NOVEL]
    for among, (X, y) in [("base", SEEN), ("novel", UNSEEN), ("all", SEEN), ("all", UNSEEN)]:
        np.testing.assert_array_equal(model.predict(X, among), y)
    assert set(model.predict(UNSEEN[0], "base")) <= set(BASE)
    assert set(model.predict(SEEN[0], "novel")) <= set(NOVEL)

    names, scores = model.search(UNSEEN[0], TABLE.loc[NOVEL], 3)
    np.testing.assert_array_equal(names[:, 0], UNSEEN[1])
    wanted = -np.sort(-model.decision_function(UNSEEN[0], "novel"))[:, :3]
    np.testing.assert_allclose(scores, wanted, atol=1e-4)


def test_one_shot_corrects_a_misleading_description(model):
    """Two novel classes look like each other's description, and show it in a feature."""
    X, y = UNSEEN[0][:12], UNSEEN[1][:12][::-1]
    marks = 2 * np.eye(2).repeat(6, 0)
    base, X = np.pad(TRAIN[0], ((0, 0), (0, 2))), np.hstack([X, marks])
    plain = clone(model).fit(base, TRAIN[1], TABLE, NOVEL[:2])
    taught = clone(model).fit(base, TRAIN[1], TABLE, NOVEL[:2], shots=(X[::6], y[::6]))
    assert (plain.predict(X, "novel") != y).all()
    assert (taught.predict(X, "novel") == y).all()


def test_saves_and_loads(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.classes_, model.classes_)
    X = UNSEEN[0]
    np.testing.assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    np.testing.assert_array_equal(loaded.search(X, TABLE)[0], model.search(X, TABLE)[0])


def test_forms_of_input_and_units_do_not_matter(model):
    wanted = model.decision_function(UNSEEN[0])
    X, y = torch.tensor(1e3 * TRAIN[0]), torch.tensor(NAMES.searchsorted(TRAIN[1]))
    with torch.inference_mode():
        numbered = clone(model).fit(X, y, torch.tensor(CODES), range(34, 27, -1))
    found = numbered.decision_function(torch.tensor(1e3 * UNSEEN[0]))
    np.testing.assert_allclose(found.numpy(), wanted, atol=0.01 * abs(wanted).max())
    assert numbered.predict(1e3 * UNSEEN[0][:1]).tolist() == [34]
    named = clone(model).fit(TRAIN[0], pd.Series(TRAIN[1]), WordVectors(NAMES, CODES), [*NOVEL])
    np.testing.assert_array_equal(named.decision_function(UNSEEN[0]), wanted)
    assert model.predict(np.empty((0, 14))).shape == (0,)
    assert model.search(np.empty((0, 14)), TABLE)[0].shape == (0, 5)


def test_a_dict_gives_a_row_for_each_class(model):
    """pandas would read it as columns."""
    named = clone(model).fit(*TRAIN, dict(zip(NAMES, torch.tensor(CODES), strict=True)), NOVEL)
    np.testing.assert_array_equal(named.prototypes_, model.prototypes_)
    found = model.search(UNSEEN[0], dict(enumerate(CODES[::-1][:7])), 1)[0]
    np.testing.assert_array_equal(NOVEL[found[:, 0]], UNSEEN[1])


def test_errors_name_the_class(model):
    fit = clone(model).fit
    with pytest.raises(ValueError, match="'class 03' is both base and novel"):
        fit(*TRAIN, TABLE, ["class 30", "class 03"])
    with pytest.raises(ValueError, match="'yak' has no row"):
        fit(*TRAIN, TABLE, ["yak"])
    with pytest.raises(ValueError, match="no word vector for 'class 00'"):
        fit(*TRAIN, WordVectors(NAMES[1:], CODES[1:]))
    with pytest.raises(ValueError, match="class -1 has no row"):
        fit(TRAIN[0], NAMES.searchsorted(TRAIN[1]), CODES, [-1])
    with pytest.raises(ValueError, match="'class 34' has"):
        fit(*TRAIN, TABLE.drop("class 34").reindex(NAMES), NOVEL)
    with pytest.raises(ValueError, match="'class 34' is in shots, but not in novel"):
        fit(*TRAIN, TABLE, NOVEL[1:], shots=(UNSEEN[0][:1], UNSEEN[1][:1]))
    with pytest.raises(ValueError, match="'class 00' has two descriptions"):
        fit(*TRAIN, pd.concat([TABLE, TABLE]))


def test_other_bad_input(model):
    with pytest.raises(NotFittedError):
        clone(model).predict(SEEN[0])
    with pytest.raises(ValueError, match=r"X must have shape \[n, 14\]"):
        model.predict(SEEN[0][:, 1:])
    with pytest.raises(ValueError, match="NaN"):
        model.predict(SEEN[0] * np.nan)
    with pytest.raises(ValueError, match="among must be"):
        model.predict(SEEN[0], "unseen")
    with pytest.raises(ValueError, match="k is 36, but the vocabulary has 35"):
        model.search(SEEN[0], TABLE, 36)
    with pytest.raises(ValueError, match="has 6 dimensions"):
        model.search(SEEN[0], CODES[:, 1:])
    with pytest.raises(TypeError, match="names in the index"):
        model.search(SEEN[0], TABLE.reset_index())
    with pytest.raises(ValueError, match=r"y must hold one class for each of 112 items"):
        clone(model).fit(TRAIN[0], TRAIN[1][1:], TABLE)
    with pytest.raises(ValueError, match="the label of item 0 is missing"):
        clone(model).fit(TRAIN[0], [np.nan, *TRAIN[1][1:]], TABLE)


def test_attribute_columns_are_matched_by_name(model):
    named = TABLE.add_prefix("has ")
    fitted = clone(model).fit(*TRAIN, named)
    names, _ = fitted.search(UNSEEN[0], named.loc[NOVEL].iloc[:, ::-1], 1)
    np.testing.assert_array_equal(names[:, 0], UNSEEN[1])
    with pytest.raises(ValueError, match="lacks the column 'has 0'"):
        fitted.search(UNSEEN[0], named.rename(columns={"has 0": "other"}))


@given(st.integers(0, 99), st.integers(1, 12), st.integers(1, 20))
def test_search_is_exact_and_holds_one_block(monkeypatch, seed, k, block):
    generator, banks = np.random.default_rng(seed), []
    vectors, queries = generator.normal(size=(50, 4)), torch.tensor(generator.normal(size=(6, 4)))
    vectors[generator.random(50) < 0.3] = 0  # Padding words, which a plain search would find near.

    def knn(queries, bank, k):
        banks.append(len(bank))
        return ops.knn(queries, bank, k)

    monkeypatch.setattr(descriptions, "_BLOCK_VALUES", 4 * block)
    monkeypatch.setattr(descriptions, "knn", knn)
    unit = torch.nn.functional.normalize
    scores, rows = descriptions.Descriptions(vectors).nearest(queries.float(), k, unit)
    products = (queries @ unit(torch.tensor(vectors)).T).where(torch.tensor(vectors).any(1), -99)
    torch.testing.assert_close(rows, products.topk(k).indices)
    torch.testing.assert_close(scores, products.topk(k).values.float())
    assert max(banks) <= block
