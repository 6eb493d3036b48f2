"""A predictor as its exported file shows it: pixels in, probabilities out, and words for both."""

import copy
import json
from typing import Any

import torch
from torch import Tensor, nn

from univfast.data.images.preprocessing import Preprocessing

OUTPUT = "probabilities"

_RESIZING = {
    "center": "keep the proportions, and make it just cover `resize`",
    "center_floor": "keep the proportions, and make it just cover `resize` (the crop's corner is "
    "rounded down)",
    "squash": "stretch it to `resize`",
    "border": "keep the proportions, make it just fit in `resize`, and pad it with `fill`",
}


class Standalone(nn.Module):
    """A float32 copy of a predictor, on the CPU. Parts that frame images alike share an input.

    Attributes:
        inputs: How to prepare each input, by its name.
    """

    def __init__(self, predictor: Any) -> None:
        super().__init__()
        # Weights that the evaluation rounded to bfloat16 stay rounded: the probe has learnt those.
        self.predictor = copy.deepcopy(predictor).to("cpu").float().requires_grad_(False)
        self._preprocessings: list[Preprocessing] = []
        for part in self.predictor.parts:
            part.backbone.precision = torch.float32
            self._preprocessings.append(part.backbone.preprocessing)
        framings = list(map(_framing, self._preprocessings))
        distinct = [own for index, own in enumerate(framings) if own not in framings[:index]]
        self._input_of = list(map(distinct.index, framings))
        names = ["image"] if len(distinct) == 1 else [f"image{i}" for i in range(len(distinct))]
        self.inputs = dict(zip(names, distinct, strict=True))
        self.eval()

    def forward(self, *images: Tensor) -> Tensor:
        batches = [
            preprocessing.as_inputs(images[index])
            for preprocessing, index in zip(self._preprocessings, self._input_of, strict=True)
        ]
        return self.predictor.probabilities(self.predictor(*batches))

    def pixels(self, images: list[Any]) -> tuple[Tensor, ...]:
        """The arguments of `forward`, as the metadata tells anyone to make them."""
        own = (self._preprocessings[self._input_of.index(i)] for i in range(len(self.inputs)))
        stacks = (torch.stack([torch.from_numpy(p.decode(i)) for i in images]) for p in own)
        return tuple((stack.permute(0, 3, 1, 2) / 255).contiguous() for stack in stacks)

    def metadata(self) -> dict[str, str]:
        """Every value is JSON."""
        predictor = self.predictor
        facts = {
            "classes": predictor.classes,
            "multilabel": predictor.multilabel,
            "preprocessing": self.inputs,
        }
        if predictor.grey_range and predictor.grey_range.spans:
            facts["grey_range"] = predictor.grey_range.to_json()
        return {key: json.dumps(value) for key, value in facts.items()}


def _framing(preprocessing: Preprocessing) -> dict[str, Any]:
    """All that happens to an image before it is normalised, which the file does itself."""
    size, mode = preprocessing.input_size[1:], preprocessing.crop_mode.removesuffix("_floor")
    fill = [round(255 * mean) if mode == "border" else 0 for mean in preprocessing.mean]
    return {
        "size": list(size),
        "resize": [int(side / preprocessing.crop_pct) for side in size],
        "crop_mode": mode,
        "crop_rounding": "even" if mode == preprocessing.crop_mode else "down",
        "interpolation": preprocessing.interpolation,
        "fill": fill,
        "steps": "Turn the image upright, in RGB. Resize it with Pillow's `interpolation`: "
        f"{_RESIZING[mode]}. Crop `size` from its centre, and round a corner between two pixels "
        "as `crop_rounding` says. Sizes are [height, width]. Divide by 255, and stack as float32 "
        "[batch, 3, height, width]. Do not normalise it.",
    }
