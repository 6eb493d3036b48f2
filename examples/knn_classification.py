"""kNN classification among 50,000 embeddings, with scikit-learn and with univfast."""

import argparse
import timeit

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import univfast as uf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=50_000)
parser.add_argument("--queries", type=int, default=2000)
parser.add_argument("--width", type=int, default=384)
parser.add_argument("--metric", choices=["cosine", "euclidean"], default="cosine")
sizes = parser.parse_args()

# In place of a network's embeddings: 100 classes that overlap.
generator = np.random.default_rng(0)
labels = generator.integers(100, size=sizes.rows + sizes.queries)
centres = generator.standard_normal((100, sizes.width), np.float32)
embeddings = centres[labels] + 3 * generator.standard_normal((len(labels), sizes.width), np.float32)
train, test = slice(sizes.rows), slice(sizes.rows, None)


def classify(kind):
    """Returns the predictions, and the seconds that fitting and predicting take."""

    def job():
        classifier = kind(n_neighbors=20, metric=sizes.metric)
        return classifier.fit(embeddings[train], labels[train]).predict(embeddings[test])

    return job(), min(timeit.repeat(job, number=1, repeat=2))


expected, before = classify(KNeighborsClassifier)
actual, after = classify(uf.KNeighborsClassifier)  # the one change

np.testing.assert_array_equal(actual, expected)
print(f"scikit-learn {before * 1e3:.0f} ms, univfast {after * 1e3:.0f} ms: {before / after:.2f}x")
print(f"The predictions are equal, and {np.mean(actual == labels[test]):.1%} of them are right.")
