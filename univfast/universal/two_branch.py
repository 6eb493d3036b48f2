"""The two-branch network of Wang, Li and Lazebnik, with an optional clustering problem."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.arrays import Array
from univfast.common.checks import check_integer, check_number
from univfast.estimators.validation import as_rows
from univfast.features.backbones.storage import StoredModule
from univfast.metrics.retrieval import as_owners
from univfast.ops.clustering.kmeans import kmeans_labels
from univfast.training import Training, train
from univfast.training.settings import seeded
from univfast.universal.projection_heads import UnitLength, embed, perceptron

TRAINING = Training(epochs=15, batch_size=128, learning_rate=1e-3, weight_decay=0, optimizer="adam")
_HARDEST = 10
_TEXT_TO_IMAGE, _TEXT_TO_TEXT = 1.5, 0.05  # against 1 for image to text
_CLUSTER_SCALE = 16.0  # On unit vectors, a linear head's logits would stay too small to teach.


class TwoBranch(StoredModule):
    """Maps image features and text features to unit vectors. Calling it maps images."""

    def __init__(self, image_dim: int, text_dim: int, hidden: int = 2048, dim: int = 512) -> None:
        super().__init__()
        self.image_dim, self.text_dim = image_dim, text_dim
        self.hidden, self.dim = check_integer("hidden", hidden, 1), check_integer("dim", dim, 1)
        self.image_branch = perceptron(image_dim, hidden, dim).append(UnitLength())
        self.text_branch = perceptron(text_dim, hidden, dim).append(UnitLength())

    def forward(self, images: Tensor) -> Tensor:
        """The unit vectors of image features `[B, D]`, with gradients."""
        return self.image_branch(images)

    def embed_images(self, images: Array) -> Array:
        """The unit vectors of image features `[N, D]`, without gradients."""
        return embed(self.image_branch, "images", images, self.image_dim)

    def embed_texts(self, texts: Array) -> Array:
        """The unit vectors of text features `[M, E]`, without gradients."""
        return embed(self.text_branch, "texts", texts, self.text_dim)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("image_dim", "text_dim", "hidden", "dim")}


def train_two_branch(
    images: Array,
    texts: Array,
    owners: Array,
    training: Training = TRAINING,
    *,
    clusters: int | None = None,
    cluster_weight: float = 0.1,
    margin: float = 0.05,
    hidden: int = 2048,
    dim: int = 512,
) -> TwoBranch:
    """Learn from features `images [N, D]` and `texts [M, E]`; `owners [M]` is each text's image.

    A batch takes two texts of each of its images.

    Args:
        clusters: Adds source-problem variation. k-means sorts the pairs into at most this many
            classes, which one linear head must tell apart from either branch.
        cluster_weight: Of that head's two cross-entropies, against the ranking loss.
    """
    images, texts = as_rows("images", images, 2).float(), as_rows("texts", texts).float()
    owners = torch.from_numpy(as_owners(owners, len(images), len(texts))).to(texts.device)
    margin = check_number("margin", margin, 0)
    cluster_weight = check_number("cluster_weight", cluster_weight, 0)
    check_integer("batch_size", training.batch_size, 2)  # so that no image is alone in its batch
    counts, by_image = owners.bincount(), owners.argsort(stable=True)
    data = [images, counts.cumsum(0) - counts, counts]
    if clusters is not None:
        data.append(cluster_pairs(images, texts, owners, clusters, training.seed))
    with seeded(training.seed):
        model = TwoBranch(images.shape[1], texts.shape[1], hidden, dim)
        heads = [nn.Linear(dim, int(labels.max()) + 1) for labels in data[3:]]

    def loss(own: Tensor, starts: Tensor, sizes: Tensor, labels: Tensor | None = None) -> Tensor:
        rows = by_image[(starts + _two_below(sizes)).flatten().to(texts.device)]
        seen, read = model.image_branch(own), model.text_branch(texts[rows].to(own.device))
        total = ranking_loss(seen, read, margin)
        if labels is None:
            return total
        from_images = F.cross_entropy(heads[0](_CLUSTER_SCALE * seen), labels)
        from_texts = F.cross_entropy(heads[0](_CLUSTER_SCALE * read), labels.repeat(2))
        return total + cluster_weight * (from_images + from_texts)

    name = "two_branch" if clusters is None else "two_branch_spv"
    inputs = {"texts": texts, "owners": owners, "margin": margin, "cluster_weight": cluster_weight}
    train(nn.ModuleList([model, *heads]), data, loss, training, name=name, depends_on=inputs)
    return model.to(images.device)


def cluster_pairs(images: Tensor, texts: Tensor, owners: Tensor, count: int, seed: int) -> Tensor:
    """Each image's k-means class, from its features beside the mean of its texts'."""
    told = texts.new_zeros(len(images), texts.shape[1]).index_add_(0, owners, texts)
    pairs = torch.cat([F.normalize(images).cpu(), F.normalize(told).cpu()], 1)
    return torch.from_numpy(kmeans_labels(pairs, check_integer("clusters", count, 2), seed))


def ranking_loss(images: Tensor, texts: Tensor, margin: float) -> Tensor:
    """For unit vectors `images [B, d]` and `texts [2B, d]`. Image i owns texts i and B + i."""
    rows = torch.arange(len(texts), device=texts.device)
    owners = rows % len(images)
    across, among = _distances(texts, images), _distances(texts, texts)
    own, twin = across[rows, owners], among[rows, rows.roll(len(images))]
    same = owners[:, None] == owners

    def triplets(matches: Tensor, others: Tensor, excluded: Tensor) -> Tensor:
        count = min(_HARDEST, others.shape[1] - others.shape[1] // len(images))
        hardest = others.masked_fill(excluded, torch.inf).topk(count, largest=False).values
        return (margin + matches[:, None] - hardest).relu().mean()

    return (
        _TEXT_TO_IMAGE * triplets(own, across, same[:, : len(images)])
        + triplets(own, across.T[owners], same)
        + _TEXT_TO_TEXT * triplets(twin, among, same)
    )


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return (2 - 2 * (first @ second.T).float()).clamp(min=1e-6).sqrt()  # a finite slope at 0


def _two_below(sizes: Tensor) -> Tensor:
    """Random numbers `[2, n]` below `sizes [n]`, which differ where the size allows."""
    first, step = torch.randint(2**31, (2, len(sizes)), device=sizes.device)
    return torch.stack([first, first + 1 + step % (sizes - 1).clamp(min=1)]) % sizes
