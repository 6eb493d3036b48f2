"""What a backbone costs: in a unit that does not depend on the machine, and in time on this one."""

import time
from contextlib import ExitStack

import torch

from univfast.features.backbones.backbone import Backbone

_SLOW_SECONDS = 0.25  # A network that needs this for one image gains little from a batch.
_TIMED_BATCHES = 3


def count_multiply_adds(backbone: Backbone) -> int:
    """Count those of the convolutions and matrix products for one image.

    A module without parameters does its work in other ways, and counts as 0.
    """
    if not list(backbone.network.parameters()):
        return 0
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    images = backbone.test_pattern()
    with ExitStack() as stack:
        stack.enter_context(backbone.frozen_on(images.device))
        # The counter cannot see inside the CPU's fused attention, and fails on a layer that is
        # handed a view of a trainable parameter, such as a class token.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for parameter in backbone.network.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            backbone(images)
    return counter.get_total_flops() // 2


def time_per_image(backbone: Backbone, device: torch.device, batch_size: int) -> float:
    """The seconds that its forward pass takes: the best of a few batches, without decoding."""
    if backbone.owns_network and device.type == "cpu":
        backbone = backbone.replica()  # As it runs in a stream.
    image = backbone.test_pattern().to(device)

    def seconds(count: int) -> float:
        images = image.repeat(count, 1, 1, 1).contiguous(memory_format=torch.channels_last)
        started = time.perf_counter()
        backbone(images).pooled.cpu()  # The copy waits for the device.
        return time.perf_counter() - started

    with backbone.frozen_on(device):
        if (alone := min(seconds(1), seconds(1))) > _SLOW_SECONDS:
            return alone
        return min(seconds(batch_size) for _ in range(_TIMED_BATCHES)) / batch_size
