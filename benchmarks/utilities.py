"""The smaller functions of univfast.features and univfast.metrics, where a peer exists."""

from collections.abc import Iterator

import numpy as np
import skimage
import torch
import torchvision
from sklearn import metrics as scikit_metrics
from sklearn.decomposition import PCA

from benchmarks import mixtures, vlfeat
from benchmarks.boxes import random_boxes
from benchmarks.harness import Call, Case, on_all_threads
from univfast import features, metrics


def _case(name: str, ours: Call, peers: dict[str, Call], *arrays: np.ndarray) -> Case:
    return Case(name, ours, peers, sum(array.nbytes for array in arrays), in_mean=False)


def _hog() -> Iterator[Case]:
    for count, *size in (1, 128, 128), (8, 375, 500):
        photo = skimage.transform.resize(skimage.data.coffee(), size).astype(np.float32)
        photos = np.stack([photo] * count)
        peer = on_all_threads(lambda one: vlfeat.hog_cells(one, 8), photos)
        peers = {"VLFeat": peer} if vlfeat.available() else {}
        name = f"hog_cells, {count} x {size[1]} x {size[0]}"
        yield _case(name, lambda: features.hog_cells(photos), peers, photos)


def _encodings() -> Iterator[Case]:
    pool = mixtures.daisy_descriptors()[:, :128]
    for count in 1000, 50_000:
        x = pool[torch.randint(len(pool), (count,))].numpy()
        words = pool[torch.randint(len(pool), (256,))].numpy()

        def plain_vlad() -> object:
            nearest = torch.from_numpy(((words**2).sum(1) / 2 - x @ words.T).argmin(1))
            rows, centers = torch.from_numpy(x), torch.from_numpy(words)
            return torch.zeros_like(centers).index_add_(0, nearest, rows - centers[nearest])

        name = f"{count:,} x {x.shape[1]}"
        peers: dict[str, Call] = {"numpy": plain_vlad}
        yield _case(f"vlad, {name}, K 256", lambda: features.vlad(x, words, False), peers, x)
        peers = {"scikit-learn": lambda: PCA(64, svd_solver="covariance_eigh").fit(x)}
        yield _case(f"fit_pca, {name}", lambda: features.fit_pca(x, 64), peers, x)


def _metrics() -> Iterator[Case]:
    random = np.random.default_rng(0)
    for count, classes in (200, 10), (20_000, 200):
        scores, labels = random.random((count, classes), np.float32), np.arange(count) % classes
        relevant = labels[:, None] == np.arange(classes)
        yield _case(
            f"top_k_error, {count:,} x {classes}",
            lambda: metrics.top_k_error(scores, labels),
            {"scikit-learn": lambda: scikit_metrics.top_k_accuracy_score(labels, scores, k=5)},
            scores,
        )
        yield _case(
            f"average_precision, {count:,} x {classes}",
            lambda: metrics.average_precision(scores, relevant),
            {"scikit-learn": lambda: scikit_metrics.average_precision_score(relevant, scores)},
            scores,
        )
    for count in 20, 2000:
        table = random_boxes(count, 1, 1)[:, 1:].double()
        boxes = table.numpy()
        yield _case(
            f"box_iou, {count:,} x {count:,}",
            lambda: metrics.box_iou(boxes, boxes),
            {"torchvision": lambda: torchvision.ops.box_iou(table, table)},
            boxes,
        )


def utilities(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        for cases in _hog, _encodings, _metrics:
            yield from cases()
