import io
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from univfast.metrics import universality
from univfast.metrics.aggregates import metrics_as_json, rank

# Table 3 of Tamaazousti et al. (TPAMI, 2020), then its aggregates from the supplement's Table 1.
PUBLISHED = pd.read_csv(
    io.StringIO("""\
model,VOC07,VOC12,CA101,CA256,NWO,MIT67,stACT,CUB,stCA,FLO,Avg,RG,VDC,BC,aNRG,mNRG
REFERENCE,66.8,67.3,71.1,53.2,52.5,36.0,44.3,36.1,14.4,50.5,49.2,0.0,0.0,50,0.0,0.0
SPV-A-spe,66.6,67.5,74.7,54.7,53.2,37.4,45.1,36.0,13.7,51.9,50.1,0.9,18.3,62,2.3,1.5
SPV-G-gen,67.7,68.1,73.0,54.3,50.5,37.1,44.9,36.8,14.6,50.3,49.7,0.5,6.7,56,1.4,1.4
AMECON,61.1,62.1,58.7,40.6,45.8,24.3,32.7,26.1,13.1,36.4,40.1,-9.1,0.0,17,-20.2,-17.7
WhatMakes,64.0,62.7,69.4,50.1,45.6,33.7,41.9,15.0,12.5,42.8,43.8,-5.4,0.0,22,-10.8,-7.5
ISM,62.5,65.4,68.8,50.7,28.5,37.9,42.6,34.0,13.3,50.0,45.4,-3.8,0.9,32,-8.8,-4.3
GrowBrain-WA,68.4,68.3,73.1,54.7,49.3,38.4,46.5,37.5,14.7,54.8,50.6,1.4,20.1,71,3.0,3.5
GrowBrain-RWA,69.1,69.0,74.8,55.9,50.4,40.0,48.4,38.6,14.8,56.1,51.7,2.5,50.9,87,5.6,6.0
MuCaLe-Net,69.5,69.8,76.0,56.8,54.7,41.3,48.5,35.6,15.7,54.8,52.3,3.1,69.6,92,7.0,7.7
FSFT,67.5,67.4,73.9,55.0,44.6,40.4,47.1,38.7,15.8,56.8,50.7,1.5,36.7,76,3.0,4.0
MulDiP+FSFT,69.8,70.0,77.5,58.3,47.9,43.7,50.2,37.4,16.1,59.7,53.1,3.9,136.9,103,8.6,9.8
"""),
    index_col="model",
)
PUBLISHED_SCORES = PUBLISHED.loc[:, :"FLO"]

score_tables = arrays(
    float, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 99).map(float)
).map(pd.DataFrame)


pytestmark = pytest.mark.filterwarnings("ignore:no score is above 1")  # Drawn tables may be so.


def table(**rows):
    return pd.DataFrame.from_dict(rows, orient="index").rename(columns="task{}".format)


@pytest.mark.parametrize(
    ("metric", "tolerance"),
    [("Avg", 0.05), ("RG", 0.1), ("VDC", 0.05), ("aNRG", 0.05), ("mNRG", 0.05)],
)
def test_reproduces_the_published_aggregates(metric, tolerance):
    metrics = universality(PUBLISHED_SCORES, "REFERENCE", vdc_factor=1)
    np.testing.assert_allclose(metrics[metric], PUBLISHED[metric], atol=tolerance, rtol=0)


def test_borda_count_orders_models_as_published():
    # The printed counts total 668, but 11 models on 10 tasks share 660 points.
    counts = universality(PUBLISHED_SCORES, "REFERENCE")["BC"]
    assert list(counts.rank()) == list(PUBLISHED["BC"].rank())
    assert list(counts) == [49, 60.5, 58, 15, 21, 29, 72, 87, 91.5, 76, 101]


