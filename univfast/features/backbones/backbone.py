"""A frozen network that gives its pooled output, feature map and logits from one forward pass."""

import copy
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from univfast.common.eval_mode import eval_mode
from univfast.data.images.decoding import AnyImage
from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones.experts import ExpertReader
from univfast.features.backbones.folding import fold_batch_norms
from univfast.features.backbones.grids import MapLayer, probe_images
from univfast.features.backbones.hf import networks as hf
from univfast.features.backbones.hf.processors import preprocessing_of
from univfast.features.backbones.layers import check_layer_name, output_of
from univfast.features.backbones.maps import Trace
from univfast.features.backbones.onednn import prefer_onednn
from univfast.features.backbones.readout import (
    Readout,
    check_not_a_scripted_classifier,
    find_readout,
)
from univfast.features.backbones.storage import StoredModule
from univfast.features.backbones.streaming import stream_side_by_side
from univfast.features.backbones.wrappers import uncompiled, unwrap
from univfast.features.encodings.concepts import region_crops

_FOLDING_TOLERANCE = 1e-3
_KNOWN_CODE = ("torch.nn.", "timm.", "torchvision.", "univfast.")
_LIBRARY_CODE = ("timm.models.", "torchvision.models.")


@dataclass(frozen=True)
class Outputs:
    """What a backbone computes for a batch, in float32. A part that it lacks is None.

    Attributes:
        pooled: [B, D].
        logits: [B, classes].
        map: [B, C, H, W], channels-last.
        region_logits: [B, regions, classes], on request.
        region_pooled: [B, regions, D], on request.
        experts: [B, E], the unit-length poolings of its stages side by side, on request.
    """

    pooled: Tensor
    logits: Tensor | None
    map: Tensor | None
    region_logits: Tensor | None = None
    region_pooled: Tensor | None = None
    experts: Tensor | None = None


