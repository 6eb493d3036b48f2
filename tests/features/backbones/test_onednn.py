import numpy as np
import pytest
import torch

from univfast.features import load_backbone


@pytest.mark.parametrize(
    "name",
    [
        "timm/test_resnet",
        "timm/test_vit",
        "timm/test_convnext",
        "timm/test_efficientnet",
        "torchvision/swin_t",
        "torchvision/shufflenet_v2_x0_5",
    ],
)
def test_streaming_in_float32_gives_the_networks_own_outputs(name):
    torch.manual_seed(0)
    backbone, cpu = load_backbone(name, pretrained=False), torch.device("cpu")
    images = list(np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8))
    with backbone.frozen_on(cpu):
        expected = backbone(*backbone.preprocessing.batches(images, 2, cpu))
    tuned = backbone.for_inference(torch.float32)
    with tuned.frozen_on(cpu):
        (streamed,) = tuned.stream(images, 2, cpu)
    for part in ("pooled", "logits", "map"):
        own, wanted = getattr(streamed, part), getattr(expected, part)
        assert torch.dist(own, wanted) <= 1e-4 * wanted.norm()
