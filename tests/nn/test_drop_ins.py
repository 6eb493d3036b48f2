"""The layers that stand in for torchvision's, alone and inside its detectors."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torchvision
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from benchmarks.boxes import proposals
from univfast import nn
from univfast.ops import backends

CHANNELS, NAMES = 8, ["0", "1", "2"]


def pyramid(device, **options):
    return {
        str(level): torch.randn(2, CHANNELS, 64 >> level, 96 >> level)
        .to(device, **options)
        .requires_grad_()
        for level in range(5)
    }


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("names", ["0123", "2", "31", "02"])
@pytest.mark.parametrize("canonical", [{}, {"canonical_scale": 56, "canonical_level": 3}])
def test_the_pyramid_equals_torchvisions(device, layout, names, canonical):
    maps, shapes = pyramid(device, memory_format=layout), [(250, 300), (200, 384)]
    on_the_edge = [[0.0, 0, side, side] for side in (56, 112, 111.9999, 224, 448)]
    degenerate = [[5.0, 5, 5, 5], [9, 0, 3, 40], [90, 80, 3, 4]]
    boxes = [proposals(40, 300, 250).to(device), torch.tensor(on_the_edge + degenerate).to(device)]
    results = []
    for package in nn, torchvision.ops:
        pooled = package.MultiScaleRoIAlign([*names], (3, 2), 2, **canonical)(maps, boxes, shapes)
        loss = pooled.view(48, -1).sin().sum()
        results.append([pooled, *torch.autograd.grad(loss, [maps[name] for name in names])])
    assert_close(*results)


def test_levels_may_differ_in_type_and_images_may_have_no_boxes(device):
    maps, pool = pyramid(device), nn.MultiScaleRoIAlign(NAMES, 2, 2)
    boxes = [torch.zeros(0, 4, device=device), proposals(9, 384, 256).to(device)]
    maps["1"] = maps["1"].bfloat16()
    actual = pool(maps, boxes, [(256, 384)])
    assert_close(actual, pool(maps | {"1": maps["1"].float()}, boxes, [(256, 384)]))
    assert pool(maps, boxes[:1], [(256, 384)]).shape == (0, CHANNELS, 2, 2)


@pytest.mark.parametrize(
    ("change", "shapes", "message"),
    [
        (lambda maps: {"4": maps["4"]}, [(256, 384)], "x must hold one of the maps"),
        (lambda maps: maps | {"1": maps["1"][:, 1:]}, [(256, 384)], r"x\['1'\] must have shape"),
        (lambda maps: maps, [], "image_shapes and the maps must have positive heights"),
    ],
)
def test_a_bad_pyramid_is_named(change, shapes, message):
    with pytest.raises(ValueError, match=message):
        nn.MultiScaleRoIAlign(NAMES, 2, 2)(change(pyramid("cpu")), [torch.ones(1, 4)], shapes)


@pytest.mark.parametrize(
    ("name", "settings"), [("RoIAlign", ((2, 3), 0.25, -1, True)), ("RoIPool", (3, 0.25))]
)
def test_a_single_map_layer_equals_torchvisions(device, name, settings):
    maps = pyramid(device, memory_format=torch.channels_last)["0"]
    given = {"input": maps, "rois": [proposals(9, 384, 256).to(device)]}
    actual, expected = (getattr(p, name)(*settings)(**given) for p in (nn, torchvision.ops))
    assert_close(actual, expected, check_stride=True)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_torchvisions_op():
    traced = torch.jit.trace(nn.RoIAlign(2), (torch.ones(1, 2, 4, 4), torch.zeros(3, 5)))
    assert "torchvision::roi_align" in str(traced.graph)


class Backbone(torch.nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.levels = torch.nn.ModuleList(torch.nn.Conv2d(3, CHANNELS, s, s) for s in (4, 8, 16))

    def forward(self, images):
        return {name: level(images) for name, level in zip(NAMES, self.levels, strict=True)}


def detector(kind, package=torchvision.ops):
    def pool(side):
        return package.MultiScaleRoIAlign(NAMES, side, 2, canonical_scale=48)

    parts = {
        "min_size": 96,
        "rpn_anchor_generator": AnchorGenerator([[12], [30], [70]], [[0.5, 2]] * 3),
        "rpn_post_nms_top_n_test": 30,
        "box_roi_pool": pool(3),
        "box_head": faster_rcnn.TwoMLPHead(9 * CHANNELS, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, 3),
        "box_detections_per_img": 8,
    }
    if kind == "MaskRCNN":
        parts["mask_roi_pool"] = pool(6)
        parts["mask_head"] = mask_rcnn.MaskRCNNHeads(CHANNELS, [8], 1)
        parts["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(8, 8, 3)
    if kind == "KeypointRCNN":
        parts["keypoint_roi_pool"] = pool(6)
        parts["keypoint_head"] = keypoint_rcnn.KeypointRCNNHeads(CHANNELS, [8])
        parts["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(8, 2)
    return getattr(detection, kind)(Backbone(), **parts)


def detect_and_train(model, images):
    boxes = torch.tensor([[5.0, 8, 30, 28], [20, 10, 90, 80]])
    target = {
        "boxes": boxes,
        "labels": torch.tensor([1, 2]),
        "masks": (images[0][:2] > 0.5).byte(),
        "keypoints": torch.nn.functional.pad(boxes.view(2, 2, 2), (0, 1), value=1),
    }
    target = {name: value.to(images[0].device) for name, value in target.items()}
    with torch.no_grad():
        detections = model.eval()(images)
    torch.manual_seed(0)
    losses = model.train()(images, [target, target])
    return detections, losses, torch.autograd.grad(sum(losses.values()), [*model.parameters()])


@pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN", "KeypointRCNN"])
def test_an_accelerated_detector_detects_and_trains_as_before(device, kind, capsys):
    model, images = detector(kind).to(device), list(torch.rand(2, 3, 96, 128, device=device))
    fast = copy.deepcopy(model)
    assert nn.accelerate(fast) is fast
    said = capsys.readouterr().err
    assert "roi_heads.box_roi_pool (MultiScaleRoIAlign)" in said
    assert said.count("MultiScaleRoIAlign") == (1 if kind == "FasterRCNN" else 2)
    assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)

    with mock.patch.object(backends, "run", wraps=backends.run) as run:
        actual = detect_and_train(fast, images)
    assert {call.args[0] for call in run.call_args_list} == {"roi_align", "roi_align_backward"}
    assert len(actual[0][0]["boxes"]) == 8
    assert_close(actual, detect_and_train(model, images), rtol=1e-4, atol=1e-4)


def test_a_detector_accepts_the_layer_when_it_is_built():
    assert type(detector("MaskRCNN", nn).roi_heads.mask_roi_pool) is nn.MultiScaleRoIAlign


def test_accelerate_keeps_hooks_and_sharing_and_leaves_subclasses(capsys):
    class Own(torchvision.ops.RoIAlign):
        pass

    shared, seen = torchvision.ops.RoIAlign(2, 1.0, 2).eval(), []
    shared.register_forward_hook(lambda *call: seen.append(call[2].shape))
    model = torch.nn.ModuleList([shared, shared, Own(2, 1.0, 2), torchvision.ops.RoIPool(2, 1.0)])
    nn.accelerate(nn.accelerate(model))
    assert [type(layer) for layer in model] == [nn.RoIAlign, nn.RoIAlign, Own, nn.RoIPool]
    assert capsys.readouterr().err.splitlines() == [
        "univfast swapped 0 (RoIAlign), 3 (RoIPool)",
        "univfast swapped nothing",
    ]
    model[1](torch.ones(1, 1, 4, 4), torch.zeros(3, 5))
    assert (seen, model[0].training) == ([(3, 1, 2, 2)], False)
    assert type(nn.accelerate(torchvision.ops.RoIPool(2, 1.0), verbose=False)) is nn.RoIPool
    with pytest.raises(TypeError, match="model must be a torch module, got str"):
        nn.accelerate("resnet18")


def test_torchvision_is_loaded_only_for_the_drop_ins():
    code = "import sys, univfast.nn; assert 'torchvision' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["RoIAlign", "RoIPool"])
def test_fx_traces_a_layer_as_it_does_torchvisions(name):
    maps, boxes = torch.randn(1, 2, 6, 6), torch.tensor([[0.0, 1, 1, 4, 5]])
    layer = getattr(nn, name)(2, 1.0)
    assert_close(torch.fx.symbolic_trace(layer)(maps, boxes), layer(maps, boxes))


def test_fx_traces_the_pyramid_as_it_does_torchvisions():
    inputs = pyramid("cpu"), 2 * [torch.tensor([[1.0, 1, 150, 200]])], 2 * [(256, 384)]
    traced = torch.fx.symbolic_trace(nn.MultiScaleRoIAlign(NAMES, 2, 2))
    assert_close(traced(*inputs), torchvision.ops.MultiScaleRoIAlign(NAMES, 2, 2)(*inputs))