class Backbone:
    """A named network with its preprocessing.

    A classifier is read just before its last layer. Any other module's output is the
    representation itself, averaged over space if it is a map or a sequence of tokens.

    Args:
        name: What results call this model.
        network: Takes `[B, 3, H, W]`. It runs in eval mode, and is left as it was found.
            DataParallel and `torch.compile` are taken off it.
        preprocessing: By default the network's attribute of that name, a timm or transformers
            model's own, or else ImageNet's.
        layer: A submodule whose output is the representation, and the map if it is a grid.
    """

    def __init__(
        self,
        name: str,
        network: nn.Module,
        preprocessing: Preprocessing | None = None,
        layer: str | None = None,
    ) -> None:
        self.name = name
        self.network, self.wrappers = unwrap(network)
        self.preprocessing = preprocessing or own_preprocessing(network)
        self.layer = layer
        self.precision = torch.float32
        self.owns_network = False  # Whether it is a copy that nobody else sees.
        ours = isinstance(self.network, StoredModule) and has_only_known_layers(self.network)
        known = type(self.network).__module__.startswith(_LIBRARY_CODE)
        self._tunable = ours or known or hf.is_tunable(self.network)

        self.readout = Readout()
        self.map_layer: MapLayer | None = None
        self.stages: tuple[MapLayer, ...] = ()
        self.experts: ExpertReader | None = None
        self.channels_last = False  # In the representation, if it has to be averaged over space.
        check_not_a_scripted_classifier(name, self.network)
        if hf.is_from_transformers(self.network):
            hf.check_not_masking(self.network.config)
        if layer is not None:
            self.layer = layer.removeprefix(self.wrappers)
            check_layer_name(name, self.network, self.layer)
        with self.frozen_on(self._weight().device):
            self._inspect(self.as_input(probe_images(self.test_pattern())))

    @property
    def has_classifier(self) -> bool:
        """Whether it gives logits, which `cbs` and `cle` need."""
        return self.readout.has_logits

    def for_inference(self, precision: torch.dtype) -> Self:
        """Return a faster equivalent, whose products and convolutions run in `precision`.

        A network from timm, torchvision or a recipe, or a usual one from transformers, is copied
        and tuned. Any other is shared, and not changed.
        """
        tuned = copy.copy(self)
        if self._tunable:
            tuned.owns_network = True
            tuned.network = self._folded_copy().to(memory_format=torch.channels_last)
            # A recipe may use a linear layer's weights outside autocast.
            ours = isinstance(self.network, StoredModule)
            if self._weight().dtype == torch.float32:
                for module in tuned.network.modules():
                    if type(module) is nn.Conv2d or (type(module) is nn.Linear and not ours):
                        module.to(precision)  # Autocast would convert them for every batch.
        if list(self.network.parameters()):  # Fixed descriptors would only lose by it.
            tuned.precision = precision
        return tuned

    def with_experts(self, experts: ExpertReader | None) -> Self:
        """Return the same network, whose outputs hold those experts."""
        reading = copy.copy(self)
        reading.experts = experts
        return reading

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return the same network, for images of the same size that are framed in another way."""
        framed = copy.copy(self)
        framed.preprocessing = preprocessing
        return framed

    def with_edges(self) -> Self:
        """Return the same network, framed so that nothing is cropped off an image."""
        return self.with_preprocessing(self.preprocessing.with_edges())

    def test_pattern(self) -> Tensor:
        """One fixed image of noise, on the network's device."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(1, *self.preprocessing.input_size, generator=generator)
        return noise.to(self._weight().device)

    @contextmanager
    def frozen_on(self, device: torch.device) -> Iterator[None]:
        """Hold the network on `device`, in eval mode and without gradients, then put it back."""
        home = self._weight().device
        moves = not torch.compiler.is_exporting()  # The tensors of a trace cannot be swapped.
        try:
            if moves:
                self.network.to(device)
            with eval_mode(self.network), uncompiled(self.network):
                yield
        finally:
            if moves:
                self.network.to(home)

    def stream(
        self,
        images: Sequence[AnyImage],
        batch_size: int,
        device: torch.device,
        regions: bool = False,
    ) -> Generator[Outputs, None, None]:
        """Yield the outputs for image files, batch by batch. Call it inside `frozen_on(device)`."""
        if self.owns_network and device.type == "cpu":
            return stream_side_by_side(
                lambda: partial(self.replica(), regions=regions),
                self.preprocessing,
                images,
                batch_size,
            )
        batches = self.preprocessing.batches(images, batch_size, device)
        return (self(batch, regions) for batch in batches)

    def __call__(self, images: Tensor, regions: bool = False) -> Outputs:
        """Run one preprocessed batch, and with `regions` five crops of it. Use `frozen_on`."""
        reduced = self.precision != torch.float32
        with torch.autocast(images.device.type, torch.bfloat16, enabled=reduced):
            outputs = self._run_with_experts(self.as_input(images))
        if not regions:
            return outputs
        plain = self.with_experts(None)
        views: list[Any] = [outputs, *(replace(plain(c), map=None) for c in region_crops(images))]
        logits = None if outputs.logits is None else torch.stack([v.logits for v in views], dim=1)
        pooled = torch.stack([view.pooled for view in views], dim=1)
        return replace(outputs, region_logits=logits, region_pooled=pooled)

    def pooled(self, images: Tensor) -> Tensor:
        """The representation alone, with gradients and under the caller's autocast."""
        if self.layer is not None:
            return self._run(self.as_input(images)).pooled
        return self._pool(self.readout.run(self.network, self.as_input(images))[0])

    def as_input(self, images: Tensor) -> Tensor:
        """A preprocessed batch in the type and the memory format that the network takes."""
        if not self._tunable:
            images = images.contiguous()  # Unknown code may `view` what it takes to be contiguous.
        return images.to(self._weight().dtype) if self._weight().is_floating_point() else images

    def replica(self) -> Self:
        """The same tensors in modules of their own, since a forward pass hangs hooks on them."""
        tensors = chain(self.network.parameters(), self.network.buffers())
        replica = copy.copy(self)
        replica.network = copy.deepcopy(self.network, {id(tensor): tensor for tensor in tensors})
        if self.precision == torch.float32:
            prefer_onednn(replica.network)
        return replica

    def _inspect(self, images: Tensor) -> None:
        try:
            if self.layer is None:
                self.readout = find_readout(self.network, images[:1])
                trace = Trace(self.network, lambda x: self.readout.run(self.network, x)[0], images)
            else:
                trace = Trace(self.network, partial(output_of, self.network, self.layer), images)
        except Exception as error:  # Networks refuse an input with any type at all.
            shape, cause = list(self.preprocessing.input_size), " ".join(str(error).split())
            raise ValueError(f"{self.name} fails on images of {shape}: {cause}") from error

        if problem := trace.pooling_problem():
            place, advice = (f" at {self.layer!r}", "another") if self.layer else ("", "a")
            found = trace.map_layer()
            example = f", such as {found.name!r}" if found and found.name else ""
            raise ValueError(
                f"{self.name}{place} must return a tensor [B, D], [B, tokens, D] or [B, D, H, W], "
                f"but for {len(images)} images it gives {problem}: choose {advice} layer{example}"
            )
        self.channels_last = trace.has_channels_last()
        if self.layer is not None:
            self.map_layer, self.stages = trace.result_grid(self.layer), trace.stages()
        elif all(m.has_map for m in self.network.modules() if isinstance(m, StoredModule)):
            self.map_layer, self.stages = trace.map_layer(), trace.stages()

    def _folded_copy(self) -> nn.Module:
        """Folding is wrong where something else reads a convolution's output, so it is checked."""
        folded = copy.copy(self)
        folded.network = copy.deepcopy(self.network)
        images = self.test_pattern()
        with folded.frozen_on(images.device):
            before = folded(images)
            if not fold_batch_norms(folded.network, lambda: folded(images)):
                return folded.network
            after = folded(images)
        same = all(
            old is None or (new - old).norm() <= _FOLDING_TOLERANCE * old.norm()
            for old, new in zip(vars(before).values(), vars(after).values(), strict=True)
        )
        return folded.network if same else copy.deepcopy(self.network)

    def _run_with_experts(self, images: Tensor) -> Outputs:
        if self.experts is None:
            return self._run(images)
        with self.experts.watching(self.network) as found:
            outputs = self._run(images)
        return replace(outputs, experts=self.experts(found, outputs.pooled))

    def _run(self, images: Tensor) -> Outputs:
        if self.layer is not None:
            output: Any = output_of(self.network, self.layer, images)
            grid = self.map_layer.to_map(output) if self.map_layer else None
            pooled = self._pool(output) if grid is None else grid.mean(dim=(2, 3))
            return Outputs(pooled, None, grid)

        maps: list[Tensor] = []
        with ExitStack() as hooks:
            if layer := self.map_layer:
                hook = self.network.get_submodule(layer.name).register_forward_hook(
                    lambda _module, _inputs, output: maps.append(layer.to_map(output))
                )
                hooks.enter_context(hook)
            representation, logits = self.readout.run(self.network, images)
        return Outputs(
            pooled=self._pool(representation),
            logits=None if logits is None else logits.float(),
            map=maps[-1] if maps else None,
        )

    def _pool(self, representation: Tensor) -> Tensor:
        if representation.ndim == 2:
            return representation.float()
        first = 1 if self.channels_last else 2
        places = tuple(range(first, first + representation.ndim - 2))
        return representation.float().mean(dim=places)

    def _weight(self) -> Tensor:
        """A tensor with the network's device and type."""
        return next(chain(self.network.parameters(), self.network.buffers()), torch.empty(0))


def has_only_known_layers(network: nn.Module) -> bool:
    """Whether it is safe in channels-last: unknown code may `view` what is not contiguous."""
    return all(type(m).__module__.startswith(_KNOWN_CODE) for m in network.modules())


def own_preprocessing(network: nn.Module) -> Preprocessing:
    if isinstance(own := getattr(network, "preprocessing", None), Preprocessing):
        return own
    inner, wrappers = unwrap(network)
    if wrappers:
        return own_preprocessing(inner)
    if hf.is_from_transformers(network):
        return preprocessing_of(network)
    if not hasattr(network, "pretrained_cfg"):
        starts_with = next(network.children(), None) if type(network) is nn.Sequential else None
        return Preprocessing() if starts_with is None else own_preprocessing(starts_with)
    from timm.data import resolve_model_data_config

    return Preprocessing(**resolve_model_data_config(network))
