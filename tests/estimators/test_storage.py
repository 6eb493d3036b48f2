import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold

import univfast as uf
from univfast.common.records import Record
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
        (uf.KNeighborsClassifier(3), X, NAMES.astype(object), "predict"),
        (uf.AveragedLinearSVM(), X, np.eye(3)[y], "predict"),
        (uf.RidgeClassifierCV(store_cv_results=True), X, NAMES, "decision_function"),
        (uf.RidgeClassifierCV(scoring="f1"), X.astype(np.float32), y == 1, "predict"),
        (uf.GaussianMixture(2, means_init=X[[0, 99]]), X, None, "score_samples"),
        (uf.MixtureEncoder(2, "super"), X.reshape(5, 30, 4), None, "transform"),
    ],
)
def test_round_trip(estimator, X, y, method, path):
    estimator.fit(X, y).save(path)
    loaded = type(estimator).load(path)
    assert repr(loaded) == repr(estimator) == repr(load(path))
    results = (getattr(one, method)(X) for one in (loaded, estimator))
    np.testing.assert_array_equal(*results, strict=True)
    assert vars(loaded).keys() == vars(estimator).keys()
    assert all(a.flags.writeable for a in vars(loaded).values() if isinstance(a, np.ndarray))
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
    ("version", "content", "message"),
    [
        (3, None, "has format version 3"),
        (2, {"estimator": ["subprocess.Popen", {}]}, "which this univfast does not have"),
        (2, {"estimator": ["universal.MulDiPNet", {}]}, "where that cannot stand"),
        (2, {"pickle": ""}, "unknown entry"),
        (2, 5, "not an estimator"),
    ],
)
def test_foreign_contents_are_refused(version, content, message, path):
    path.write_bytes(Record({}, {"estimator_version": version, "estimator": content}).to_bytes())
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"format_version": 1, "content": {"estimator": ["Popen", {}]}}, "does not have"),
        ([], "univfast did not write it"),
    ],
)
def test_foreign_headers_of_version_1_are_refused(header, message, path):
    safetensors.numpy.save_file({}, path, {"univfast": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_users_subclass_is_not_saved_as_ours(path):
    with pytest.raises(TypeError, match="cannot save it, a LinearSVM"):
        type("LinearSVM", (uf.LinearSVM,), {})().fit(X, y).save(path)


def test_other_and_damaged_files_are_refused(path):
    uf.LinearSVM().fit(X, y).save(path)
    with pytest.raises(ValueError, match="holds a LinearSVM, not a GaussianMixture"):
        uf.GaussianMixture.load(path)
    whole, weights = path.read_bytes(), load(path).coef_.tobytes()
    for content in (whole[:-1], whole.replace(weights, weights[::-1])):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            load(path)


def test_a_failed_save_names_the_path_that_was_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"svm\.safetensors"):
        uf.LinearSVM().fit(X, y).save(tmp_path / "absent" / "svm.safetensors")
