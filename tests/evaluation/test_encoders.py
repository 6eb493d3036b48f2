import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage.feature import fisher_vector
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from univfast.evaluation import encoders
from univfast.evaluation.encoders import ENCODERS
from univfast.features import Outputs
from univfast.features.encodings.vocabulary import Vocabulary


@pytest.fixture
def outputs():
    torch.manual_seed(0)
    maps = torch.randn(20, 80, 7, 6) * torch.linspace(1, 9, 80)[:, None, None] + 3
    return Outputs(torch.randn(20, 9), torch.randn(20, 50), maps, torch.randn(20, 6, 50))


def encode(names, outputs):
    vocabulary = None if outputs.map is None else encoders.fit_vocabulary([outputs], 0, 32)
    return encoders.encode(outputs, names, vocabulary)


def test_encoders_give_unit_rows_and_the_same_ones_alone_as_together(outputs):
    together = encode([name for name in ENCODERS if name != "fused"], outputs)  # It gives several.
    assert {name: codes.shape[1] for name, codes in together.items()} == {
        "avg": 9, "spm": 5 * 80, "fisher": 2 * 32 * 64, "super": 2 * 32 * 64, "cbs": 50,
        "cle": 50,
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


def test_cle_keeps_each_regions_own_concept_and_none_of_its_noise():
    logits = torch.zeros(1, 3, 1000)
    logits[0, 0, 700], logits[0, 1, 800] = 60, 60  # The third region shows nothing.
    codes = encode(["cle"], Outputs(logits[:, 0], None, None, logits))["cle"][0]
    torch.testing.assert_close(codes[[700, 800]], torch.full((2,), 0.5**0.5))
    assert codes.count_nonzero() == 2 + 4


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
