"""Train on source problems: MuCaLe-Net, MulDiP-Net, FSFT, and four baselines."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.checks import check_integer, check_number
from univfast.common.devices import choose_device
from univfast.common.processes import default_group
from univfast.common.records import Record
from univfast.data import Hierarchy
from univfast.features import Embedder, load_backbone
from univfast.features.backbones.embedder import ImageModel
from univfast.training import Augmentation, Training, train
from univfast.training.images import prepare
from univfast.training.settings import seeded
from univfast.universal.grouping import group_by_level
from univfast.universal.last_layers import last_layers, reinitialize
from univfast.universal.muldip import MulDiPNet, SourceNetwork
from univfast.universal.source_problems import SourceProblem, check_problem

Layers = int | str | Sequence[str]
_Loss = Callable[[Sequence[Tensor], Tensor], Tensor]  # Each problem's logits; labels [B, problems].


@dataclass(frozen=True)
class SourceTrainer:
    """One architecture and one schedule, for every network that is to be compared or joined.

    A method's stages have names, which decide their checkpoints and their random weights. So a
    network is the same whichever method asks for it, and with checkpoints is trained once.

    Args:
        backbone: A name as in `univfast evaluate`, a module, a `Backbone`, or a function that
            makes one. It is read as the evaluation reads it, and is never changed.
        pretrained: Whether to start from the weights that the backbone has, or from random ones.
            What a function returns is taken as it is.
        size: The side of the network's input, if not the backbone's own.
        augmentation: None trains on the central crops that the evaluation takes.
    """

    backbone: ImageModel | Callable[[], ImageModel]
    training: Training = field(default_factory=Training)
    _: KW_ONLY
    pretrained: bool
    size: int | None = None
    augmentation: Augmentation | None = field(default_factory=Augmentation)

    def network(self, problem: SourceProblem) -> SourceNetwork:
        """Train one network with a softmax loss."""
        check_problem(problem)
        return self._fit(self._start(problem.name), [problem], problem.name, _softmax)

    def muldip(self, problems: Sequence[SourceProblem]) -> MulDiPNet:
        """Train a network on each problem, independently, and join them in that order."""
        return MulDiPNet([self.network(problem) for problem in _with_unique_names(problems)])

    def mucale(self, problem: SourceProblem, hierarchy: Hierarchy) -> MulDiPNet:
        """Join a network for the original labels and one for their basic level."""
        return self.muldip([problem, group_by_level(problem, hierarchy)])

    def fsft(
        self,
        network: ImageModel,
        problem: SourceProblem,
        alpha: float = 0.1,
        *,
        renew: Layers = 1,
        width: int | None = None,
    ) -> SourceNetwork:
        """Focused self fine-tuning: train a copy on its own problem again, with new last layers.

        Args:
            alpha: The kept layers' share of the learning rate. 0 is FrST, and 1 is SFT.
            renew: How many convolutions or linear layers before the classifier start afresh, or
                the names of the backbone's submodules that do.
            width: The number of features, if they are to be fewer (FSFT-DR).
        """
        check_problem(problem)
        alpha = check_number("alpha", alpha, 0, 1)
        if isinstance(network, MulDiPNet):
            raise TypeError("fsft takes one network: give a MulDiPNet to muldip_fsft")
        if isinstance(network, SourceNetwork):
            network, width = network.embedder, network.dim if width is None else width
        embedder = Embedder.of(network).float()
        width = embedder.dim if width is None else width
        stage, problem = f"{problem.name}-fsft-{renew}-{width}", self._broadcast(problem)
        with self._seeded(stage):
            tuned = SourceNetwork(embedder, problem.classes, width)
            reinitialize(new := last_layers(tuned.embedder, renew))
        renewed = {parameter for layer in new for parameter in layer.parameters(recurse=False)}
        rates = {p: alpha for p in tuned.embedder.parameters() if p not in renewed}
        norms = [m for m in tuned.modules() if hasattr(m, "running_mean") and m not in new]
        fixed = [] if alpha else norms
        stage += f"-{alpha}"
        return self._train(tuned, [problem], stage, _softmax, rates=rates, in_eval_mode=fixed)

    def muldip_fsft(
        self,
        muldip: MulDiPNet,
        problems: Sequence[SourceProblem],
        alpha: float = 0.1,
        *,
        renew: Layers = 1,
        reduce: bool = False,
    ) -> MulDiPNet:
        """FSFT on each network. With `reduce`, they are together about as wide as one was."""
        if not isinstance(muldip, MulDiPNet):
            raise TypeError("muldip_fsft takes a MulDiPNet: give one network to fsft")
        networks: list[Any] = list(muldip.networks)
        if len(problems := _with_unique_names(problems)) != len(networks):
            raise ValueError(
                f"expected a problem for each of {len(networks)} networks, got {len(problems)}"
            )
        shares = len(networks) if reduce else 1
        tuned = [
            self.fsft(network, problem, alpha, renew=renew, width=math.ceil(network.dim / shares))
            for network, problem in zip(networks, problems, strict=True)
        ]
        return MulDiPNet(tuned, muldip.norm)

    def ensemble(self, problem: SourceProblem, count: int = 2) -> MulDiPNet:
        """Baseline: join networks that differ only in their random weights and batches."""
        return self.muldip([problem] * check_integer("count", count, 1))

    def multi_task(self, problems: Sequence[SourceProblem]) -> SourceNetwork:
        """Baseline: one network, with the sum of a softmax loss for each problem."""
        stage = _joint_name("multi-task", problems)
        return self._fit(self._start(stage), problems, stage, _softmax)

    def multi_label(self, problems: Sequence[SourceProblem]) -> SourceNetwork:
        """Baseline: one network, with a hinge loss that ranks an image's labels over all others."""
        stage = _joint_name("multi-label", problems)
        return self._fit(self._start(stage), problems, stage, _hinge)

    def recursive(self, problems: Sequence[SourceProblem]) -> SourceNetwork:
        """Baseline: one network, trained on each problem in turn, from the fewest classes up."""
        first, *others = sorted(
            _with_unique_names(problems), key=lambda problem: len(problem.classes)
        )
        network, stage = self.network(first), first.name
        for problem in others:
            stage += f"-then-{problem.name}"
            network = self._fit(network.embedder, [problem], stage, _softmax)
        return network

    def _start(self, stage: str) -> Embedder:
        """The backbone with the weights that a stage starts from."""
        model: Any = self.backbone
        with self._seeded(stage):
            if made := callable(model) and not isinstance(model, ImageModel):
                model = model()
            if isinstance(model, str):
                model, made = load_backbone(model, self.pretrained), True
            embedder = Embedder.of(model, self.size).float()  # 16 bits would lose the steps.
            if not (made or self.pretrained):
                reinitialize(embedder.cpu().modules())
            return embedder

    def _fit(
        self, embedder: Embedder, problems: Sequence[SourceProblem], stage: str, loss: _Loss
    ) -> SourceNetwork:
        """Train under a new classifier, which has the classes of all the problems in turn."""
        problems = [self._broadcast(problem) for problem in problems]
        with self._seeded(f"{stage}-classifier"):
            network = SourceNetwork(embedder, [name for p in problems for name in p.classes])
        return self._train(network, problems, stage, loss)

    def _train(
        self,
        network: SourceNetwork,
        problems: Sequence[SourceProblem],
        stage: str,
        loss: _Loss,
        **options: Any,
    ) -> SourceNetwork:
        images, preprocessing = problems[0].images, network.preprocessing
        labels = torch.from_numpy(np.stack([problem.labels for problem in problems], 1))
        sizes = [len(problem.classes) for problem in problems]

        def batch_loss(pixels: Tensor, labels: Tensor) -> Tensor:
            logits = network.logits(prepare(pixels, preprocessing, self.augmentation))
            return loss(logits.float().split(sizes, 1), labels)

        workers = self.training.workers if images.decodes_each_batch(preprocessing) else 0
        train(
            network,
            images.with_labels(labels, preprocessing),
            batch_loss,
            replace(self.training, seed=self._seed(stage), workers=workers),
            name=re.sub(r"[^\w.+-]+", "_", stage),
            depends_on={
                "labels": labels,
                "starting weights": network.state_dict(),
                "preprocessing": asdict(preprocessing),
                "augmentation": repr(self.augmentation),
            },
            **options,
        )
        return network

    def _broadcast(self, problem: SourceProblem) -> SourceProblem:
        """The first process's labels: on another device, rounding may have moved a cluster."""
        processes = default_group(choose_device(self.training.device))
        own = Record({"labels": problem.labels}, {"classes": problem.classes})
        first = processes.broadcast(lambda: own)
        classes = tuple(first.notes["classes"])
        return replace(problem, labels=first.arrays["labels"], classes=classes)

    def _seed(self, stage: str) -> int:
        return zlib.crc32(f"{self.training.seed} {stage}".encode())

    def _seeded(self, stage: str) -> AbstractContextManager[None]:
        return seeded(self._seed(stage))


