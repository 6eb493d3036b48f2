"""Abstract meta-concepts, after "AMECON" (Chami, Tamaazousti and Le Borgne, 2017)."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from univfast.common.arrays import Array
from univfast.common.checks import check_integer
from univfast.data import WordVectors
from univfast.estimators.validation import as_rows
from univfast.features.backbones.storage import StoredModule
from univfast.metrics.retrieval import as_owners
from univfast.ops import knn
from univfast.ops.clustering.kmeans import kmeans_labels
from univfast.training import Training, train
from univfast.training.settings import seeded
from univfast.universal.projection_heads import embed, perceptron

TRAINING = Training(epochs=15, batch_size=64, learning_rate=1e-3, weight_decay=0, optimizer="adam")
_MOST_CONCEPTS = 1000


class Amecon(StoredModule):
    """Codes an image or a caption by meta-concepts, which are clusters of word vectors.

    Calling it maps image features to the probability that a caption mentions each.
    """

    centres: Tensor

    def __init__(self, image_dim: int, word_dim: int, concepts: int, hidden: int = 2048) -> None:
        super().__init__()
        self.image_dim, self.hidden = image_dim, check_integer("hidden", hidden, 1)
        self.register_buffer("centres", torch.zeros(concepts, word_dim))
        self.logits = perceptron(image_dim, hidden, concepts)

    def forward(self, images: Tensor) -> Tensor:
        """For image features `[B, D]`, the probability of each meta-concept."""
        return self.logits(images).sigmoid()

    def embed_images(self, images: Array) -> Array:
        """The same for any kind of array `[N, D]`, in eval mode and without gradients."""
        return embed(self, "images", images, self.image_dim)

    def embed_texts(self, captions: Iterable[str], words: WordVectors) -> NDArray[np.float32]:
        """1 for each meta-concept that one of a caption's words is nearest to, else 0.

        A word needs a vector in `words`, but need not have been in a training caption.
        """
        captions = _as_captions(captions)
        caption, concept = self._mentions(captions, words)
        codes = np.zeros((len(captions), len(self.centres)), np.float32)
        codes[caption, concept] = 1
        return codes

    def settings(self) -> dict[str, Any]:
        concepts, word_dim = self.centres.shape
        sizes = {"image_dim": self.image_dim, "word_dim": word_dim}
        return sizes | {"concepts": concepts, "hidden": self.hidden}

    def _mentions(self, captions: list[str], words: WordVectors) -> NDArray[np.int64]:
        """The distinct (caption, meta-concept) pairs, as two rows."""
        caption, word, vectors = _occurrences(captions, words)
        if words.dim != self.centres.shape[1]:
            raise ValueError(
                f"words has {words.dim} dimensions, but the model was trained with "
                f"{self.centres.shape[1]}"
            )
        concepts = knn(vectors.to(self.centres), self.centres, 1)[1][:, 0].cpu().numpy()
        return np.unique([caption, concepts[word]], axis=1)


def train_amecon(
    images: Array,
    captions: Iterable[str],
    owners: Array,
    words: WordVectors,
    training: Training = TRAINING,
    *,
    concepts: int | None = None,
    hidden: int = 2048,
) -> Amecon:
    """Learn to predict the codes of `captions [M]` from features `images [N, D]`.

    Args:
        owners: `[M]`, the row of each caption's image.
        concepts: By default half the number of the captions' words, and at most 1,000.
    """
    images, captions = as_rows("images", images, 2).float(), _as_captions(captions)
    owners = as_owners(owners, len(images), len(captions))
    check_integer("batch_size", training.batch_size, 2)  # Batch norm needs two images in each.
    _, _, vectors = _occurrences(captions, words)
    if len(vectors) < 2:
        raise ValueError(
            f"the captions have {len(vectors)} words with a vector, stop words aside: "
            "AMECON needs at least 2"
        )
    if concepts is None:
        concepts = max(2, min(_MOST_CONCEPTS, len(vectors) // 2))
    found = kmeans_labels(vectors, check_integer("concepts", concepts, 2), training.seed)
    members = torch.from_numpy(found).unique(return_inverse=True)[1]
    with seeded(training.seed):
        model = Amecon(images.shape[1], words.dim, int(members.max()) + 1, hidden)
    model.centres.index_add_(0, members, vectors / members.bincount()[members, None])

    # The cross-entropy with an image's mean code is the mean of those with its captions' codes.
    caption, concept = model._mentions(captions, words)
    codes = np.zeros((len(images), len(model.centres)), np.float32)
    np.add.at(codes, (owners[caption], concept), 1 / np.bincount(owners)[owners[caption]])
    targets = torch.from_numpy(codes).clamp(max=1)
    model.logits[-1].bias.data = targets.mean(0).logit(1e-4)

    def loss(own: Tensor, wanted: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model.logits(own), wanted)

    inputs = {"centres": model.centres}
    train(model, (images, targets), loss, training, name="amecon", depends_on=inputs)
    return model.to(images.device)


def caption_words(caption: str) -> list[str]:
    """The words that AMECON reads: those of two letters or more that are no English stop words."""
    return [
        word for word in re.findall(r"\w\w+", caption) if word.lower() not in ENGLISH_STOP_WORDS
    ]


def _occurrences(
    captions: list[str], words: WordVectors
) -> tuple[NDArray[np.int64], NDArray[np.int64], Tensor]:
    """For each use of a known word, its caption and its row in the unit vectors returned last."""
    if not isinstance(words, WordVectors):
        raise TypeError(f"words must be WordVectors, got {type(words).__name__}")
    uses = [
        (index, row)
        for index, caption in enumerate(captions)
        for word in caption_words(caption)
        if (row := words.find(word)) is not None
    ]
    caption, rows = np.array(uses, np.int64).reshape(-1, 2).T
    distinct, word = np.unique(rows, return_inverse=True)
    return caption, word, F.normalize(torch.from_numpy(words.vectors[distinct]))


def _as_captions(captions: Iterable[str]) -> list[str]:
    if isinstance(captions, str):
        raise TypeError(f"captions must be a list of strings, got the one string {captions!r}")
    captions = list(captions)
    for index, caption in enumerate(captions):
        if not isinstance(caption, str):
            raise TypeError(f"caption {index} must be a string, got {caption!r:.60}")
    return captions
