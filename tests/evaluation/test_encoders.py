import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.feature import fisher_vector
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from univfast.data import load_task
from univfast.evaluation import extraction
from univfast.evaluation.encoders import ENCODERS, Encoders
from univfast.evaluation.vocabulary import Vocabulary
from univfast.features import Outputs

CPU = torch.device("cpu")
MAP_ENCODERS = ["avg", "spm", "fisher", "super"]


@pytest.fixture
def outputs():
    torch.manual_seed(0)
    maps = torch.randn(20, 80, 7, 6) * torch.linspace(1, 9, 80)[:, None, None] + 3
    return Outputs(pooled=torch.randn(20, 9), logits=torch.randn(20, 50), map=maps)


def encode(names, outputs):
    encoders = Encoders(names)
    encoders.fit([outputs], seed=0)
    return encoders(outputs)


def extract(task, backbone, names=MAP_ENCODERS, batch_size=5, encoders=None):
    return extraction.extract_features(
        load_task(task),
        backbone,
        encoders or Encoders(names),
        device=CPU,
        batch_size=batch_size,
        seed=0,
        advance=lambda _: None,
    )


def test_encoders_give_unit_rows_and_the_same_ones_alone_as_together(outputs):
    together = encode(ENCODERS, outputs)
    assert {name: codes.shape[1] for name, codes in together.items()} == {
        "avg": 9, "spm": 5 * 80, "fisher": 2 * 32 * 64, "super": 2 * 32 * 64, "cbs": 50
    }  # fmt: skip
    for name, codes in together.items():
        torch.testing.assert_close(codes.norm(dim=1), torch.ones(20))
        torch.testing.assert_close(encode([name], outputs), {name: codes})


def test_spm_is_the_maxima_of_the_whole_map_and_its_quarters(outputs):
    levels = [F.adaptive_max_pool2d(outputs.map, cells).flatten(1) for cells in (1, 2)]
    torch.testing.assert_close(encode(["spm"], outputs)["spm"], F.normalize(torch.cat(levels, 1)))


def test_cbs_keeps_the_clear_concepts_at_temperature_three():
    # The probabilities are 0.8, 0.2 and 98 near zero, so K = round(4 * 0.8 * 1.65) = 5.
    logits = torch.full((1, 100), -60.0)
    logits[0, [7, 2]] = 3 * torch.tensor([0.8, 0.2]).log()
    codes = encode(["cbs"], Outputs(logits, logits, None))["cbs"][0]
    assert codes.count_nonzero() == 5
    torch.testing.assert_close(codes[[7, 2]], torch.tensor([4, 1]) / 17**0.5)


def test_fisher_is_scikit_images_on_scikit_learns_principal_components(outputs):
    vocabulary = Vocabulary.fit([outputs.map], seed=0)
    cells = outputs.map.flatten(2).mT.double()
    pca = PCA(64).fit(cells.flatten(0, 1))
    cosines = F.normalize(vocabulary.projection.double(), dim=0).T @ torch.tensor(pca.components_.T)
    torch.testing.assert_close(cosines.abs(), torch.eye(64).double(), atol=1e-4, rtol=0)

    mixture = GaussianMixture(32, covariance_type="diag")
    mixture.weights_, mixture.means_, mixture.covariances_ = (
        part.double().numpy()
        for part in (vocabulary.weights, vocabulary.means, vocabulary.variances)
    )
    mixture.precisions_cholesky_ = mixture.covariances_**-0.5
    projected = (cells[0] - vocabulary.center) @ vocabulary.projection.double()
    # scikit-image puts a block for the weights first, and flips the variances' sign.
    raw = fisher_vector(projected.numpy(), mixture)[32:] * np.repeat([1, -1], 32 * 64)
    actual = vocabulary.encode(outputs.map)[0][0].numpy()
    np.testing.assert_allclose(actual * np.abs(actual), raw / np.abs(raw).sum(), atol=1e-6)


@pytest.mark.parametrize(
    "maps", [torch.zeros(4, 8, 4, 4), torch.arange(24.0).reshape(2, 3, 2, 2)], ids=["flat", "few"]
)
def test_degenerate_maps_give_finite_codes(maps):
    assert all(codes.isfinite().all() for codes in Vocabulary.fit([maps], seed=0).encode(maps))


def test_test_images_change_nothing_that_is_fitted(make_task, tiny_backbone):
    first = extract(make_task("first"), tiny_backbone)
    second = extract(make_task("second", mislabelled=5, test_seed=2), tiny_backbone)
    for name in MAP_ENCODERS:
        np.testing.assert_array_equal(first[name].train, second[name].train)
        assert not np.allclose(first[name].test, second[name].test)


def test_each_image_passes_through_the_backbone_once(make_task, tiny_backbone):
    batch_sizes = []
    tiny_backbone.network.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0])))
    extract(make_task(), tiny_backbone)
    assert sum(batch_sizes) == 12 + 10


def test_only_a_bounded_sample_is_held_and_rows_keep_their_order(
    make_task, tiny_backbone, monkeypatch
):
    class Watched(Encoders):
        def fit(self, sample, seed):
            self.held_bytes = sum(batch.map.nbytes for batch in sample)
            super().fit(sample, seed)

    task, encoders = make_task(), Watched(MAP_ENCODERS)
    monkeypatch.setattr(extraction, "MAX_HELD_BYTES", 10_000)
    features = extract(task, tiny_backbone, encoders=encoders, batch_size=3)
    assert 0 < encoders.held_bytes <= 10_000

    loaded = load_task(task)
    with tiny_backbone.frozen_on(CPU):
        (at_once,) = tiny_backbone.stream(loaded.train.images + loaded.test.images, 100, CPU)
    for name, expected in encoders(at_once).items():
        rows = np.concatenate([features[name].train, features[name].test])
        np.testing.assert_allclose(rows, expected, atol=1e-3)