def _softmax(logits: Sequence[Tensor], labels: Tensor) -> Tensor:
    return torch.stack(list(map(F.cross_entropy, logits, labels.T))).sum()


def _hinge(logits: Sequence[Tensor], labels: Tensor) -> Tensor:
    """max(0, 1 - right + wrong), summed over an image's labels and averaged over the classes."""
    pairs = list(zip(logits, labels.T[..., None], strict=True))
    right = torch.cat([scores.gather(1, label) for scores, label in pairs], 1)
    wrong = torch.cat([scores.scatter(1, label, -torch.inf) for scores, label in pairs], 1)
    return F.relu(1 - right[:, :, None] + wrong[:, None]).sum(1).mean()


def _with_unique_names(problems: Sequence[SourceProblem]) -> list[SourceProblem]:
    """Number the repeats of a name, which would otherwise be the same stage."""
    if not isinstance(problems, list | tuple) or not problems:
        raise TypeError(f"problems must be a list of one or more, got {problems!r:.60}")
    seen, named = Counter[str](), []
    for problem in problems:
        check_problem(problem)
        seen[name := problem.name] += 1
        named.append(replace(problem, name=f"{name}.{seen[name]}") if seen[name] > 1 else problem)
    return named


def _joint_name(method: str, problems: Sequence[SourceProblem]) -> str:
    names = [problem.name for problem in _with_unique_names(problems)]
    for problem in problems:
        problems[0].check_same_images(problem)
    return f"{method}-{'+'.join(names)}"
