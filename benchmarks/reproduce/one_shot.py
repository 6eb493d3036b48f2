"""Five ways to enlarge a support set, on 5-way 1-shot episodes of classes never seen in training.

Every image network is small and trained here, on base classes alone. Each method meets a baseline
that took the same steps without augmentation, on the same episodes. Validation classes choose the
epochs. Self-Jig is semi-supervised: its gallery holds unlabelled images of the novel classes. The
video clips are synthetic. Dual TriNet needs class names with a meaning, which Omniglot lacks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import one_shot_data as data
from frozen import vocabulary
from reporting import Report, make_parser

from univfast import fewshot
from univfast.fewshot import Augmenter, Episodes, draw_episodes, paired_difference
from univfast.training import Training
from univfast.training.images import Augmentation

METHODS = ("trinet", "self_jig", "ideme", "metairnet", "video_segments")
CLIPS = "synthetic clips"
CLASSES = {"cifar100": (60, 15, 20), "omniglot": (150, 32, 60), CLIPS: (40, 12, 20)}
QUICK_CLASSES = (16, 5, 10)  # base, validation and novel
QUERIES = {"cifar100": 15, "omniglot": 5, CLIPS: 5}
WEIGHT_WIDTHS = (8, 16, 16, 16)
TRAINING = Training(
    learning_rate=3e-3, weight_decay=0.05, optimizer="adamw", warmup=0.05, precision="auto"
)

Pair = tuple[Augmenter, Augmenter]  # a method and its baseline


@dataclass(frozen=True)
class Size:
    epochs: int = 45
    episodes: int = 600
    validation_episodes: int = 60
    tuning_steps: int = 25
    words: int = 2000


QUICK = Size(epochs=6, episodes=40, validation_episodes=4, tuning_steps=8, words=100)


class Study:
    """One data set. Half of each held-out class makes the episodes, and half Self-Jig's gallery."""

    def __init__(self, name: str, folder: Path, quick: bool, on_validation: bool) -> None:
        self.name, self.size = name, QUICK if quick else Size()
        counts = QUICK_CLASSES if quick else CLASSES[name]
        if name == CLIPS:
            whole = data.stick_figure_clips(sum(counts), each=12)
        else:
            whole = data.read_images(folder / "hierarchy" / f"{name}.parquet")
        self.base, validation, novel = whole.split_classes(*counts)
        self.validation = validation.halves()[0]
        self.novel, self.unlabelled = (validation if on_validation else novel).halves()
        self.episodes = self._episodes(self.novel, self.size.episodes, seed=0)
        self.flip = name == "cifar100"

    def trinet(self) -> Pair:
        vectors = vocabulary(tuple(dict.fromkeys(self.base.labels.tolist())), self.size.words)
        model = fewshot.DualTriNet(self.classifier.embedder, data.STAGES, vectors)
        return self._fit(model, self._training(1 / 3)), self.classifier

    def self_jig(self) -> Pair:
        model = self._fit(fewshot.SelfJig(data.new_backbone()), self._training())
        return model.set_gallery(self.unlabelled.items), self.classifier

    def ideme(self) -> Pair:
        model = fewshot.IDeMeNet(
            data.new_backbone(),
            flip=self.flip,
            widths=WEIGHT_WIDTHS,
            warmup_epochs=self.size.epochs,
            queries=QUERIES[self.name],
        )
        # Only the warm-up trains the backbone, so the plain classifier has had as many steps.
        return self._fit(model, self._training(1 / 3)), self.classifier

    def metairnet(self) -> Pair:
        training = replace(self._training(1 / 3), batch_size=48, learning_rate=1e-2)
        generator = data.trained_generator(self.base.items, training)
        tuner = fewshot.GeneratorTuner(
            generator, data.LATENT, steps=self.size.tuning_steps, rate=0.07, batch_size=128
        )
        # As in the paper, the episodes start from a trained classifier.
        make = partial(fewshot.MetaIRNet, self.classifier.embedder, tuner, samples=4)
        training = replace(self._training(1 / 3), learning_rate=1e-3)
        return self._both(partial(make, widths=WEIGHT_WIDTHS, queries=QUERIES[self.name]), training)

    def video_segments(self) -> Pair:
        make = partial(fewshot.VideoSegments, data.new_backbone(data.FRAME_SIDE))
        return self._both(make, replace(self._training(1 / 3), batch_size=8, learning_rate=3e-2))

    @cached_property
    def classifier(self) -> fewshot.SelfJig:
        """A plain classifier of the base classes."""
        return self._fit(fewshot.SelfJig(data.new_backbone()), self._training(), augment=False)

    def compare(self, method: str, model: Augmenter, baseline: Augmenter, report: Report) -> None:
        for classifier in ("prototype", "svm"):
            scores = model.score(self.novel.items, self.episodes, classifier)
            variant = f"{self.name}, {classifier}" + ", semi-supervised" * (method == "self_jig")
            for name, rival in (("equal training", baseline), ("own network, no new items", model)):
                plain = rival.score(self.novel.items, self.episodes, classifier, augment=False)
                gain, margin = paired_difference(scores, plain)
                interval = gain - margin, gain + margin
                report.add(method, variant, "accuracy", scores.mean(), name, plain.mean(), interval)

    def _episodes(self, pool: data.Labelled, count: int, seed: int) -> Episodes:
        return draw_episodes(pool.labels, count, 5, 1, QUERIES[self.name], seed=seed)

    def _training(self, share: float = 1) -> Training:
        return replace(TRAINING, epochs=round(share * self.size.epochs), progress=False)

    def _fit(self, model: Any, training: Training, augment: bool = True) -> Any:
        episodes = self._episodes(self.validation, self.size.validation_episodes, seed=1)
        return model.fit(
            self.base.items,
            self.base.labels,
            training,
            validation=(self.validation.items, episodes),
            jitter=Augmentation(0.6, self.flip),
            augment=augment,
        )

    def _both(self, make: Callable[[], Augmenter], training: Training) -> Pair:
        return self._fit(make(), training), self._fit(make(), training, augment=False)


def main() -> None:
    parser = make_parser(__doc__, quick="few classes, epochs and episodes")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--validation", action="store_true", help="score the validation classes")
    parser.add_argument("--pictures", type=Path, help="a folder for drawings of the fused images")
    arguments = parser.parse_args()

    report = Report()
    plan = {"cifar100": METHODS[:4], "omniglot": METHODS[1:4], CLIPS: METHODS[4:]}
    for name, methods in plan.items():
        study = Study(name, arguments.data, arguments.quick, arguments.validation)
        for method in (method for method in methods if method in arguments.methods):
            model, baseline = getattr(study, method)()
            study.compare(method, model, baseline, report)
            if arguments.pictures and hasattr(model, "fuse"):
                probes = study.novel.take(study.episodes.support[0])
                fused = model.fuse(probes.items, probes.labels)[:: model.copies]
                arguments.pictures.mkdir(parents=True, exist_ok=True)
                fused.draw().save(arguments.pictures / f"{name}-{method}.png")
    report.finish()


if __name__ == "__main__":
    main()
