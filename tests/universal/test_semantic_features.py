"""Planted concepts: an image's features are the directions of what it shows, plus noise."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.svm import LinearSVC
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import univfast as uf
from univfast.data import Hierarchy, load_task
from univfast.data.samples import write_sample_tasks
from univfast.features import Backbone, Preprocessing, embed_images
from univfast.features.encodings.concepts import fit_content_sparsity, sparse_concepts
from univfast.universal import ConceptBank, SemanticCode, SemanticFeatures

CONCEPTS, DIM = 40, 128
NAMES = [f"c{concept}" for concept in range(CONCEPTS)]
CPU = torch.device("cpu")
RULES = [{"content_based": False}, {"rule": "entropy"}, {"rule": "threshold"}]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def showing(*concepts, seed=1):
    """One row for each list of concepts."""
    rows = 0.03 * noise(len(concepts), DIM, seed=seed)
    for row, shown in zip(rows, concepts, strict=True):
        row[list(shown)] += 1
    return rows


def examples(concepts):
    parts = [showing(*[[concept]] * 8, seed=100 + concept) for concept in concepts]
    return torch.cat(parts), [NAMES[concept] for concept in concepts for _ in range(8)]


def kept(codes):
    return [row.nonzero().flatten().tolist() for row in codes]


@pytest.fixture(scope="module")
def bank():
    return ConceptBank(noise(300, DIM)).add(*examples(range(CONCEPTS)))


def test_a_concept_is_liblinears_svm_standardised_on_the_other_images():
    features, labels = examples(range(CONCEPTS))
    ours = ConceptBank(features).add(features[:8], labels[:8])  # Its own are among the negatives.
    unit = F.normalize(features).numpy()
    svm = LinearSVC(C=0.1, class_weight="balanced", tol=1e-8).fit(unit, np.arange(len(unit)) < 8)
    decisions = torch.tensor(svm.decision_function(unit)).float()
    z = (decisions - decisions[8:].mean()) / decisions[8:].std()
    torch.testing.assert_close(ours(7 * features)[:, 0], (z - 4).sigmoid(), atol=2e-3, rtol=0)


def test_growing_changes_no_old_score_and_equals_learning_all_at_once(bank, tmp_path):
    images = showing([3], [25], [])
    small = ConceptBank(noise(300, DIM)).add(*examples(range(20)))
    before, code = small(images), SemanticCode(small)
    small.save(tmp_path / "bank")
    for grown in (small, ConceptBank.load(tmp_path / "bank")):
        grown.add(*examples(range(20, CONCEPTS)))
        assert grown.names == bank.names
        assert torch.equal(grown.weight, bank.weight)
        torch.testing.assert_close(grown(images)[:, :20], before, atol=1e-6, rtol=0)
    assert code(images).shape == (3, 20)


def test_an_image_may_teach_several_concepts():
    shown = [[0, 1]] * 4 + [[0]] * 4 + [[1]] * 4 + [[]]
    both = ConceptBank(noise(300, DIM)).add(showing(*shown), [[NAMES[c] for c in s] for s in shown])
    assert kept(both(showing([0], [1], [0, 1], [2])) > 0.9) == [[0], [1], [0, 1], []]


def test_semfeat_keeps_the_k_best_scores_unchanged_and_names_them(bank):
    images = showing([3, 17], [30, 5])
    code = SemanticCode(bank, 2, content_based=False)
    assert kept(code(images)) == [[3, 17], [5, 30]]
    assert torch.equal(code(images)[0, [3, 17]], bank(images)[0, [3, 17]])
    top = code.top_concepts(images)
    assert [set(found) for found in top] == [{"c3", "c17"}, {"c5", "c30"}]
    assert list(top[0].values()) == sorted(bank(images)[0, [3, 17]].tolist(), reverse=True)
    assert torch.equal(SemanticCode(bank, 99, content_based=False)(images), bank(images))


@pytest.mark.parametrize("k", [1, 2, 7, CONCEPTS])
def test_a_threshold_is_fitted_to_the_mean_k_and_survives_a_file(bank, k, tmp_path):
    features = noise(30, DIM, seed=k)
    SemanticCode(bank, k, rule="threshold").fit(features).save(tmp_path / "code")
    codes, scores = uf.load(tmp_path / "code")(features), bank(features)
    assert codes.count_nonzero() == k * len(features)
    assert torch.equal(codes.amax(1), scores.amax(1))
    runners_up = (codes > 0) & (scores < scores.amax(1, keepdim=True))
    assert (scores[runners_up][:, None] > scores[codes == 0]).all()


def test_k_varies_around_its_wanted_mean_on_real_images():
    pixels, digits = load_digits(return_X_y=True)
    names = [f"{digit}, style {row % 4}" for row, digit in enumerate(digits[:800])]
    code = SemanticCode(ConceptBank(pixels[:800]).add(pixels[:800], names), 10)
    counts = np.diff(code.transform(pixels[800:]).indptr)
    assert counts.mean() == pytest.approx(10, rel=0.1)
    assert np.quantile(counts, 0.9) > 2 * np.quantile(counts, 0.1)


@given(st.integers(0, 100), st.floats(1, 150), st.sampled_from([1e-4, 1.0]))
def test_alpha_is_fitted_to_any_mean_k(seed, mean_k, scale):
    scores = scale * (2 * noise(50, 150, seed=seed) - 4).sigmoid()
    counts = fit_content_sparsity(scores, mean_k)(scores).count_nonzero(1).double()
    assert mean_k - 1e-9 <= counts.mean() <= mean_k + 0.1


def test_cle_keeps_each_regions_concept_and_not_the_noise_of_empty_ones(bank):
    regions = showing([0], [9], *[[CONCEPTS + n] for n in range(4)])
    code = SemanticCode(bank, 1).fit(regions)
    (found,) = code.top_concepts(regions[None], CONCEPTS)
    assert {name for name, score in found.items() if score > 0.9} == {"c0", "c9"}
    assert len(found) <= len(regions)
    assert kept(code(regions[:1])) == [[0]]
    # Sparsifying after the maximum would lose the weaker region's best concept.
    scores = torch.tensor([[[0.9, 0.8, 0.0], [0.0, 0.1, 0.3]]])
    assert kept(sparse_concepts(scores, uf.nn.TopK(1))) == [[0, 2]]


def test_dcl_raises_superordinates_keeps_basics_and_sparsifies_subordinates():
    parents = {
        **{"beagle": "dog", "poodle": "dog", "tabby": "cat", "coupe": "car"},
        **{"dog": "animal", "cat": "animal", "car": "vehicle"},
    }
    scores = {"beagle": 0.9, "poodle": 0.5, "tabby": 0.3, "coupe": 0.4, "dog": 0.05, "animal": 0.1}
    few = ConceptBank(noise(20, 6)).add_classifiers(scores, torch.eye(6))
    few.weight, few.bias = torch.zeros(6, 6), torch.tensor(list(scores.values())).logit()
    code = SemanticCode(few, 1, content_based=False, hierarchy=Hierarchy(parents))
    assert code.top_concepts(noise(1, 6), 20)[0] == pytest.approx(
        {"beagle": 0.9, "dog": 0.05, "animal": 0.9, "cat": 0.3, "car": 0.4, "vehicle": 0.4}
    )


def test_dcl_over_wordnet_names_levels_that_no_classifier_knows(wordnet):
    names = ["beagle", "poodle", "sports car"]
    few = ConceptBank(noise(300, DIM)).add_classifiers(names, torch.eye(3, DIM))
    code = SemanticCode(few, hierarchy=Hierarchy.from_wordnet(names))
    assert [list(found) for found in code.top_concepts(showing([1], [2]), 3)] == [
        ["poodle", "animal.n.01", "dog.n.01"],
        ["sports car", "car.n.01", "vehicle.n.01"],
    ]


def test_dcl_with_no_subordinates_keeps_everything(bank):
    code = SemanticCode(bank, hierarchy=Hierarchy(dict.fromkeys(NAMES, "thing")))
    scores = bank(showing([3]))
    assert torch.equal(code(showing([3])), torch.cat([scores, scores.amax(1, keepdim=True)], 1))


@given(st.integers(0, 9), st.sampled_from([(), (1,), (3,)]), st.sampled_from(RULES), st.booleans())
def test_sparse_output_is_the_dense_one(bank, monkeypatch, rows, regions, rule, levels):
    monkeypatch.setattr(uf.universal.semantic_features, "_SCORES_AT_ONCE", 300)
    parents = {name: name[:2] + "x" for name in NAMES} | {f"c{n}x": "thing" for n in range(10)}
    hierarchy = Hierarchy(parents) if levels else None
    code = SemanticCode(bank, 4, hierarchy=hierarchy, **rule)
    features = noise(rows, *regions, DIM)
    torch.testing.assert_close(code.transform(features).to_dense(), code(features))
    matrix = code.transform(features.double().numpy())
    assert isinstance(matrix, scipy.sparse.csr_array)
    np.testing.assert_allclose(matrix.toarray(), code(features), atol=1e-6)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            self.elements = max(self.elements, result.numel())
        return result


def test_30000_concepts_never_need_the_dense_matrix():
    weight = noise(30_000, 48, seed=2)
    with LargestTensor() as largest:
        many = ConceptBank(noise(400, 48)).add_classifiers(map(str, range(30_000)), weight)
        codes = SemanticCode(many, 20, content_based=False).transform(weight[:1500].numpy())
    assert largest.elements < 1500 * 30_000 / 5
    assert codes.nnz == 1500 * 20
    assert (codes.argmax(axis=1) == np.arange(1500)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_transform_gives_a_calls_scores_for_whatever_the_bank_learns_from(bank, dtype):
    own, pixels = copy.deepcopy(bank).to(dtype), (9 * showing([3], [], [5]).abs()).byte()
    pixels[1] = 0
    for rows in pixels.numpy(), pixels.tolist(), pd.DataFrame(pixels), pixels.T.contiguous().T:
        torch.testing.assert_close(torch.as_tensor(own.transform(rows)), own(pixels))
        first, _, last = SemanticCode(own).top_concepts(rows, 1)
        assert [*first, *last] == ["c3", "c5"]


def test_scores_ignore_autocast(bank):
    with torch.autocast("cpu", torch.bfloat16):
        scores = bank(showing([3]))
    assert torch.equal(scores, bank(showing([3])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.add(showing([0], [1]), ["new", "c1"]), ValueError, "one concept named 'c1'"),
        (lambda b: b.add(showing([0]), ["a", "b"]), ValueError, "each of 1 rows, got 2"),
        (lambda b: b.add(showing([0]), [3]), TypeError, "names or lists of names, got 3"),
        (lambda b: b.add(showing([0]), [[]]), ValueError, "at least one concept"),
        (lambda b: b.add(showing([0]) * torch.nan, ["a"]), ValueError, "NaN"),
        (lambda b: b.add(noise(1, 5), ["a"]), ValueError, r"\[rows, 128\]"),
        (lambda b: b.add(b.negatives, ["a"] * 300), ValueError, "not its own images"),
        (lambda b: b.add_classifiers(["a"], torch.zeros(1, DIM)), ValueError, "'a' gives all"),
        (lambda b: SemanticCode(ConceptBank(b.negatives)), ValueError, "no concepts"),
        (lambda b: b(np.ones((1, DIM))), TypeError, "use transform"),
        (lambda b: SemanticCode(b, rule="mass"), ValueError, "rule must be"),
        (lambda b: SemanticCode(b, rule="threshold", content_based=False), ValueError, "no rule"),
        (lambda b: SemanticCode(b, rule="threshold", alpha=2), ValueError, "alpha must be"),
        (lambda b: SemanticCode(b, 0), ValueError, "k must be at least 1"),
        (lambda b: SemanticCode(b, hierarchy=Hierarchy({"c0": "a"})), ValueError, "lacks 39"),
        (lambda b: SemanticCode(b).transform(noise(DIM)), ValueError, "images, dim"),
        (lambda b: SemanticCode(b).transform(noise(1, 5)), ValueError, "128"),
        (lambda b: SemanticCode(b).top_concepts(noise(1, DIM) / 0), ValueError, "infinity"),
        (lambda b: SemanticFeatures(nn.Identity(), SemanticCode(b)), ValueError, "gives 3"),
        (lambda b: embed_images(nn.Identity(), "a.png"), TypeError, "list of files"),
        (lambda b: embed_images(nn.Identity(), noise(1, 3, 8, 8)), ValueError, "H, W, 3"),
    ],
)
def test_bad_input_is_named_and_leaves_the_bank_as_it_was(bank, call, error, message):
    with pytest.raises(error, match=message):
        call(bank)
    assert len(bank.names) == len(bank.weight) == CONCEPTS


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=30).eval()
    return Backbone("tiny", network, Preprocessing((3, 32, 32), 1.0, mean=(0.5,) * 3))


def test_the_cle_encoder_looks_at_the_same_regions(backbone):
    images, head = noise(2, 3, 32, 32), backbone.network.get_classifier()
    own = ConceptBank(noise(20, head.in_features))
    code = SemanticCode(own.add_classifiers(map(str, range(30)), head.weight))
    with backbone.frozen_on(CPU):
        outputs = backbone(images, regions=True)
        torch.testing.assert_close(head(outputs.region_pooled), outputs.region_logits)
        cle, cbs = (SemanticFeatures(backbone, code, regions)(images) for regions in (True, False))
    torch.testing.assert_close(cle, code(outputs.region_pooled))
    torch.testing.assert_close(cbs, code(outputs.pooled))
    assert (cle - cbs).min() > -1e-6
    assert (cle - cbs).max() > 0.01


@pytest.mark.parametrize("mode", ["center", "center_floor", "squash", "border"])
@pytest.mark.parametrize("corner", [np.s_[:3, :3], np.s_[:3, -3:], np.s_[-3:, :3], np.s_[-3:, -3:]])
def test_cle_sees_the_very_corners_of_an_image(mode, corner):
    brightest = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
    network = Backbone("max", brightest, Preprocessing((3, 24, 24), 0.75, mode))
    colours = ConceptBank(noise(50, 3)).add_classifiers(["red", "green", "blue"], torch.eye(3))
    model = SemanticFeatures(network, SemanticCode(colours, 1, content_based=False), regions=True)
    image = np.full((24, 36, 3), (0, 160, 0), np.uint8)
    image[corner] = 255, 0, 0
    assert "red" in model.top_concepts([image])[0]
    assert embed_images(network, [image], regions=True)[0, 1:, 0].max() > 1
    assert embed_images(network, [image])[0, 0] < 1


def test_a_module_of_the_release_still_frames_files_as_it_did():
    release = Path(__file__).parents[1] / "released" / "a91f8ff"
    model = uf.load(release / "modules" / "SemanticFeatures.safetensors")
    files, then = sorted(release.glob("images/colour/*")), model.embedder.preprocessing
    assert model.preprocessing == then != then.with_edges()
    expected = model(next(then.batches(files, len(files), CPU)))
    torch.testing.assert_close(model.transform(files).to_dense(), expected, atol=1e-4, rtol=0)


def test_from_files_to_a_saved_module_that_the_evaluation_takes(backbone, tmp_path):
    task = load_task(write_sample_tasks(tmp_path)[1])
    features = embed_images(backbone, task.train.images)
    own = ConceptBank(features).add(features, [task.classes[label] for label in task.train.labels])
    hierarchy = Hierarchy(dict.fromkeys(task.classes, "photo") | {"photo": "image"})
    model = SemanticFeatures(backbone, SemanticCode(own, 3, hierarchy=hierarchy), regions=True)
    model.save(tmp_path / "model")
    loaded = uf.universal.load(tmp_path / "model")
    assert (loaded.names, loaded.preprocessing) == (model.names, model.preprocessing)

    assert Backbone("cle", loaded).map_layer is None

    files = task.test.images[::12]
    images = next(model.preprocessing.batches(files, 6, CPU))
    assert torch.equal(loaded(images), model(images))
    codes = loaded.transform([str(file) for file in files]).to_dense()
    torch.testing.assert_close(codes, model(images), atol=1e-3, rtol=0)
    best = [next(iter(found)) for found in loaded.top_concepts(files)]
    assert best == [model.names[column] for column in codes.argmax(1)]
    result = uf.evaluate(task, {"cle": loaded}, precision="float32", device="cpu", progress=False)
    assert result.scores.iloc[0, 0] > 2 * 100 / len(task.classes)
