"""What all augmenters can do: learn from base classes, enlarge a support set, and be scored."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.arrays import Array
from univfast.common.devices import choose_device
from univfast.common.labels import as_labels
from univfast.data import GreyRange
from univfast.evaluation import Episodes, check_disjoint, classify
from univfast.features import Backbone, Embedder
from univfast.features.backbones.storage import StoredModule
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.episodic import class_means, with_synthetic
from univfast.fewshot.augmentation.inputs import InputDataset
from univfast.training import History, Training
from univfast.training.images import Augmentation, Images
from univfast.training.settings import seeded

AnyBackbone = str | nn.Module | Backbone
_ITEMS_FOR_CENTER = 1024


@dataclass(frozen=True)
class SupportBatch:
    """The probes of E episodes, S in each."""

    items: InputDataset
    rows: Tensor  # [E, S]
    labels: Tensor  # [S], from 0
    features: Tensor  # [E, S, D], as the backbone gives them
    precomputed: Tensor  # [E, S, ...], from `_precompute`

    def probes(self, copies: int) -> Tensor:
        """The inputs `[E * S * copies, ...]`, with a probe's copies side by side."""
        return self.items[self.rows.flatten()].repeat_interleave(copies, 0)


class Augmenter(StoredModule):
    """Makes labelled features from a support set. It works on a copy of the backbone.

    Items are image files, or pixels `[n, 3, H, W]` as bytes or as floats in [0, 1]. Without a
    backbone they are features. A method defines `_fit` and `_synthesize`.

    Features come out less the base classes' mean and at unit length, and prototypes have unit
    length too. Otherwise any averaging would seem to help, just by evening out their lengths.

    Attributes:
        center: That mean, or 0 before `fit`. None in an older file, whose features stay raw.
        base_classes: Those that it or its backbone has learned from, which `score` refuses.
        histories: The losses and validation scores of each stage of the last `fit`.
    """

    default_training: ClassVar[Training] = Training(learning_rate=1e-3, optimizer="adam")
    _takes_clips: ClassVar[bool] = False
    ready: Tensor
    center: Tensor | None
    grey_range: Tensor | None  # As JSON, if `fit` had deep images.

    def __init__(self, backbone: AnyBackbone | None, base_classes: Iterable[Any]) -> None:
        super().__init__()
        self.embedder = None if backbone is None else Embedder.of(backbone)
        self.preprocessing = None if self.embedder is None else self.embedder.preprocessing
        self.base_classes: list[Any] = np.unique(as_labels("base_classes", base_classes)).tolist()
        self.histories: dict[str, History] = {}
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("grey_range", None)
        self.register_buffer("center", torch.zeros(1))
        self.register_load_state_dict_pre_hook(Augmenter._resize_buffers)

    def forward(self, inputs: Tensor) -> Tensor:
        """The raw features of preprocessed inputs."""
        return inputs if self.embedder is None else self.embedder(inputs)

    def fit(
        self,
        items: Any,
        labels: Array,
        training: Training | None = None,
        *,
        validation: tuple[Any, Episodes] | None = None,
        jitter: Augmentation | None = None,
        augment: bool = True,
    ) -> Self:
        """Learn from the base classes.

        Args:
            training: By default `default_training`.
            validation: Items and episodes of other classes, which choose each stage's best epoch.
            jitter: Random crops and flips of the training images.
            augment: If false, take the same steps on real items alone: the fair baseline.
        """
        training, home = training or self.default_training, self.device
        if jitter is not None and self.embedder is None:
            raise ValueError("jitter needs images, but without a backbone the items are features")
        try:
            self.to(choose_device(training.device)).eval()
            base = self._items(self._fit_grey_range(items))
            classes, codes = self._encode_labels(labels, base)
            seen = list(dict.fromkeys(self.base_classes + classes.tolist()))
            held_out = None
            if validation is not None:
                check_disjoint(base=seen, validation=validation[1].classes.ravel())
                held_out = self._items(validation[0], validation[1]), validation[1]
            plain = {k: v for k, v in self.settings().items() if isinstance(v, int | float | tuple)}
            trainer = BaseTrainer(
                base, codes, classes, training, jitter, augment, held_out, plain, {}
            )
            with torch.no_grad(), seeded(training.seed):
                self._fit(trainer)
                self._update_center(trainer)
        finally:
            self.to(home).eval()
        self.base_classes, self.histories = seen, trainer.histories
        self.ready.fill_(augment)
        return self

    @torch.no_grad()
    def embed(self, items: Any) -> Tensor:
        """Features `[n, D]`, as for queries."""
        return self._normalized(self._items(items).map(self.eval()))

    @torch.no_grad()
    def augment(self, items: Any, labels: Array, seed: int = 0) -> tuple[Tensor, NDArray[Any]]:
        """A support set's features and labels: the real ones, then those made from each in turn."""
        with seeded(seed):
            support, classes = self._support(items, labels)
            features, codes = with_synthetic(
                support.features, self._synthesize(support), support.labels
            )
        return self._normalized(features[0]), classes[codes.cpu().numpy()]

    @torch.no_grad()
    def score(
        self,
        items: Any,
        episodes: Episodes,
        classifier: str = "prototype",
        *,
        augment: bool = True,
        seed: int = 0,
        **options: Any,
    ) -> NDArray[np.float64]:
        """Each episode's accuracy in percent. `classifier` and `options` are those of `classify`.

        Args:
            augment: If false, classify from the real support items alone.
        """
        if not len(episodes):
            return np.empty(0)
        check_disjoint(base=self.base_classes, novel=episodes.classes.ravel())
        novel = self.eval()._items(items, episodes)
        if augment:
            self._check_ready()
        with seeded(seed):
            precomputed = self._precompute_support(novel, episodes) if augment else None
            return self._score(novel, episodes, precomputed, classifier, **options)

    @property
    def device(self) -> torch.device:
        """Where it computes outside `fit`. Move it with `to`."""
        return self.ready.device

    def settings(self) -> dict[str, Any]:
        return {"backbone": self.embedder, "base_classes": self.base_classes}

    def _fit(self, trainer: BaseTrainer) -> None:
        raise NotImplementedError

    def _synthesize(self, support: SupportBatch) -> Tensor:
        """M new raw features for each probe, `[E, S, M, D]`."""
        raise NotImplementedError

    def _precompute(self, items: InputDataset, rows: Tensor) -> Tensor:
        """What can be worked out once for a probe, whichever episode it is in."""
        return torch.empty(len(rows), 0, device=self.device)

    def _check_ready(self) -> None:
        if not self.ready:
            raise ValueError(
                f"this {type(self).__name__} has not learned to augment: call fit, "
                "or score a baseline with augment=False"
            )

    def _check_queries(self, items: InputDataset, episodes: Episodes) -> None:
        """Raise if the queries could leak into the support sets."""

    def _normalized(self, features: Tensor) -> Tensor:
        return features if self.center is None else F.normalize(features - self.center, dim=-1)

    def _prototypes(self, features: Tensor, labels: Tensor) -> Tensor:
        """`[E, ways, D]` from normalised features."""
        means = class_means(features, labels)
        return means if self.center is None else F.normalize(means, dim=2)

    def _update_center(self, trainer: BaseTrainer) -> None:
        """Call it whenever the backbone has changed."""
        with seeded(0):
            rows = torch.randperm(len(trainer.items))[:_ITEMS_FOR_CENTER]
        self.center = trainer.items.map(self, rows).mean(0)

    def _fit_grey_range(self, items: Any) -> Any:
        """The first deep images that it learns from set the scale of all that follow."""
        if self.embedder is None or self._takes_clips or self.grey_range is not None:
            return items
        images = Images.fitted(items)
        if images.grey_range and (spans := images.grey_range.to_json()):
            text = list(json.dumps(spans).encode())
            self.grey_range = torch.tensor(text, dtype=torch.uint8, device=self.device)
        return images

    def _resize_buffers(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for name in ("grey_range", "center"):  # Each has a size of its own, or is not there.
            own = state.get(prefix + name)
            setattr(self, name, None if own is None else torch.empty_like(own, device=self.device))

    def _items(self, source: Any, episodes: Episodes | None = None) -> InputDataset:
        if self.grey_range is not None and not isinstance(source, Images):
            stored = json.loads(self.grey_range.numpy(force=True).tobytes())
            source = Images(source, GreyRange.from_json(stored))
        items = InputDataset(source, self.preprocessing, self._takes_clips, self.device)
        if episodes is not None:
            episodes.check_rows(len(items))
        return items

    def _encode_labels(self, labels: Array, items: InputDataset) -> tuple[NDArray[Any], Tensor]:
        labels = as_labels("labels", labels, len(items))
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"labels must have two classes or more, got only {classes.tolist()[0]!r}"
            )
        return classes, torch.as_tensor(codes, device=self.device)

    def _support(self, source: Any, labels: Array) -> tuple[SupportBatch, NDArray[Any]]:
        """The caller's support set as one episode, and the classes that its labels stand for."""
        self.eval()._check_ready()
        items = self._items(source)
        classes, codes = self._encode_labels(labels, items)
        rows = torch.arange(len(items), device=self.device)
        features, precomputed = items.map(self), self._precompute(items, rows)
        return SupportBatch(items, rows[None], codes, features[None], precomputed[None]), classes

    def _precompute_support(self, items: InputDataset, episodes: Episodes) -> Tensor:
        """`_precompute` for the distinct support rows, in ascending order."""
        self._check_queries(items, episodes)
        return self._precompute(
            items, torch.as_tensor(np.unique(episodes.support), device=self.device)
        )

    def _score(
        self,
        items: InputDataset,
        episodes: Episodes,
        precomputed: Tensor | None,
        classifier: str = "prototype",
        **options: Any,
    ) -> NDArray[np.float64]:
        probes, queries, labels = (
            torch.as_tensor(rows, device=self.device)
            for rows in (episodes.support, episodes.queries, episodes.support_labels)
        )
        used, places = torch.cat([probes, queries], 1).unique(return_inverse=True)
        features, probe_places = items.map(self, used), probes.unique(return_inverse=True)[1]
        step, predictions = max(1, items.batch_size // len(labels)), []
        for rows, place, probe_place in zip(
            *(x.split(step) for x in (probes, places, probe_places)), strict=True
        ):
            real, query_features = features[place].tensor_split([len(labels)], 1)
            synthetic = None
            if precomputed is not None:
                synthetic = self._synthesize(
                    SupportBatch(items, rows, labels, real, precomputed[probe_place])
                )
            support, codes = with_synthetic(real, synthetic, labels)
            support, asked = self._normalized(support), self._normalized(query_features)
            if classifier == "prototype":
                support, codes = self._prototypes(support, codes), labels.unique()
            predictions.append(classify(support, codes, asked, classifier, **options))
        return episodes.accuracy(torch.cat(predictions))

    def _validator(
        self,
        trainer: BaseTrainer,
        precompute: Callable[[InputDataset, Episodes], Tensor] | None = None,
    ) -> Callable[[], float] | None:
        """Scores the prototype classifier, on enlarged support sets if given `precompute`."""
        if (held_out := trainer.validation) is None:
            return None

        def validate() -> float:
            self._update_center(trainer)
            return self._score(*held_out, precompute(*held_out) if precompute else None).mean()

        return validate
