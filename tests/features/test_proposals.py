import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from univfast import metrics
from univfast.features import propose_boxes


def test_proposals_find_an_object_of_two_parts():
    image = Image.new("RGB", (400, 300), "darkgreen")
    ImageDraw.Draw(image).rectangle((50, 60, 170, 140), "red")
    ImageDraw.Draw(image).rectangle((50, 140, 170, 220), "orange")
    truths = [(50, 60, 170, 140), (50, 140, 170, 220), (50, 60, 170, 220)]
    assert metrics.proposal_recall([propose_boxes(image)], [truths], 0.8) == 100


@settings(max_examples=15)
@given(st.integers(1, 230), st.integers(1, 40), st.integers(1, 50))
def test_proposals_are_distinct_and_inside_the_image(width, height, most):
    pixels = np.random.default_rng(most).integers(0, 256, (height, width, 3), np.uint8)
    boxes = propose_boxes(Image.fromarray(pixels), most)
    assert boxes[0].tolist() == [0, 0, width, height]
    assert len(np.unique(boxes, axis=0)) == len(boxes) <= most
    assert (
        (boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= boxes[0, 2:])
    ).all()
