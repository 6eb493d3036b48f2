"""The steps that define video segment augmentation."""

import pytest
import torch
import torch.nn.functional as F
from augmenter_cases import SIDE, clusters, quick, small_backbone
from hypothesis import given
from hypothesis import strategies as st

from univfast.fewshot import VideoSegments
from univfast.training.settings import seeded


@pytest.mark.parametrize(("smoothing", "expected"), [(0, 0), (0.1, 1)])
def test_smoothing_prefers_a_segment_that_suits_the_neighbours_too(smoothing, expected):
    # Unit vectors at distances (0.45, 0.1, 0.45) and (0.3, 0.11, 0.3) from the three frames.
    outer = torch.tensor([1.0, 0, 0])
    middle = torch.tensor([1 - 0.4**2 / 2, 0.4 * (1 - 0.4**2 / 4) ** 0.5, 0])
    gallery = []
    for to_outer, to_middle in ((0.45, 0.1), (0.3, 0.11)):
        x = 1 - to_outer**2 / 2
        y = (1 - to_middle**2 / 2 - x * middle[0]) / middle[1]
        gallery.append(torch.tensor([[x, y, (1 - x**2 - y**2) ** 0.5]]))
    gallery = torch.stack(gallery)
    model = VideoSegments(segment=1, smoothing=smoothing).set_gallery(gallery)
    clips = model.replace_segments(torch.stack([outer, middle, outer])[None])
    assert clips[0, 1, 1].equal(gallery[expected, 0])


@given(st.integers(1, 3), st.integers(1, 5), st.floats(0, 1))
def test_partners_and_prototypes_follow_the_formulas(frames, count, smoothing):
    def segments(clips):
        return F.normalize(clips, dim=2).view(len(clips), -1, frames, 4).mean(2)

    with seeded(frames, count):
        probes, gallery = torch.randn(3, count * frames, 4), torch.randn(5, 2 * frames, 4)
    model = VideoSegments(segment=frames, smoothing=smoothing).set_gallery(gallery)
    model.center = None  # The formulas are of raw features.
    features, labels = model.augment(probes, [0, 1, 2])
    candidates = segments(gallery).flatten(0, 1)
    for label, own in enumerate(segments(probes)):  # One at a time: nothing crosses between clips.
        distances = F.pad((own[:, None] - candidates).norm(dim=2), (0, 0, 1, 1))
        partners = (distances[1:-1] + smoothing * (distances[:-2] + distances[2:])).argmin(1)
        prototype = (count * own.mean(0) + candidates[partners].mean(0)) / (count + 1)
        torch.testing.assert_close(features[labels == label].mean(0), prototype)


def test_the_new_features_are_those_of_clips_with_one_segment_replaced():
    clips, labels = clusters("novel", 5, 1, (6, 3, SIDE, SIDE))
    model = VideoSegments(small_backbone()).set_gallery(clips[2:])
    made = model.replace_segments(clips[:2])
    replaced = (made - clips[:2, None]).abs().flatten(3).amax(3) > 1e-6
    assert replaced.equal(torch.eye(3).bool().repeat_interleave(2, 1).expand(2, -1, -1))
    features = model.augment(clips[:2], labels[:2])[0][2:]
    torch.testing.assert_close(features, model.embed(made.flatten(0, 1)))


def test_training_replaces_a_segment_in_every_16_frames_and_never_from_the_same_clip():
    clips, labels = clusters("base", 2, 2, (32, 3, SIDE, SIDE), noise=0.5)
    model, seen = VideoSegments(small_backbone()), []
    model.embedder.register_forward_pre_hook(
        lambda layer, inputs: seen.append(inputs[0] / 4 + 0.5) if layer.training else None
    )
    model.fit(clips, labels, quick())
    plain, replaced = (
        torch.cdist(frames.flatten(1), clips.view(128, -1)).argmin(1).view(4, 2, 16) // 32
        for frames in seen[::2]  # After each stage comes a pass for the batch norm's statistics.
    )
    assert (plain == plain[:, :1, :1]).all()
    assert ((replaced != replaced.mode(2, keepdim=True).values).sum(2) == 2).all()


def test_frame_features_need_no_training_and_whole_segments():
    model = VideoSegments().fit(*clusters("base", 3, 12, (4, 5)))
    assert model.gallery.features.shape == (30, 2, 5)
    with pytest.raises(ValueError, match="segments of 2 frames, got 5"):
        model.embed(torch.rand(1, 5, 5))
    with pytest.raises(ValueError, match=r"features\[0, 0, 0\] is nan"):
        model.embed(torch.full((1, 4, 5), torch.nan))
