from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from univfast.metrics import match_ranks, recall_at_k


def at_angles(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)


def test_a_case_worked_by_hand():
    images, texts = at_angles(0, 90, 180), 3 * at_angles(10, 85, 70, 120)
    table = recall_at_k(images, torch.tensor(texts), [0, 0, 1, 2], ks=(1, 2, 50))
    assert table.loc["image_to_text"].tolist() == pytest.approx([200 / 3, 100, 100])
    assert table.loc["text_to_image"].to_dict() == {"R@1": 50, "R@2": 100, "R@50": 100}


@pytest.mark.parametrize("value", [0.0, 0.3, 1e-30, 1e30])
def test_a_collapsed_model_finds_nothing(value):
    rows = value * np.outer(np.linspace(1, 3, 40), np.linspace(1, 2, 512)).astype(np.float32)
    assert not recall_at_k(rows[:20], rows, np.arange(40) % 20).to_numpy().any()


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from([np.float32, np.float64]))
def test_ranks_are_those_of_exact_cosines_with_ties_and_zeros(seed, depth, dtype):
    generator = np.random.default_rng(seed)
    images, texts = generator.integers(-1, 2, (9, 3)), generator.integers(-1, 3, (25, 3))
    owners = generator.permutation([*range(9), *generator.integers(0, 3, 16)])
    products, squares = images @ texts.T, np.outer((images**2).sum(1), (texts**2).sum(1))
    order = np.frompyfunc(Fraction, 2, 1)(products * abs(products), squares.clip(1))
    matches = np.arange(9)[:, None] == owners

    def ranks(scores, true):
        pairs = zip(scores, true, strict=True)
        return [1 + min(depth, (row[~own] >= row[own].max()).sum()) for row, own in pairs]

    found = match_ranks(images.astype(dtype), texts.astype(dtype), owners, depth)
    assert found["image_to_text"].tolist() == ranks(order, matches)
    assert found["text_to_image"].tolist() == ranks(order.T, matches.T)


@pytest.mark.parametrize(
    ("texts", "owners", "message"),
    [
        (np.eye(3), [0, 0, 2], "image 1 has no match"),
        (np.eye(3), [0, 1, 3], "text 2 has no match"),
        (np.eye(3), [0, -1, 2], "text 1 has no match"),
        (np.eye(3), [0, 1], "owners must be 3 integers"),
        (np.eye(3, 4), [0, 1, 2], "3 and 4 dimensions"),
        (np.eye(3) * np.nan, [0, 1, 2], "texts contains NaN"),
    ],
)
def test_bad_input(texts, owners, message):
    with pytest.raises(ValueError, match=message):
        recall_at_k(np.eye(3), texts, owners)
