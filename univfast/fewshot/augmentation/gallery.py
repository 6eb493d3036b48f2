"""Augmenters that take partners from a gallery, and the rule that keeps queries out of it."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from univfast import ops
from univfast.common.sampling import first_of_each
from univfast.evaluation import Episodes
from univfast.fewshot.augmentation.augmenter import AnyBackbone, Augmenter, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.inputs import InputDataset


class Gallery(nn.Module):
    """Unlabelled items, with their features under the present backbone."""

    stored: Tensor
    features: Tensor
    fingerprints: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("stored", "features", "fingerprints"):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(Gallery._resize_buffers)

    def __len__(self) -> int:
        return len(self.stored)

    def _resize_buffers(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for name, own in self.named_buffers():  # A saved gallery has a size of its own.
            setattr(self, name, torch.empty_like(state.get(prefix + name, own), device=own.device))


class GalleryAugmenter(Augmenter):
    """Unless `set_gallery` came first, `fit` fills the gallery from the base classes."""

    _gallery_per_class = 30

    def __init__(self, backbone: AnyBackbone | None, base_classes: Iterable[Any]) -> None:
        super().__init__(backbone, base_classes)
        self.gallery = Gallery()
        self.register_load_state_dict_post_hook(_resize_gallery)

    @torch.no_grad()
    def set_gallery(self, items: Any) -> Self:
        """Take partners from a copy of these unlabelled items, none of which may be a query."""
        source = self._items(items)
        stored = source.stored(torch.arange(len(source))).to(self.device)
        features = source.map(self.eval()._gallery_features)
        self.gallery.stored, self.gallery.features = stored, features
        self.gallery.fingerprints = source.fingerprints
        return self

    def _gallery_features(self, inputs: Tensor) -> Tensor:
        return self(inputs)

    def _gallery_inputs(self, rows: Tensor) -> Tensor:
        return self._items(self.gallery.stored)[rows]

    def _gallery_logits(self, support: SupportBatch) -> Tensor:
        """Minus the squared distances `[E, ways, gallery]` from the prototypes."""
        prototypes = self._prototypes(self._normalized(support.features), support.labels)
        # As one list, or each episode would hold a copy of the gallery's features.
        distances = torch.cdist(prototypes.flatten(0, 1), self._normalized(self.gallery.features))
        return -distances.square().unflatten(0, prototypes.shape[:2])

    def _update_gallery(self, trainer: BaseTrainer) -> None:
        """Call it whenever the backbone has changed."""
        if len(self.gallery):
            self.gallery.features = self._items(self.gallery.stored).map(self._gallery_features)
        else:
            labels = trainer.labels.cpu().numpy()
            rows = first_of_each(labels, self._gallery_per_class, trainer.training.seed)
            self.set_gallery(trainer.items.stored(torch.from_numpy(rows)))

    def _check_ready(self) -> None:
        if not len(self.gallery):
            raise ValueError(f"this {type(self).__name__} has no gallery: call fit or set_gallery")

    def _check_queries(self, items: InputDataset, episodes: Episodes) -> None:
        leaked = torch.isin(items.fingerprints, self.gallery.fingerprints).cpu().numpy()
        if (found := leaked[episodes.queries]).any():
            episode, place = divmod(int(found.argmax()), found.shape[1])
            name = episodes.classes[episode].tolist()[episodes.query_labels[place]]
            raise ValueError(
                f"item {episodes.queries[episode, place]}, a query of the class {name!r}, is also "
                "in the gallery: take the gallery and the episodes from different items"
            )


def _resize_gallery(augmenter: GalleryAugmenter, _: Any) -> None:
    """Older files keep arrays at their own size, with fingerprints that no query has any more."""
    gallery, preprocessing = augmenter.gallery, augmenter.preprocessing
    if preprocessing and len(gallery) and gallery.stored.shape[-2:] != preprocessing.uncropped_size:
        source = augmenter._items(gallery.stored)
        gallery.stored = source.stored(torch.arange(len(source))).to(augmenter.device)
        gallery.fingerprints = source.fingerprints


def draw_partners(scores: Tensor, labels: Tensor, candidates: int, copies: int) -> Tensor:
    """Gallery rows `[E, S, copies]`, drawn evenly among the best candidates for a probe's class.

    `scores` is `[E, ways, gallery]`, and minus infinity rules an item out.
    """
    best, rows = ops.topk(scores.detach(), min(candidates, scores.shape[2]))
    allowed = best.isfinite().sum(2, keepdim=True)[:, labels]
    chances = torch.rand(*allowed.shape[:2], copies, device=scores.device)
    return rows[:, labels].gather(2, (chances * allowed).long())
