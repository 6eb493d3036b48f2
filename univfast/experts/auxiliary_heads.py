"""GoogLeNet's auxiliary classifiers, which give middle layers a gradient of their own."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.checks import check_integer, check_number, check_shape


class AuxiliaryHeads(nn.Module):
    """A network with a small classifier on some of its layers. Only `loss` uses them.

    Args:
        network: From images to logits. It is trained in place, and serves alone afterwards.
        layers: The name of each layer that gets a head, and the channels of its map. By default
            the ReLUs a third and two thirds of the way along a network of convolutions and ReLUs.
        weight: Of each head's loss, where the network's own has 1.
    """

    def __init__(
        self,
        network: nn.Module,
        num_classes: int,
        layers: Mapping[str, int] | None = None,
        weight: float = 0.3,
    ) -> None:
        from torchvision.models.googlenet import InceptionAux

        super().__init__()
        layers = _at_thirds(network) if layers is None else layers
        if unknown := sorted(layers.keys() - dict(network.named_modules()).keys()):
            raise ValueError(f"the network has no layer {unknown[0]!r}")
        num_classes = check_integer("num_classes", num_classes, 1)
        self.network, self.layers = network, tuple(layers)
        self.weight = check_number("weight", weight, 0)
        self.heads = nn.ModuleList(
            InceptionAux(check_integer(f"layers[{name!r}]", channels, 1), num_classes)
            for name, channels in layers.items()
        )

    def forward(self, images: Tensor) -> Tensor:
        """The network's own logits."""
        return self.network(images)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """The network's cross-entropy plus `weight` times each head's, as `train` takes a loss."""
        maps: dict[nn.Module, Tensor] = {}
        tapped = [self.network.get_submodule(name) for name in self.layers]

        def keep(layer: nn.Module, _: object, output: Tensor) -> None:
            maps[layer] = output.clone()  # The next layer may work in place.

        with ExitStack() as hooks:
            for layer in tapped:
                hooks.enter_context(layer.register_forward_hook(keep))
            total = F.cross_entropy(self.network(images), labels)
        for name, head, layer in zip(self.layers, self.heads, tapped, strict=True):
            channels = head.get_parameter("conv.conv.weight").shape[1]
            check_shape(f"the output of {name!r}", maps[layer], "B", channels, "H", "W")
            total = total + self.weight * F.cross_entropy(head(maps[layer]), labels)
        return total


def _at_thirds(network: nn.Module) -> dict[str, int]:
    relus, channels = [], None
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d):
            channels = layer.out_channels
        elif isinstance(layer, nn.ReLU) and channels:
            relus.append((name, channels))
            channels = None
    if len(relus) < 3:
        raise ValueError(
            f"layers must be given: the network has only {len(relus)} convolutions with an nn.ReLU"
        )
    return dict(relus[round(len(relus) * third / 3) - 1] for third in (1, 2))
