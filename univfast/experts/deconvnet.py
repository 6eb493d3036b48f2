"""Zeiler and Fergus's deconvnet: the pattern in an image that a unit responds to.

It is backpropagation with two changes. Each ReLU rectifies the signal going down, whatever it did
on the way up, and response normalisation is skipped. So it serves any network built on ReLUs.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from univfast.common.checks import check_integer, check_shape
from univfast.data.images import grey_range_of, in_grey_range, list_images
from univfast.data.images.decoding import AnyImage
from univfast.features import Backbone, load_backbone
from univfast.features.backbones.layers import check_layer_name, output_of

_BATCH_SIZE = 8
_MIN_TILE = 96  # pixels along a side


def deconvolve(network: nn.Module, layer: str, channel: int, images: Tensor) -> Tensor:
    """Projects the channel's strongest activation in each image [B, C, H, W] back to its pixels.

    `layer` names a submodule. The network runs in the mode that it is in: call `eval()` first.
    """
    check_layer_name(type(network).__name__, network, layer)
    check_shape("images", images, "B", "C", "H", "W")
    images = images.detach().requires_grad_()
    with torch.enable_grad(), _DeconvnetRules():
        strongest = _strongest(network, layer, channel, images.clone())
    return torch.autograd.grad(strongest, images, strongest.detach())[0]


def picture_unit(
    model: str | nn.Module | Backbone,
    layer: str,
    channel: int,
    images: Iterable[AnyImage],
    top: int = 9,
) -> Image.Image:
    """The `top` patches in the images that excite a channel most, beside their projections.

    `model` is a name as in `univfast evaluate`, a `Backbone`, or a module that takes ImageNet's
    preprocessing. Images that leave the channel silent are not shown.
    """
    top = check_integer("top", top, 1)
    images = list_images(images)
    files = in_grey_range(images, grey_range_of(images))
    if isinstance(model, str):
        model = load_backbone(model)
    backbone = model if isinstance(model, Backbone) else Backbone(type(model).__name__, model)
    network, preprocessing = backbone.network, backbone.preprocessing
    check_layer_name(backbone.name, network, layer)

    device = backbone.test_pattern().device
    with backbone.frozen_on(device):
        batches = preprocessing.batches(files, _BATCH_SIZE, device)
        strengths = torch.cat([_strongest(network, layer, channel, batch) for batch in batches])
        ranking = strengths.argsort(descending=True, stable=True)[:top]
        if not (best := [files[i] for i in ranking if strengths[i] > 0]):
            raise ValueError(f"channel {channel} of {layer!r} responds to none of these images")
        inputs = next(preprocessing.batches(best, top, device))
        projections = deconvolve(network, layer, channel, inputs).cpu()

    peaks = projections.abs().amax((1, 2, 3), keepdim=True)
    shown = 0.5 + projections / (2 * peaks.where(peaks > 0, 1))
    tiles = torch.stack([preprocessing.as_pixels(inputs.cpu()), shown], 1)
    return _draw(_crop_to_supports(tiles, projections))


def _strongest(network: nn.Module, layer: str, channel: int, images: Tensor) -> Tensor:
    output = output_of(network, layer, images)
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        raise ValueError(f"the layer {layer!r} must give a tensor [B, C] or [B, C, H, W]")
    channel = check_integer("channel", channel, 0, output.shape[1] - 1)
    return output[:, channel, None].flatten(1).max(1).values


class _DeconvnetRules(TorchFunctionMode):
    """Catches the functions and not the modules, because many networks call `F.relu` directly."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.local_response_norm:
            return _passing_down(args[0], function(*args, **kwargs), torch.clone)
        if function in (F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_):
            result = _passing_down(args[0], args[0].relu(), torch.relu)
            in_place = kwargs.get("inplace") or function in (torch.relu_, Tensor.relu_)
            return args[0].copy_(result) if in_place else result
        return function(*args, **kwargs)


def _passing_down(source: Tensor, value: Tensor, rule: Callable[[Tensor], Tensor]) -> Tensor:
    """`value`, whose gradient reaches `source` through `rule` alone."""
    link = source - source.detach()
    if link.requires_grad:
        link.register_hook(rule)
    return value.detach() + link


def _crop_to_supports(pairs: Tensor, projections: Tensor) -> Tensor:
    """Cuts [B, 2, 3, H, W] to windows of one size, each around its projection's non-zeros."""
    for axis, others in ((3, (1, 3)), (4, (1, 2))):
        touched, side = projections.ne(0).any(others).byte(), pairs.shape[axis]
        first, end = touched.argmax(1), side - touched.flip(1).argmax(1)
        size = int(((end - first) * touched.amax(1)).max()) or side
        starts = ((first + end - size) // 2).clamp(0, side - size).tolist()
        windows = zip(pairs, starts, strict=True)
        pairs = torch.stack([pair.narrow(axis - 1, start, size) for pair, start in windows])
    return pairs


def _draw(pairs: Tensor) -> Image.Image:
    from torchvision.transforms.functional import to_pil_image
    from torchvision.utils import make_grid

    zoom, columns = math.ceil(_MIN_TILE / max(pairs.shape[3:])), math.ceil(len(pairs) ** 0.5)
    grids = [
        make_grid(F.interpolate(tiles, scale_factor=zoom), columns, pad_value=1)
        for tiles in pairs.clamp(0, 1).unbind(1)
    ]
    return to_pil_image(torch.cat(grids, 2))