def test_reproduces_le_borgnes_example_with_a_task_on_its_own_scale():
    scores = table(
        a=[0.573, 67.2, 60.8, 68.2],
        b=[0.588, 69.6, 61.7, 70.6],
        c=[0.610, 67.7, 64.7, 71.1],
        d=[0.632, 70.4, 64.3, 73.2],
        e=[0.707, 69.2, 64.7, 71.9],
    )
    metrics = universality(scores, "a", best=[1, 100, 100, 100])
    np.testing.assert_allclose(metrics["mNRG"], [0, 5.42, 8.89, 11.79, 10.79], atol=0.01)


def test_decathlon_score_gives_the_reference_250_and_perfection_1000_per_task():
    metrics = universality(table(base=[80, 60], perfect=[100, 100], poor=[50, 10]), "base")
    assert list(metrics.columns) == ["Avg", "RG", "VDC", "BC", "aNRG", "mNRG"]
    assert list(metrics["VDC"]) == [500, 2000, 0]


def test_a_task_with_a_perfect_reference_is_named_and_left_out():
    with pytest.warns(UserWarning, match="task0"):
        metrics = universality(table(base=[100, 60], other=[90, 80]), "base")
    assert metrics.loc["other"].to_dict() == {
        "Avg": 85, "RG": 5, "VDC": 562.5, "BC": 3, "aNRG": 50, "mNRG": 50
    }  # fmt: skip


def test_metrics_with_no_task_left_are_null_and_still_ranked():
    with pytest.warns(UserWarning, match="task0"):
        metrics = rank(universality(table(a=[90], z=[100]), "z"))
    assert list(metrics.index) == ["z", "a"]
    assert metrics_as_json(metrics)["a"] == {
        "Avg": 90, "RG": -10, "VDC": None, "BC": 1, "aNRG": None, "mNRG": None
    }  # fmt: skip


@given(score_tables)
def test_an_error_rate_counts_as_the_accuracy_that_it_stands_for(scores):
    mixed = scores.copy()
    mixed[0] = 100 - scores[0]
    metrics = universality(mixed, 0, best=[0] + [100] * (scores.shape[1] - 1))
    pd.testing.assert_frame_equal(metrics.loc[:, "RG":], universality(scores, 0).loc[:, "RG":])
    assert metrics["Avg"].isna().all() == (scores.shape[1] > 1)


@given(score_tables)
def test_only_the_borda_count_depends_on_the_other_models(scores):
    together = universality(scores, 0)
    apart = universality(scores.head(2).iloc[::-1, ::-1], 0)
    pd.testing.assert_frame_equal(
        apart.drop(columns="BC"), together.loc[apart.index].drop(columns="BC")
    )
    models, tasks = scores.shape
    assert together["BC"].sum() == tasks * models * (models + 1) / 2


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (table(a=[1, math.nan]), {}, "'a' on 'task1', nan, is not a finite"),
        (table(a=["high"]), {}, "high, is not a finite"),
        (table(a=[50], b=[101]), {}, "'b' on 'task0', 101.0, is better than"),
        (table(b=[50]), {}, "reference 'a' is not one of the models: b"),
        (pd.DataFrame(), {}, "at least one model"),
        (pd.DataFrame([1, 2], index=["a", "a"]), {}, "model 'a' appears twice"),
        (table(a=[50]), {"vdc_factor": 0}, "vdc_factor"),
        (table(a=[50]), {"best": [100, 100]}, "best must be"),
        (table(a=[50]), {"best": pd.Series({"other": 100})}, "best must be"),
    ],
)
def test_bad_input_is_named(scores, options, message):
    with pytest.raises(ValueError, match=message):
        universality(scores, "a", **options)


def test_fractions_taken_for_percentages_are_noticed():
    table = pd.DataFrame({"a": [0.5, 0.75]}, index=["x", "y"])
    with pytest.warns(UserWarning, match="for fractions"):
        universality(table, "x")
    assert universality(table, "x", best=1).loc["y", "mNRG"] == 50
