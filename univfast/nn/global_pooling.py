"""Swaps a classifier's global pooling for another pooling layer."""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from univfast.common.checks import check_integer, check_shape
from univfast.common.eval_mode import eval_mode
from univfast.nn.heads import CodeClassifier
from univfast.nn.mixtures import FisherVector, SuperCoding

_HEADS = ("avgpool", "classifier")  # torchvision's names for the parts of a head that give maps
_THRESHOLD = 0.25  # of a typical entry; 0.1 to 0.3 trained about alike


def replace_pooling(
    model: nn.Module,
    pool: nn.Module | Callable[[int], nn.Module],
    num_classes: int | None = None,
    example: Tensor | None = None,
) -> nn.Sequential:
    """A network of `trunk`, `pool`, `flatten` and a fresh linear `classifier`.

    The trunk shares its weights with `model`, which is left as it was. It gives the model's last
    map as [B, C, H, W]; for a transformer, that is the patch tokens on their grid. If `pool`
    gives codes of unit length, the classifier is a `CodeClassifier`.

    Args:
        model: A timm or torchvision classifier, or any other that torch.fx can trace.
        pool: A layer that takes maps, or a function from their number of channels to one.
        num_classes: By default the model's own number. With 0, there is no classifier.
        example: A batch of images, for a model that does not say what size it takes.
    """
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise TypeError(f"model must be a module with parameters, got {type(model).__name__}")
    images = _blank_images(model) if example is None else example
    check_shape("example", images, "B", "C", "H", "W")
    training = model.training
    with eval_mode(model):
        if num_classes is None:
            own: Any = model
            num_classes = own.num_classes if _is_timm(model) else model(images).shape[1]
        trunk = Trunk((_timm_body if _is_timm(model) else _traced_body)(model, images), images)
        maps = trunk(images)
        trunk.train(training)

    pool = (pool if isinstance(pool, nn.Module) else pool(maps.shape[1])).to(maps)
    classes = check_integer("num_classes", num_classes, 0)
    classifier = _classifier(pool, maps, classes).to(maps) if classes else nn.Identity()
    network = nn.Sequential().train(training)
    network.add_module("trunk", trunk)  # whose layers keep their modes: some may be frozen
    for name, layer in ("pool", pool), ("flatten", nn.Flatten()), ("classifier", classifier):
        network.add_module(name, layer.train(training))
    return network


def _classifier(pool: nn.Module, maps: Tensor, classes: int) -> nn.Linear:
    """Unit-length codes are scaled to about the length of the maps' average: 1 for each channel."""
    # Blank images may give blank maps, whose code has no length.
    noise = torch.rand(maps.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
        maps
    )
    with eval_mode(pool):
        codes = torch.cat([pool(size * noise).flatten(1) for size in (1, 4)])
    width = codes.shape[1]
    if not ((codes.float().norm(dim=1) - 1).abs() < 0.02).all():
        return nn.Linear(width, classes)
    has_roots = any(isinstance(part, FisherVector | SuperCoding) for part in pool.modules())
    threshold = _THRESHOLD / math.sqrt(width) if has_roots else 0
    return CodeClassifier(width, classes, math.sqrt(maps.shape[1]), threshold)


class Trunk(nn.Module):
    """A network without its head. Gives [B, C, H, W], however the network lays out its features."""

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.network = network
        features = self._features(images)
        if not _is_grid(features):
            got = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"model must end in a map or in patch tokens, got {got}")
        height, width = images.shape[2:]
        self.prefix_tokens = 0  # class and register tokens, which come before the patches
        self.channels_last = True
        if features.ndim == 3:
            tokens = features.shape[1]
            rows, columns = _grid(tokens - getattr(network, "num_prefix_tokens", 0), height, width)
            self.prefix_tokens = tokens - rows * columns
        else:
            _, first, second, third = features.shape
            as_last, as_first = first * width - second * height, second * width - third * height
            self.channels_last = abs(as_last) < abs(as_first)

    def forward(self, images: Tensor) -> Tensor:
        features = self._features(images)
        if features.ndim == 3:
            patches = features[:, self.prefix_tokens :]
            features = patches.unflatten(1, _grid(patches.shape[1], *images.shape[2:]))
        return features.permute(0, 3, 1, 2) if self.channels_last else features

    def _features(self, images: Tensor) -> Tensor:
        network: Any = self.network
        return network.forward_features(images) if _is_timm(network) else network(images)["map"]


def _grid(tokens: int, height: int, width: int) -> tuple[int, int]:
    """Rows and columns of patches in about the images' proportions; exact if any fit exactly."""
    ideal = math.sqrt(tokens * height / width)
    near = range(max(1, math.floor(ideal) - 1), math.ceil(ideal) + 2)
    fitting = [rows for rows in near if tokens % rows == 0] or [max(1, math.floor(ideal))]
    rows = fitting[0]
    for other in fitting[1:]:  # Torch 2.11 cannot compile a sort by symbolic keys.
        if abs(other - ideal) < abs(rows - ideal):
            rows = other
    return rows, tokens // rows


def _is_grid(features: object) -> bool:
    if not isinstance(features, Tensor):
        return False
    if features.ndim == 3:
        return features.shape[1] > 2  # more than class tokens
    return features.ndim == 4 and features.shape[2] > 1


def _is_timm(model: nn.Module) -> bool:
    return hasattr(model, "forward_features") and hasattr(model, "forward_head")


def _timm_body(model: Any, images: Tensor) -> nn.Module:
    """A shallow copy, without the children that only the head calls. Unused weights upset DDP."""
    called: set[str] = set()
    with ExitStack() as hooks:
        for name, child in model.named_children():
            for module in child.modules():
                hook = module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
                hooks.enter_context(hook)
        features = model.forward_features(images)
        needed = set(called)
        with suppress(RuntimeError):  # once stages are cut off, the old head no longer fits
            model.forward_head(features)
    body = copy.copy(model)
    # It needs registries of its own, or replacing a child would change the model too.
    vars(body).update({name: v.copy() for name, v in vars(model).items() if isinstance(v, dict)})
    for name in called - needed:
        setattr(body, name, nn.Identity())
    return body


def _traced_body(model: nn.Module, images: Tensor) -> nn.Module:
    """The part of the model's graph that leads to its last grid."""
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about auxiliary heads
        training, names = get_graph_node_names(model)
        names = [name for name in names[1:] if name in training and not name.startswith(_HEADS)]
        outputs = create_feature_extractor(model, names).eval()(images)
        grids = [name for name, output in outputs.items() if _is_grid(output)]
        if not grids:
            raise ValueError("model must compute a map or patch tokens, and no layer of it does")
        return _TracedBody(create_feature_extractor(model, {grids[-1]: "map"})).eval()


class _TracedBody(nn.Module):
    """The layers of torchvision's feature extractor, run by the graph of the current mode.

    The extractor itself turns to training when it is copied, and keeps one graph when pickled.
    """

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        for name, child in extractor.named_children():
            self.add_module(name, child)
        for name, parameter in extractor.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in extractor.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        graphs = extractor.eval_graph, extractor.train_graph
        self._traces = [fx.GraphModule(extractor, graph) for graph in graphs]  # not as children

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        trace: Any = type(self._traces[1 if self.training else 0])
        return trace.forward(self, images)


def _blank_images(model: Any) -> Tensor:
    config = getattr(model, "pretrained_cfg", {})
    side = getattr(model, "image_size", 224)
    size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    size = size or config.get("input_size", (3, side, side))[1:]
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    return next(model.parameters()).new_zeros(1, stem.in_channels if stem else 3, *size)
