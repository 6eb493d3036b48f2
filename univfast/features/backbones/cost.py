"""What a backbone costs, in a unit that does not depend on the machine."""

from contextlib import ExitStack

from univfast.features.backbones.backbone import Backbone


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
