"""Learning a bank of concepts, and coding with it. Run by itself, it measures memory."""

import resource
import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.svm import LinearSVC
from torch import Tensor

from benchmarks.harness import Case, on_all_threads
from benchmarks.sparsity import torch_content_sparsity
from univfast.universal import ConceptBank, SemanticCode

DIM, POSITIVES, NEGATIVES = 512, 20, 2000
PEER_ROWS = 256


def _features(rows: int, device: torch.device | None = None) -> Tensor:
    return F.normalize(torch.randn(rows, DIM, device=device).relu_())


def _random_bank(concepts: int) -> ConceptBank:
    bank = ConceptBank(_features(NEGATIVES))
    return bank.add_classifiers(map(str, range(concepts)), torch.randn(concepts, DIM))


def concept_bank(device: torch.device) -> Iterator[Case]:
    for concepts, negatives in [(20, NEGATIVES), (4, 10 * NEGATIVES)] * (device.type == "cpu"):
        pool, centres = _features(negatives), _features(concepts).repeat_interleave(POSITIVES, 0)
        features = F.normalize(centres + 2 * _features(len(centres)))
        labels = [str(row // POSITIVES) for row in range(len(features))]
        targets = np.arange(POSITIVES + negatives) < POSITIVES

        def liblinear(own: Tensor) -> object:
            return LinearSVC(C=0.1, class_weight="balanced").fit(torch.cat([own, pool]), targets)

        yield Case(
            f"{concepts} concepts, {negatives:,} negatives",
            lambda: ConceptBank(pool).add(features, labels),
            {"scikit-learn": on_all_threads(liblinear, features.split(POSITIVES))},
            pool.nbytes + features.nbytes,
        )


def semantic_code(device: torch.device) -> Iterator[Case]:
    for rows, concepts in (10_000, 1000), (1000, 30_000):
        code, features = SemanticCode(_random_bank(concepts)).to(device), _features(rows, device)

        def plain() -> None:  # It is spared building the CSR.
            for part in features.split(PEER_ROWS):
                torch_content_sparsity(code.bank(part), 4 * code.k)

        yield Case(
            f"{rows:,} images, {concepts:,} concepts",
            lambda: code.transform(features),
            {"torch": plain},
            features.nbytes + code.bank.weight.nbytes,
            2 * rows * concepts * DIM,
        )


def main() -> None:
    def peak() -> str:
        return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB"

    torch.manual_seed(0)
    features = torch.randn(20_000, DIM).relu_()
    print(f"imports and features: {peak()}")
    code = SemanticCode(_random_bank(30_000))
    print(f"30,000 concepts: {peak()}")
    for rows in 2000, 20_000:
        start, codes = time.perf_counter(), code.transform(features[:rows].numpy())
        print(
            f"{rows:,} images: {time.perf_counter() - start:.1f} s, {peak()}, codes "
            f"{(codes.data.nbytes + codes.indices.nbytes) / 2**20:.0f} MiB "
            f"in place of {4 * rows * len(code.names) / 2**20:,.0f}"
        )


if __name__ == "__main__":
    main()
