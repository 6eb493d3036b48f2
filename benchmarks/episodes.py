"""Few-shot episodes, against a loop that fits a scikit-learn classifier to each.

The loop is timed on a sample of the episodes. The generated features are non-negative and of unit
length, like those of a pooled ReLU network.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import sklearn
import torch
import torch.nn.functional as F
from sklearn.base import clone
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.svm import LinearSVC

from benchmarks.harness import Case, on_all_threads
from univfast.evaluation import Episodes, classify_episodes, draw_episodes

EPISODES, SAMPLE = 10_000, 40
PEERS = {"prototype": NearestCentroid(), "knn": KNeighborsClassifier(1), "svm": LinearSVC()}
# Classes, images of each, features: miniImageNet's test split, and a small task's Fisher vectors.
SHAPES = ((20, 600, 512), (20, 100, 4096))


def sklearn_loop(peer: Any, features: np.ndarray, episodes: Episodes) -> np.ndarray:
    model, labels = clone(peer), episodes.support_labels
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        pairs = zip(episodes.support, episodes.queries, strict=True)
        return np.array([model.fit(features[s], labels).predict(features[q]) for s, q in pairs])


def _cases(classifier: str, device: torch.device) -> Iterator[Case]:
    warnings.filterwarnings("ignore", module="sklearn")  # One shot has no variance.
    threads = torch.get_num_threads()
    for classes, size, dim in SHAPES:
        labels = torch.arange(classes).repeat(size)
        signal = 1.6 / dim**0.25 * torch.randn(classes, dim)[labels]
        features = F.normalize((signal + torch.randn(len(labels), dim)).relu())
        on_device = features.to(device)
        for shots in (1, 5):
            episodes = draw_episodes(labels, EPISODES, 5, shots)
            loop = functools.partial(sklearn_loop, PEERS[classifier], features.numpy())
            sample = episodes[:SAMPLE]
            same = (
                loop(sample) == classify_episodes(features.numpy(), episodes, classifier)[:SAMPLE]
            )
            assert same.mean() > 0.999, "only near-ties may differ"
            parts = [sample[thread::threads] for thread in range(threads)]
            yield Case(
                f"{shots}-shot, {len(labels):,} x {dim:,}",
                lambda: classify_episodes(on_device, episodes, classifier),
                {
                    "scikit-learn": functools.partial(loop, sample),
                    "scikit-learn, threaded": on_all_threads(loop, parts),
                },
                features.nbytes + episodes.support.nbytes + 2 * episodes.queries.nbytes,
                peer_share=SAMPLE / EPISODES,
            )


def prototype_episodes(device: torch.device) -> Iterator[Case]:
    return _cases("prototype", device)


def knn_episodes(device: torch.device) -> Iterator[Case]:
    return _cases("knn", device)


def svm_episodes(device: torch.device) -> Iterator[Case]:
    return _cases("svm", device)
