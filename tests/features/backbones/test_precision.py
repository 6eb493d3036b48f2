import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones.backbone import Backbone
from univfast.features.backbones.precision import drift, tuned_if_faithful

CPU = torch.device("cpu")
SMALL = Preprocessing(input_size=(3, 32, 32))


def patches(offset=0.0):
    """An offset takes up the eight bits of bfloat16's mantissa, and leaves the images none."""
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 16, 8, stride=8)
    nn.init.constant_(layer.bias, offset)
    return layer


def kept(network):
    return tuned_if_faithful(Backbone("net", network, SMALL), CPU) is not None


def test_a_robust_network_is_kept_and_left_as_it_was():
    network = nn.Sequential(patches(), nn.BatchNorm2d(16), nn.ReLU())
    before, generator = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    assert kept(network)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in network.modules())
    assert torch.equal(torch.get_rng_state(), generator)


def test_features_that_crowd_around_their_mean_are_lost_whatever_their_cosines():
    network, images = patches(offset=300), torch.randn(4, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network(images).float()
    assert torch.cosine_similarity(network(images), rounded).min() > 0.9999
    assert not kept(network)


def test_a_fragile_map_counts_although_the_pooled_output_is_sound():
    class TwoPaths(nn.Module):
        def __init__(self, offset):
            super().__init__()
            self.stage, self.head = patches(offset), nn.Linear(3, 16)

        def forward(self, images):
            return self.head(images.mean(dim=(2, 3))) + 0 * self.stage(images).mean(dim=(2, 3))

    assert kept(TwoPaths(offset=0))
    assert not kept(TwoPaths(offset=300))


@pytest.mark.parametrize(
    "last_step",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: x if x.dtype == torch.float32 else x * torch.nan,
    ],
    ids=["raises", "NaN"],
)
def test_a_module_that_cannot_run_in_bfloat16_is_not_kept(last_step):
    class Particular(nn.Sequential):
        def forward(self, images):
            return last_step(super().forward(images))

    assert not kept(Particular(patches()))


@settings(max_examples=20, derandomize=True)
@given(offset=st.floats(0, 1e4), share=st.floats(0, 0.2))
def test_drift_is_the_planted_share_of_noise_at_any_offset(offset, share):
    generator = torch.Generator().manual_seed(0)
    signal, noise = torch.randn(2, 8, 2000, generator=generator, dtype=torch.float64)
    measured = drift(offset + signal, offset + signal + share * noise)
    assert measured == pytest.approx(share, rel=0.05, abs=1e-9)
