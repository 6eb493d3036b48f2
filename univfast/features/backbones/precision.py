"""Tell whether a network gives the same features in bfloat16 as in float32."""

from importlib.resources import files
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from univfast.features.backbones.backbone import Backbone

# Chosen from how far scores move: see "Precision" in docs/guides/scale.md.
MAX_DRIFT = 0.035

# These are in scikit-image's wheel, where others of its samples would be downloaded.
_PHOTOGRAPHS = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "grass.png",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)


def sample_photographs() -> list[Path]:
    """A few real images, to try a network on."""
    return [Path(str(files("skimage") / "data" / name)) for name in _PHOTOGRAPHS]


def tuned_if_faithful(backbone: Backbone, device: torch.device) -> Backbone | None:
    """The backbone for inference in bfloat16, if its pooled output, map and logits stay put."""
    photographs = sample_photographs()
    (images,) = backbone.preprocessing.batches(photographs, len(photographs), device)
    exact = _outputs(backbone, images)
    try:
        tuned = backbone.for_inference(torch.bfloat16)
        reduced = _outputs(tuned, images)
    except Exception:  # Someone's own module may object to the type in any way.
        return None
    kept = all(drift(*pair) <= MAX_DRIFT for pair in zip(exact, reduced, strict=True))
    return tuned if kept else None


def drift(exact: Tensor, rounded: Tensor) -> float:
    """The error of features `[images, ...]`, as a share of how much the images' features differ.

    Both are centred, as a probe's intercept would. Uncentred, features that crowd around their
    mean have cosines near 1 even when rounding has erased all that tells them apart.
    """
    exact, rounded = (normalize(each.flatten(1).cpu().double()) for each in (exact, rounded))
    exact, rounded = exact - exact.mean(dim=0), rounded - rounded.mean(dim=0)
    error = (rounded - exact).norm()
    return 0.0 if error == 0 else float(error / exact.norm())


def _outputs(backbone: Backbone, images: Tensor) -> list[Tensor]:
    with backbone.frozen_on(images.device):
        outputs = backbone(images.clone())  # A module may change its input in place.
    return [each for each in (outputs.pooled, outputs.map, outputs.logits) if each is not None]
