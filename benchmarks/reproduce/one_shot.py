"""Five ways to enlarge a support set, on 5-way episodes of classes never seen in training.

Every network is small and trained here, on base classes alone. Each method meets, on the same
episodes: a baseline that took the same steps without augmentation, that baseline with flips and
crops of the support images, and its own network with no new items. Self-Jig is semi-supervised:
its gallery holds unlabelled images of the novel classes. The video clips are synthetic.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import one_shot_data as data
from frozen import vocabulary
from reporting import Report, make_parser

from univfast import fewshot
from univfast.evaluation import classify_episodes
from univfast.fewshot import Augmenter, draw_episodes
from univfast.training import Augmentation, Training

METHODS = ("flips_and_crops", "trinet", "self_jig", "ideme", "metairnet", "video_segments")
IMAGES, CLIPS = "cifar100", "synthetic clips"
CLASSES = {IMAGES: (60, 15, 20), CLIPS: (40, 12, 20)}  # base, validation and novel
QUICK_CLASSES = (12, 5, 8)
QUERIES = {IMAGES: 15, CLIPS: 5}
WEIGHT_WIDTHS = (8, 16, 16)
TRAINING = Training(
    learning_rate=3e-3, weight_decay=0.05, optimizer="adamw", warmup=0.05, precision="auto"
)

Pair = tuple[Augmenter, Augmenter]  # a method and its baseline
cached_vocabulary = cache(vocabulary)


@dataclass(frozen=True)
class Size:
    seeds: int = 5
    epochs: int = 60
    episodes: int = 300
    tuning_steps: int = 80
    words: int = 2000


QUICK = Size(seeds=2, epochs=8, episodes=15, tuning_steps=5, words=100)


@dataclass(frozen=True)
class Study:
    """One data set and one seed, which decides the networks and the episodes."""

    name: str
    base: data.Labelled
    held_out: data.Labelled
    size: Size
    seed: int

    @cached_property
    def novel(self) -> data.Labelled:
        """The other half of each class's images is Self-Jig's gallery."""
        return self.held_out.halves()[0] if self.name == IMAGES else self.held_out

    @cached_property
    def classifier(self) -> Augmenter:
        return self._fit(fewshot.FlipsAndCrops(data.new_backbone(self.seed)), self._training(1))

    def flips_and_crops(self) -> Pair:
        return self.classifier, self.classifier

    def trinet(self) -> Pair:
        words = cached_vocabulary(tuple(dict.fromkeys(self.base.labels.tolist())), self.size.words)
        backbone = self.classifier.embedder
        model = fewshot.DualTriNet(backbone, ["1", "2"], words, neighbors=1, dropout=0.1)
        return self._fit(model, self._training(2 / 3)), self.classifier

    def self_jig(self) -> Pair:
        model = self._fit(fewshot.SelfJig(data.new_backbone(self.seed)), self._training(1))
        return model.set_gallery(self.held_out.halves()[1].items), self.classifier

    def ideme(self) -> Pair:
        make = partial(fewshot.IDeMeNet, data.new_backbone(self.seed), widths=WEIGHT_WIDTHS)
        make = partial(make, warmup_epochs=self.size.epochs, alternations=2)
        return self._both(make, self._training(1 / 4))

    def metairnet(self) -> Pair:
        training = self._training(1 / 3, learning_rate=1e-2)
        generator = data.trained_generator(self.base.items, training)
        tuner = fewshot.GeneratorTuner(
            generator, data.LATENT, steps=self.size.tuning_steps, rate=0.05, batch_size=128
        )
        # As in the paper, the episodes start from a trained classifier.
        start: Any = self.classifier.embedder
        make = partial(fewshot.MetaIRNet, start, tuner, samples=4, widths=WEIGHT_WIDTHS, queries=5)
        return self._both(make, self._training(1 / 2, batch_size=120, learning_rate=1e-3))

    def video_segments(self) -> Pair:
        make = partial(fewshot.VideoSegments, data.new_backbone(self.seed))
        return self._both(make, self._training(1 / 6, batch_size=8, learning_rate=3e-2))

    def compare(
        self, model: Augmenter, baseline: Augmenter
    ) -> Iterator[tuple[str, str, float, float]]:
        """Each variant and rival, with the method's accuracy and the rival's."""
        rivals = {"equal training": (baseline, False)}
        if model is not baseline:
            rivals["own network, no new items"] = model, False
            if self.name == IMAGES:
                assert baseline.embedder is not None
                control = self._fit(fewshot.FlipsAndCrops(baseline.embedder), self._training(0))
                rivals["equal training, flips and crops"] = control, True
        for shots, classifier in product((1, 5), ("prototype", "svm")):
            counts = self.size.episodes, 5, shots, QUERIES[self.name]
            episodes = draw_episodes(self.novel.labels, *counts, seed=self.seed)
            task = self.novel.items, episodes, classifier
            variant = f"{self.name}, {shots}-shot, {classifier}"
            variant += ", semi-supervised" * isinstance(model, fewshot.SelfJig)
            accuracy = model.score(*task).mean()
            for name, (rival, augment) in rivals.items():
                yield variant, name, accuracy, rival.score(*task, augment=augment).mean()
            if model is baseline:
                raw = model(data.PREPROCESSING.as_inputs(self.novel.items / 255)).detach()
                scores = episodes.accuracy(classify_episodes(raw, episodes, classifier))
                yield variant, "raw features", accuracy, scores.mean()

    def _training(self, share: float, **changes: Any) -> Training:
        epochs = round(share * self.size.epochs)
        return replace(TRAINING, epochs=epochs, seed=self.seed, progress=False, **changes)

    def _fit(self, model: Any, training: Training, augment: bool = True) -> Any:
        jitter = Augmentation(0.6, flip=self.name == IMAGES)
        return model.fit(
            self.base.items, self.base.labels, training, jitter=jitter, augment=augment
        )

    def _both(self, make: Callable[[], Augmenter], training: Training) -> Pair:
        return self._fit(make(), training), self._fit(make(), training, augment=False)


def try_method(method: str, studies: list[Study], report: Report, pictures: Path | None) -> None:
    accuracies, losses = defaultdict(list), defaultdict(list)
    for study in studies:
        model, baseline = getattr(study, method)()
        for variant, rival, *pair in study.compare(model, baseline):
            accuracies[variant, rival].append(pair)
        for stage, history in model.histories.items():
            losses[stage].append(history.losses)
    for stage, runs in losses.items():
        fifths = np.array_split(np.mean(runs, 0), min(5, len(runs[0])))
        print(f"loss of {stage}, fifth by fifth:", *(f"{part.mean():.2f}" for part in fifths))
    for (variant, rival), pairs in accuracies.items():
        own, theirs = np.transpose(pairs)
        report.add_seeds(method, variant, "accuracy", own, rival, theirs)
    if pictures and hasattr(model, "fuse"):
        probes = study.novel.take(np.unique(study.novel.labels, return_index=True)[1][:5])
        pictures.mkdir(parents=True, exist_ok=True)
        fused = model.fuse(probes.items, probes.labels)[:: model.copies]
        fused.draw().save(pictures / f"{IMAGES}-{method}.png")


def main() -> None:
    parser = make_parser(__doc__, quick="few classes, seeds, epochs and episodes")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--validation", action="store_true", help="score the validation classes")
    parser.add_argument("--pictures", type=Path, help="a folder for drawings of the fused images")
    arguments = parser.parse_args()

    report, size = Report(), QUICK if arguments.quick else Size()
    for name, methods in {IMAGES: METHODS[:-1], CLIPS: METHODS[-1:]}.items():
        counts = QUICK_CLASSES if arguments.quick else CLASSES[name]
        if name == CLIPS:
            whole = data.stick_figure_clips(sum(counts), each=12)
        else:
            whole = data.read_images(arguments.data / "hierarchy" / f"{name}.parquet")
        base, validation, novel = whole.split_classes(*counts)
        held_out = validation if arguments.validation else novel
        studies = [Study(name, base, held_out, size, seed) for seed in range(size.seeds)]
        for method in (method for method in methods if method in arguments.methods):
            try_method(method, studies, report, arguments.pictures)
    report.finish()


if __name__ == "__main__":
    main()
