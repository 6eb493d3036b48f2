"""A detector's inference and training step, before and after `uf.nn.accelerate`.

The model is torchvision's MobileNet Faster R-CNN. Its weights are random, so nothing is downloaded.
"""

import copy
import time

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

import univfast as uf

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_device(device)
torch.manual_seed(0)
images = [torch.rand(3, 800, 1216)]
boxes = torch.tensor([[100.0, 150, 500, 600], [700, 80, 900, 300]])
targets = [{"boxes": boxes, "labels": torch.tensor([1, 2])}]


def infer(model):
    with torch.inference_mode():
        return model.eval()(images)


def train(model):
    torch.manual_seed(0)  # The model samples its boxes at random.
    losses = model.train()(images, targets)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    sum(losses.values()).backward()
    optimizer.step()
    return losses


def timed(job, model):
    """The result, and the best time of three runs that each start from the same weights."""
    times = []
    for _ in range(3):
        fresh, start = copy.deepcopy(model), time.perf_counter()
        result = job(fresh)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return result, min(times)


plain = fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=3)
for module in plain.modules():  # Without statistics, random weights give features of about zero.
    if isinstance(module, torch.nn.BatchNorm2d):
        module.momentum = None
with torch.no_grad():
    plain(images, targets)

fast = uf.nn.accelerate(copy.deepcopy(plain))  # the one line

for name, job in {"inference": infer, "training step": train}.items():
    (expected, before), (actual, after) = timed(job, plain), timed(job, fast)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    print(f"{name}: {before:.2f} s -> {after:.2f} s, {before / after:.2f}x, with equal results")
