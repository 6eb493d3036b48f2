"""In a CUDA graph, where nothing can raise, a row with bad data comes out NaN."""

import importlib
import math

import pytest
import torch
from every_op import assert_same, example

from univfast.common import checks


@pytest.fixture
def in_graph(backend, device, monkeypatch):
    """Calls an op as part of a graph."""

    def replayed(op, arrays):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = op(*arrays)
        graph.replay()
        return results

    def emulated(op, arrays):
        importlib.import_module("_emulation").begin_capture()
        monkeypatch.setattr(checks, "can_read", lambda tensor: False)
        return op(*arrays)

    return replayed if backend == "cuda" else emulated


@pytest.mark.cuda_kernels
@pytest.mark.parametrize(
    ("name", "argument", "place", "value"),
    [
        ("region_pool", 1, (2, 0), 2),
        ("region_pool", 1, (2, 3), math.nan),
        ("roi_align", 1, (2, 0), 2),
        ("roi_align", 1, (2, 4), math.nan),
        ("background_pool", 1, (2, 0), -1),
        ("background_pool", 1, (2, 1), math.inf),
        ("region_scores", 1, (2, 0), 0.5),
        ("fisher_vector", 4, 2, 151),
        ("super_coding", 4, 2, -1),
        ("rectify per row", 4, 2, 0),
    ],
)
def test_only_the_bad_row_is_nan(device, in_graph, name, argument, place, value):
    op, arrays = example(name, device)
    expected = op(*arrays)
    arrays[argument][place] = value
    result = in_graph(op, arrays)
    others = [row for row in range(len(result)) if row != 2]
    assert result[2].isnan().all()
    assert_same(result[others], expected[others])


@pytest.mark.cuda_kernels
@pytest.mark.parametrize("label", [-1, 7, 1 << 40])
def test_rows_that_a_bad_label_votes_on_are_nan(device, in_graph, label):
    op, (scores, keys, bank, labels) = example("rectify", device)
    expected = op(scores, keys, bank, labels)
    nearest = torch.cdist(keys, bank).argsort(1)[:, :50]
    labels[nearest[0, 0]] = label
    result = in_graph(op, (scores, keys, bank, labels))
    spoiled = (nearest == nearest[0, 0]).any(1)
    assert result[spoiled].isnan().all()
    assert_same(result[~spoiled], expected[~spoiled])
