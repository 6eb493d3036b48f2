"""A frozen network that gives its pooled output, feature map and logits from one forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torchvision.models import SqueezeNet

from univfast.features.maps import MapLayer, find_map_layer
from univfast.features.preprocessing import Preprocessing


@dataclass(frozen=True)
class Outputs:
    """What a backbone computes for a batch, in float32. A part that it lacks is None."""

    pooled: Tensor  # [B, D]
    logits: Tensor | None  # [B, classes]
    map: Tensor | None  # [B, C, H, W], channels-last


class Backbone:
    """A named network with its preprocessing.

    A timm or torchvision classifier is read just before its last layer. Any other module's output
    is the representation itself, averaged over space if it is a map or a sequence of tokens.

    Args:
        name: What results call this model.
        network: Takes `[B, 3, H, W]`. It runs in eval mode, and is left as it was found.
        preprocessing: By default a timm model's own, and ImageNet's for any other.
    """

    def __init__(
        self, name: str, network: nn.Module, preprocessing: Preprocessing | None = None
    ) -> None:
        self.name = name
        self.network = network
        self._from_timm = hasattr(network, "pretrained_cfg") and hasattr(network, "forward_head")
        self._from_torchvision = type(network).__module__.startswith("torchvision.models.")
        self.preprocessing = preprocessing or (
            Preprocessing(**resolve_model_data_config(network))
            if hasattr(network, "pretrained_cfg")
            else Preprocessing()
        )

        self.map_layer: MapLayer | None = None
        blank = torch.zeros(1, *self.preprocessing.input_size, device=self._weight().device)
        try:
            with self.frozen_on(blank.device):
                self.has_classifier = self(blank).logits is not None
                self.map_layer = find_map_layer(network, self, blank)
        except RuntimeError as error:
            raise ValueError(f"{name} fails on images of {list(blank.shape)}: {error}") from error

    @contextmanager
    def frozen_on(self, device: torch.device) -> Iterator[None]:
        """Hold the network on `device`, in eval mode and without gradients, then put it back."""
        home = self._weight().device
        modes = {module: module.training for module in self.network.modules()}
        try:
            self.network.to(device).eval()
            with torch.no_grad():
                yield
        finally:
            self.network.to(home)
            for module, training in modes.items():
                module.training = training

    def stream(
        self, images: Sequence[Path], batch_size: int, device: torch.device
    ) -> Iterator[Outputs]:
        """Yield the outputs for image files, batch by batch. Call it inside `frozen_on(device)`."""
        return map(self, self.preprocessing.batches(images, batch_size, device))

    def __call__(self, images: Tensor) -> Outputs:
        """Run one preprocessed batch. Call it inside `frozen_on`."""
        if not (self._from_timm or self._from_torchvision):
            images = images.contiguous()  # Unknown code may `view` what it takes to be contiguous.
        if self._weight().is_floating_point():
            images = images.to(self._weight().dtype)

        maps: list[Tensor] = []
        with ExitStack() as hooks:
            if layer := self.map_layer:
                hook = self.network.get_submodule(layer.name).register_forward_hook(
                    lambda _module, _inputs, output: maps.append(layer.to_map(output))
                )
                hooks.enter_context(hook)
            representation, logits = self._representation_and_logits(images)
        return Outputs(
            pooled=self._pool(representation),
            logits=None if logits is None else logits.float(),
            map=maps[-1] if maps else None,
        )

    def describe(self) -> dict[str, Any]:
        """The settings that decide this backbone's outputs, ready for JSON."""
        return {
            "parameters": sum(parameter.numel() for parameter in self.network.parameters()),
            "preprocessing": asdict(self.preprocessing),
            "map_layer": asdict(self.map_layer) if self.map_layer else None,
        }

    def _representation_and_logits(self, images: Tensor) -> tuple[object, Tensor | None]:
        network: Any = self.network
        if self._from_timm:
            features = network.forward_features(images)
            logits = network.forward_head(features) if network.num_classes else None
            return network.forward_head(features, pre_logits=True), logits
        if self._from_torchvision and (classifier := _torchvision_classifier(network)):
            inputs: list[Tensor] = []
            with classifier.register_forward_pre_hook(lambda _module, args: inputs.extend(args)):
                logits = network(images)
            return inputs[0], logits
        return network(images), None

    def _pool(self, representation: object) -> Tensor:
        if not isinstance(representation, Tensor) or representation.ndim not in (2, 3, 4):
            got = getattr(representation, "shape", type(representation).__name__)
            raise ValueError(
                f"{self.name} must return a tensor [B, D], [B, tokens, D] or [B, D, H, W], "
                f"got {got}"
            )
        if representation.ndim == 2:
            return representation.float()
        return representation.float().mean(dim=1 if representation.ndim == 3 else (2, 3))

    def _weight(self) -> Tensor:
        """A tensor with the network's device and type."""
        return next(chain(self.network.parameters(), self.network.buffers()), torch.empty(0))


def _torchvision_classifier(network: nn.Module) -> nn.Module | None:
    if isinstance(network, SqueezeNet):  # The one family that classifies with a convolution.
        return network.get_submodule("classifier")
    *_, last = network.modules()
    return last if isinstance(last, nn.Linear) else None
