"""The deep experts: classic ImageNet and CIFAR classifiers, to be trained like any module."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from univfast.common.checks import check_choice, check_integer, check_positive
from univfast.experts.auxiliary_heads import AuxiliaryHeads

_FROM_TORCHVISION = ("alexnet", "vgg16", "vgg19", "googlenet")


def deep_expert(name: str, num_classes: int = 1000, auxiliary_heads: bool = False) -> nn.Module:
    """An untrained network from images [B, 3, 224, 224] to logits. NIN takes any size from 8.

    Args:
        name: `nin`, `zfnet`, `cnn5`, `cnn6` or `bignet`; or, from torchvision, `alexnet`, `vgg16`,
            `vgg19` or `googlenet`. The shapes of `cnn6` and `bignet` are reconstructions.
        auxiliary_heads: Whether to wrap it in `AuxiliaryHeads`, to be trained by their `loss`.
    """
    check_choice("name", name, (*_OWN, *_FROM_TORCHVISION))
    num_classes = check_integer("num_classes", num_classes, 1)
    network = _OWN[name](num_classes) if name in _OWN else _from_torchvision(name, num_classes)
    if not auxiliary_heads:
        return network
    published = {"inception4a": 512, "inception4d": 528} if name == "googlenet" else None
    return AuxiliaryHeads(network, num_classes, published)


def network_in_network(num_classes: int, width: float = 1, batch_norm: bool = False) -> nn.Module:
    """By default the published network, which needs hundreds of epochs.

    Args:
        width: A multiple of the published numbers of filters.
        batch_norm: Follows each convolution, and replaces the dropout and the class maps' ReLU.
    """
    num_classes = check_integer("num_classes", num_classes, 1)
    width = check_positive("width", width)
    wide, middle, narrow = (max(1, round(width * filters)) for filters in (192, 160, 96))

    def block(size: int, *widths: int) -> Iterator[nn.Module]:
        for pair, side in zip(pairwise(widths), (size, 1, 1), strict=True):
            convolution, relu = _convolution(*pair, side)
            yield from (convolution, *[nn.BatchNorm2d(pair[1])] * batch_norm, relu)

    def pool() -> list[nn.Module]:
        return [_pool(ceil_mode=True), *[nn.Dropout()] * (not batch_norm)]

    layers = [
        *(*block(5, 3, wide, middle, narrow), *pool()),
        *(*block(5, narrow, wide, wide, wide), *pool()),
        *block(3, wide, wide, wide, num_classes),
    ]
    network = _join(layers[:-2] if batch_norm else layers, [nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return _initialized(network, partial(nn.init.normal_, std=0.05))


@torch.no_grad()
def limit_filters(convolution: nn.Conv2d, rms: float = 0.1) -> None:
    """Scales larger filters back to this root mean square, as ZFNet's first layer needs."""
    length = check_positive("rms", rms) * convolution.weight[0].numel() ** 0.5
    convolution.weight.renorm_(2, 0, length)


def _from_torchvision(name: str, num_classes: int) -> nn.Module:
    from torchvision.models import get_model

    # With its own auxiliary classifiers, GoogLeNet would return a tuple in training.
    options = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
    return get_model(name, num_classes=num_classes, **options)


def _cnn(num_classes: int, middle: int = 2, width: int = 1) -> nn.Module:
    """Krizhevsky's network in one piece, with `middle` layers of 384 filters, times `width`."""
    first, second = 96 * width, 256 * width
    return _classic(
        [
            *(*_convolution(3, first, 11, stride=4, padding=2), _response_norm(), _pool()),
            *(*_convolution(first, second, 5), _response_norm(), _pool()),
        ],
        [second, *[384 * width] * middle, second],
        num_classes,
    )


def _zfnet(num_classes: int) -> nn.Module:
    return _classic(
        [
            *(*_convolution(3, 96, 7, stride=2, padding=1), _pool(padding=1), _response_norm()),
            *(*_convolution(96, 256, 5, stride=2, padding=0), _pool(padding=1), _response_norm()),
        ],
        [256, 384, 384, 256],
        num_classes,
    )


def _classic(stem: list[nn.Module], widths: list[int], num_classes: int) -> nn.Module:
    """The stem, 3 x 3 convolutions through `widths`, and three dense layers."""
    body = [layer for pair in pairwise(widths) for layer in _convolution(*pair, 3)]
    network = _join(
        [*stem, *body, _pool()],
        [
            nn.Flatten(),
            *(nn.Linear(widths[-1] * 6 * 6, 4096), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()),
            nn.Linear(4096, num_classes),
        ],
    )
    return _initialized(network, partial(nn.init.kaiming_normal_, nonlinearity="relu"))


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, padding: int | None = None
) -> list[nn.Module]:
    padding = size // 2 if padding is None else padding
    return [nn.Conv2d(inputs, outputs, size, stride, padding), nn.ReLU()]


_pool = partial(nn.MaxPool2d, 3, 2)
_response_norm = partial(nn.LocalResponseNorm, 5, alpha=5e-4, k=2)  # torch divides alpha by 5


def _join(features: list[nn.Module], classifier: list[nn.Module]) -> nn.Module:
    return nn.Sequential(
        OrderedDict(features=nn.Sequential(*features), classifier=nn.Sequential(*classifier))
    )


def _initialized(network: nn.Module, fill: Callable[[torch.Tensor], object]) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            fill(layer.weight)
            layer.get_parameter("bias").data.zero_()
    return network


_OWN: dict[str, Callable[[int], nn.Module]] = {
    "nin": network_in_network,
    "zfnet": _zfnet,
    "cnn5": _cnn,
    "cnn6": partial(_cnn, middle=3),
    "bignet": partial(_cnn, width=2),
}
