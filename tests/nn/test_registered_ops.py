"""The ops under torch.ops.univfast, with the arguments that the layers really give them."""

import pytest
import torch
from every_layer import LAYERS, both_passes, make_inputs, make_layer
from torch.utils._python_dispatch import TorchDispatchMode

from univfast import ops

NAMES = sorted(
    name.removeprefix("univfast::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("univfast::")
)
# How many leading arguments have gradients, for the ops that have any.
DIFFERENTIABLE = {
    "background_pool": 1,
    "encode_statistics": 4,
    "gmm_statistics": 4,
    "knn": 2,
    "multiscale_roi_align": 1,
    "pyramid_maxima": 1,
    "rectify": 1,
    "region_pool": 1,
    "region_scores": 3,
    "roi_align": 1,
    "sparsify_and_select": 1,
    "topk": 1,
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "univfast":
            self.calls.setdefault(op._opname, []).append(arguments)
        return op(*arguments, **keywords or {})


@pytest.fixture
def calls(device):
    with Recorder() as recorder:
        for name in LAYERS:
            layer, inputs = make_layer(name, device), make_inputs(name, device)
            both_passes(layer, inputs)
            with torch.no_grad():
                layer(*inputs)
        name, cpu = "SpatialPyramidPool", torch.device("cpu")  # its ops are for the CPU alone
        both_passes(make_layer(name, cpu), make_inputs(name, cpu))
        [scores] = make_inputs("TopK", device)
        ops.topk(scores, 4)
        ops.topk(scores, 2, dim=0, largest=False, sorted=False)
        ops.knn(scores.detach().requires_grad_(), scores, 2, "cosine")[0].sum().backward()
        ops.content_sparsity(scores, sparse=True)
    return recorder.calls


def fresh(arguments, differentiable=0):
    return [
        value.detach().requires_grad_(place < differentiable and value.shape[-1:] != (5,))
        if isinstance(value, torch.Tensor)
        else fresh(value, len(value) * (place < differentiable))
        if isinstance(value, list)
        else value
        for place, value in enumerate(arguments)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(calls, name):
    first, *others = calls[name]
    for arguments in [first, *others[-1:]]:
        op, leaves = (
            getattr(torch.ops.univfast, name),
            fresh(arguments, DIFFERENTIABLE.get(name, 0)),
        )
        assert set(torch.library.opcheck(op.default, tuple(leaves)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_of_the_wrong_rank_or_type_is_named(calls, name):
    op, arguments = getattr(torch.ops.univfast, name).default, fresh(calls[name][-1])
    tensors = [i for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)]
    for place in tensors:
        before, value, after = arguments[:place], arguments[place], arguments[place + 1 :]
        with pytest.raises(TypeError, match=r"must be torch|floating-point"):
            op(*before, value.to(torch.bool), *after)
        if len(tensors) > 1:
            with pytest.raises(ValueError, match="must have shape"):
                op(*before, value[None, None, None], *after)


@pytest.mark.parametrize(
    ("name", "place", "change", "message"),
    [
        ("topk", 1, lambda k: 13, "k must be between 0 and 12"),
        ("content_sparsity", 3, lambda k_max: 13, "k_max must be between 1 and 12"),
        ("sparsify_and_select", 2, lambda k_min: 9, "k_min must be between 0 and"),
        ("scatter_rows", 1, lambda indices: indices[:, 1:], "indices must have shape"),
        ("knn", 2, lambda k: 41, "k must be between 0 and 40"),
        ("rectify", 3, lambda labels: labels[1:], r"labels must have shape \[40\]"),
        ("gmm_encode", 3, lambda variances: variances[1:], "variances must have shape"),
        ("gmm_statistics", 1, lambda weights: weights[:0], "weights must have K > 0"),
        ("gmm_statistics_backward", 9, lambda grad: grad[1:], "grad_z1 must have shape"),
        ("encode_statistics_backward", 8, lambda grad: grad[:, 1:], "grad_code must have shape"),
        ("region_pool", 1, lambda boxes: boxes[:, 1:], r"boxes must have shape \[R, 5\]"),
        ("region_pool", 2, lambda rows: 0, "rows must be at least 1"),
        ("region_pool", 4, lambda scale: torch.nan, "spatial_scale must be finite"),
        ("roi_align", 4, lambda rows: 0, "rows must be at least 1"),
        ("multiscale_roi_align", 0, lambda maps: [], "pyramid must hold at least one"),
        ("multiscale_roi_align", 0, lambda maps: [maps[0], maps[1][1:]], "pyramid must have shape"),
        ("multiscale_roi_align", 2, lambda levels: levels[1:], "levels must have shape"),
        ("multiscale_roi_align", 3, lambda scales: scales[1:], "scales must have 2 entries"),
        ("roi_align_backward", 7, lambda boxes: boxes[1:], "boxes must have shape"),
        ("pyramid_maxima", 1, lambda levels: [2, 0], "levels must be at least 1"),
        ("scatter_add", 1, lambda indices: indices[:, 1:], "indices must have shape"),
        ("pool_backward", 5, lambda upstream: upstream[1:], "upstream must have shape"),
    ],
)
def test_sizes_that_disagree_are_named(calls, name, place, change, message):
    arguments = fresh(calls[name][0])
    arguments[place] = change(arguments[place])
    with pytest.raises(ValueError, match=message):
        getattr(torch.ops.univfast, name)(*arguments)


def test_stray_indices_and_boxes_are_skipped_on_the_way_back(device):
    values = torch.ones(1, 3, device=device)
    indices = torch.tensor([[-1, 2, 4]], device=device)
    counts = torch.tensor([99], device=device)
    assert torch.ops.univfast.scatter_rows(values, indices, counts, 4).tolist() == [[0, 0, 1, 0]]
    assert torch.ops.univfast.scatter_add(values.cpu(), indices.cpu(), 4).tolist() == [[0, 0, 1, 0]]

    maps, upstream = torch.ones(1, 1, 1, 2, device=device), torch.ones(3, 1, 1, 1, device=device)
    boxes = torch.tensor([[1, 0, 0, 0, 0], [0, 1, 0, 1, 0], [0, torch.nan, 0, 0, 0]], device=device)
    grad = torch.ops.univfast.pool_backward(maps, boxes, False, 1.0, False, upstream)
    assert grad.flatten().tolist() == [0, 1]
