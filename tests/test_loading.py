"""`uf.load` opens whatever was saved, in any process, through one table of classes."""

import importlib
import inspect
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import univfast as uf
from univfast.common.records import Record
from univfast.common.saved_classes import HOMES, saved_class, saved_name
from univfast.common.stored import Decoder, Encoder
from univfast.estimators.storage import Stored
from univfast.features.backbones.storage import StoredModule

RELEASE = Path(__file__).parent / "released" / "a91f8ff"


def descendants(base):
    return {kind for child in base.__subclasses__() for kind in (child, *descendants(child))}


def test_the_table_holds_every_class_that_can_be_saved():
    for module in pkgutil.walk_packages(uf.__path__, "univfast."):
        if module.name != "univfast.__main__":
            importlib.import_module(module.name)
    only_bases = {"_LinearClassifier", "Augmenter", "GalleryAugmenter", "ImageAugmenter"}
    never_saved = {*only_bases, "RecordingSVM"}  # A probe keeps only its weights.
    ours = {
        kind
        for kind in descendants(Stored) | descendants(StoredModule)
        if kind.__module__.startswith("univfast.")
        and not (inspect.isabstract(kind) or kind.__name__ in never_saved)
    }
    assert {kind.__name__ for kind in ours} == set(HOMES)
    assert all(saved_class(saved_name(kind), object) is kind for kind in ours)


def test_a_fresh_process_opens_the_recipes_files():
    names = ["ShallowExpert", "DAP", "SemanticCode"]
    files = [next(RELEASE.glob(f"*/{name}.safetensors")) for name in names]
    code = """if True:
        import sys, univfast as uf
        for load, file in zip([uf.estimators.load, uf.load, uf.load], sys.argv[1:]):
            print(type(load(file)).__name__)
    """
    printed = subprocess.check_output([sys.executable, "-c", code, *files], text=True)
    assert printed.split() == names


@pytest.mark.parametrize("path", ["results/svm", "results/svm/results.json"])
def test_results_open_as_an_evaluation(path):
    scores = json.loads((RELEASE / "results/answers.json").read_bytes())["svm"]["scores"]
    assert uf.load(RELEASE / path).scores["colour"].to_dict() == pytest.approx(scores)


def test_other_files_are_refused_with_the_cause(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(2)}, tmp_path / "weights.safetensors")
    torch.save(torch.nn.ReLU(), tmp_path / "pickle.pt")
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=rf"{path.name}.*univfast did not write it"):
            uf.load(path)
    with pytest.raises(ValueError, match="holds something else"):
        uf.load(next(RELEASE.glob("checkpoints/sgd/*")))
    with pytest.raises(FileNotFoundError, match="absent"):
        uf.load(tmp_path / "absent")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ARRAYS = arrays(st.sampled_from("?Bifd"), array_shapes(min_dims=0, min_side=0, max_side=2))
SETTINGS = st.recursive(
    SCALARS | ARRAYS | ARRAYS.map(torch.tensor) | ARRAYS.map(np.transpose),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from([1, "1", "list", "header", "", (0, 1)]), inner)
    ),
    max_leaves=8,
)


@given(SETTINGS)
def test_any_settings_come_back_as_they_were(settings):
    encoder = Encoder()
    notes = {"settings": encoder.encode(settings, "settings")}
    record = Record.from_bytes(Record(encoder.arrays, notes).to_bytes())
    with np.printoptions(floatmode="unique"):
        assert repr(Decoder(record.arrays).decode(record.notes["settings"])) == repr(settings)
