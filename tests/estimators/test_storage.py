import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold

import univfast as uf
from univfast.estimators import load

X, y = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[y]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("estimator", "X", "y", "method"),
    [
        (uf.LinearSVM(class_weight={0: 2.0}), X, y, "decision_function"),
        (uf.LinearSVM(), pd.DataFrame(X, columns=list("abcd")), NAMES.astype(object), "predict"),
        (uf.LinearSVMCV(np.logspace(-1, 1, 3)), X.astype(np.float32), NAMES, "predict"),
        (uf.AveragedLinearSVM(), X, np.eye(3)[y], "predict"),
        (uf.GaussianMixture(2, means_init=X[[0, 99]]), X, None, "score_samples"),
        (uf.MixtureEncoder(2, "super"), X.reshape(5, 30, 4), None, "transform"),
    ],
)
def test_round_trip(estimator, X, y, method, path):
    estimator.fit(X, y).save(path)
    loaded = type(estimator).load(path)
    assert repr(loaded) == repr(estimator) == repr(load(path))
    assert vars(loaded).keys() == vars(estimator).keys()
    results = (getattr(one, method)(X) for one in (loaded, estimator))
    np.testing.assert_array_equal(*results, strict=True)
    assert list(path.parent.iterdir()) == [path]


def test_any_safetensors_reader_gets_the_arrays(path):
    svm = uf.LinearSVM().fit(X, y)
    svm.save(path)
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["coef_"], svm.coef_)


def test_what_cannot_be_saved_is_named_and_leaves_the_file(path):
    path.write_text("earlier")
    with pytest.raises(NotFittedError):
        uf.LinearSVM().save(path)
    with pytest.raises(TypeError, match="cannot save cv, a KFold"):
        uf.LinearSVMCV(cv=KFold(3)).fit(X, y).save(path)
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"format_version": 2}, "has format version 2"),
        ({"format_version": 1, "content": {"estimator": ["Popen", {}]}}, "not an estimator"),
        ({"format_version": 1, "content": 5}, "not an estimator"),
        ([], "not an estimator"),
    ],
)
def test_foreign_headers_are_refused(header, message, path):
    safetensors.numpy.save_file({}, path, {"univfast": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_other_and_damaged_files_are_refused(path):
    uf.LinearSVM().fit(X, y).save(path)
    with pytest.raises(ValueError, match="holds a LinearSVM, not a GaussianMixture"):
        uf.GaussianMixture.load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not an estimator"):
        load(path)


def test_a_failed_save_names_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"svm\.safetensors"):
        uf.LinearSVM().fit(X, y).save(tmp_path / "absent" / "svm.safetensors")
