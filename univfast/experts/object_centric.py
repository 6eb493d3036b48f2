"""Object-centric pooling: from image labels alone, learn what is in an image, and where."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from univfast.common.arrays import Array
from univfast.common.checks import check_integer
from univfast.data.images import decode, grey_range_of, list_images, read_image
from univfast.data.images.lists import in_stored_range
from univfast.estimators import LatentSVM, Scene
from univfast.estimators.storage import Stored
from univfast.estimators.validation import seed_from
from univfast.experts.feature_maps import CELL, backbone_maps, learn_codebook, llc_map, resized
from univfast.features import load_backbone, propose_boxes
from univfast.metrics import Detections

Images = Sequence[Any]  # files, PIL images, or arrays [H, W] or [H, W, 3]
Proposals = Sequence[Array] | None  # [n, 4] for each image; by default from `propose_boxes`


class ObjectCentricClassifier(ClassifierMixin, Stored, BaseEstimator):
    """Proposals, a feature map and a `LatentSVM`, from images to classes and boxes.

    Args:
        model: A backbone's name, or `"llc"` for LLC codes of dense SIFT.
        svm: By default `LatentSVM()`.
        side: The long side to which images are resized. A cell of the map is 16 pixels of that.
        n_words: The size of the codebook, for `"llc"`.
    """

    grey_range_: dict[str, list[float]] | None = None  # Older files have none.

    def __init__(
        self,
        model: str = "timm/resnet18.a1_in1k",
        svm: LatentSVM | None = None,
        *,
        side: int = 320,
        n_words: int = 1024,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.svm = svm
        self.side = side
        self.n_words = n_words
        self.random_state = random_state

    def fit(self, images: Images, y: Array, proposals: Proposals = None) -> Self:
        """`y` holds one class for each image, or a column of 0 and 1 for each label."""
        if len(images := list_images(images)) != len(y):
            raise ValueError(f"got {len(images)} images and {len(y)} labels")
        self.codebook_, self.grey_range_ = None, grey_range_of(images).to_json()
        images = in_stored_range(images, self.grey_range_)
        if self.model == "llc":
            words, seed = check_integer("n_words", self.n_words, 5), seed_from(self.random_state)
            self.codebook_ = learn_codebook(self._resized(images), len(images), words, seed)
        svm = LatentSVM(random_state=self.random_state) if self.svm is None else clone(self.svm)
        self.svm_ = svm.fit(self.scenes(images, proposals), y)
        self.classes_ = svm.classes_
        return self

    def scenes(self, images: Images, proposals: Proposals = None) -> Iterator[Scene]:
        """The images one by one, as the SVM sees them."""
        images = in_stored_range(images, self.grey_range_)
        if proposals is not None and len(proposals) != len(images):
            raise ValueError(
                f"proposals must hold boxes for each of {len(images)} images, got {len(proposals)}"
            )
        if self.model == "llc":
            check_is_fitted(self, "codebook_")
            maps: Any = (llc_map(image, self.codebook_) for image in self._resized(images))
        else:
            maps = backbone_maps(self._resized(images), load_backbone(self.model))
        for index, (own, image) in enumerate(zip(maps, map(read_image, images), strict=True)):
            boxes = propose_boxes(image) if proposals is None else proposals[index]
            yield Scene(own, boxes, image.size)

    def detect(self, images: Images, proposals: Proposals = None) -> list[Detections]:
        """For each image, every class's best box and its score, best first."""
        check_is_fitted(self, "svm_")
        scores, boxes = self.svm_.locate(self.scenes(images, proposals))
        return [
            Detections(boxes[image, order], self.classes_[order], scores[image, order])
            for image, order in enumerate(np.argsort(-scores, kind="stable"))
        ]

    def decision_function(self, images: Images, proposals: Proposals = None) -> Array:
        """Scores [n, classes]: for each class, that of the image's best box."""
        check_is_fitted(self, "svm_")
        return self.svm_.decision_function(self.scenes(images, proposals))

    def predict(self, images: Images, proposals: Proposals = None) -> Array:
        """Each image's class, or its 0 or 1 for every label if the targets came as such."""
        check_is_fitted(self, "svm_")
        return self.svm_.predict(self.scenes(images, proposals))

    def _resized(self, images: Images) -> Iterator[Image.Image]:
        side = check_integer("side", self.side, 2 * CELL)
        return (resized(read_image(image), side) for image in images)


def draw_detections(image: Any, detections: Detections, top: int = 1) -> Image.Image:
    """A copy of the image with its `top` best boxes, each with its label and score."""
    from torchvision.transforms.functional import pil_to_tensor, to_pil_image
    from torchvision.utils import draw_bounding_boxes

    boxes, labels, scores = map(np.asarray, detections)
    best = np.argsort(-scores, kind="stable")[: check_integer("top", top, 1)]
    captions = [f"{labels[row]} {scores[row]:.2f}" for row in best]
    pixels = pil_to_tensor(decode(image).shown())
    corners = torch.tensor(boxes[best]).view(-1, 4)
    return to_pil_image(draw_bounding_boxes(pixels, corners, captions, "yellow", width=2))
