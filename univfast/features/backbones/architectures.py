"""Build a timm or torchvision network as the library builds it for its own pretrained weights,
but with the classifier and the input size that someone's own weights have."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from univfast.data.images.preprocessing import Preprocessing

State = dict[str, Tensor]

# What the libraries' builders pass only when they load published weights.
_TIMM_SETTINGS: dict[str, Any] = {"fbnetc_100": {"bn_eps": 1e-3}}
_INCEPTION = {"transform_input": True, "init_weights": False, "aux_logits": False}
_TORCHVISION_SETTINGS = {"googlenet": _INCEPTION, "inception_v3": _INCEPTION}
# Names in torchvision's published files that it has changed since.
_TORCHVISION_RENAMES = {
    r"(denselayer\d+\.(?:norm|conv))\.([12]\.)": r"\1\2",
    r"\.mlp\.linear_1\.": ".mlp.0.",
    r"\.mlp\.linear_2\.": ".mlp.3.",
}


@dataclass(frozen=True)
class Built:
    """A network with random weights, and what is to replace them."""

    network: nn.Module
    state: State  # Without the tensors of a head that the network cannot use.
    preprocessing: Preprocessing


class TimmArchitecture:
    """`model` is timm's name, perhaps with a tag."""

    def __init__(self, model: str) -> None:
        self.name = model.partition(".")[0]
        self.model = model

    @cached_property
    def trunk(self) -> nn.Module:
        """The network without its classifier."""
        return self._create(num_classes=0)

    def current_name(self, name: str) -> str:
        return name

    def build_for(self, state: State) -> Built:
        options = self._options(state)
        trunk: Any = self._create(num_classes=0, **options) if options else self.trunk
        names = trunk.pretrained_cfg["classifier"] or []
        classifiers = [names] if isinstance(names, str) else list(names)
        places = [_outermost_empty(trunk, classifier) for classifier in classifiers]
        head = _under(state, *places)
        rest = _without(state, head)
        if len(classifiers) == 1 and len(_under(head, *classifiers)) == len(head):
            head = _lone_layer(head, classifiers[0]) or head
        if weights := [t for t in _under(head, *classifiers).values() if t.ndim > 1]:
            network = self._create(num_classes=len(weights[-1]), **options)
            head = _match_biases(network, head)
            if _shapes(head) == _shapes(_under(network.state_dict(), *places)):
                return Built(network, rest | head, _timm_preprocessing(network))
        return Built(trunk, rest, _timm_preprocessing(trunk))

    def _create(self, **options: Any) -> nn.Module:
        import timm

        return timm.create_model(self.model, **_TIMM_SETTINGS.get(self.name, {}), **options)

    def _options(self, state: State) -> dict[str, Any]:
        """What a transformer's tensors tell of how it was built."""
        trunk: Any = self.trunk
        options: dict[str, Any] = {}
        pools_token = isinstance(getattr(trunk, "fc_norm", None), nn.Identity)
        if pools_token and "fc_norm.weight" in state and "norm.weight" not in state:
            options["global_pool"] = "avg"  # As MAE is fine-tuned.
        channels, height, width = trunk.pretrained_cfg["input_size"]
        grid = getattr(getattr(trunk, "patch_embed", None), "grid_size", None)
        if grid and height == width:
            side = _grid_side(trunk, state, "pos_embed", grid[0])
            if side != grid[0]:
                size = height + (side - grid[0]) * trunk.patch_embed.patch_size[0]
                options["img_size"] = size
                options["pretrained_cfg_overlay"] = {"input_size": (channels, size, size)}
        return options


class TorchvisionArchitecture:
    """`model` is torchvision's name, perhaps with that of its weights after a dot."""

    def __init__(self, model: str) -> None:
        self.name, _, self._tag = model.partition(".")
        self.weights = torchvision_weights(model)

    @cached_property
    def trunk(self) -> nn.Module:
        """The network without its head, which is the classifier and any layers that go with it."""
        network = self._create()
        network.set_submodule(_head_name(network), nn.Identity())
        return network

    def current_name(self, name: str) -> str:
        for old, new in _TORCHVISION_RENAMES.items():
            name = re.sub(old, new, name)
        return name

    def build_for(self, state: State) -> Built:
        options, preprocessing = {}, torchvision_preprocessing(self.weights)
        if patch := getattr(self.trunk, "patch_size", None):
            side = preprocessing.input_size[1] // patch
            size = patch * _grid_side(self.trunk, state, "encoder.pos_embedding", side)
            options, preprocessing = {"image_size": size}, self._preprocessing_at(size)
        network: Any = self._create(**options)
        place = _head_name(network)
        head = _under(state, place)
        return Built(network, _without(state, head) | _fit_head(network, head), preprocessing)

    def _create(self, **options: Any) -> nn.Module:
        from torchvision.models import get_model

        if self.name.startswith("vit_"):
            options.setdefault("image_size", self.weights.meta["min_size"][0])
        return get_model(self.name, **_TORCHVISION_SETTINGS.get(self.name, {}), **options)

    def _preprocessing_at(self, size: int) -> Preprocessing:
        """That of the published weights of this size, such as SWAG's, unless others were named."""
        from torchvision.models import get_model_weights

        published = [self.weights, *([] if self._tag else get_model_weights(self.name))]
        for preprocessing in map(torchvision_preprocessing, published):
            if preprocessing.input_size[1] == size:
                return preprocessing
        return replace(torchvision_preprocessing(self.weights), input_size=(3, size, size))


Architecture = TimmArchitecture | TorchvisionArchitecture


def has_own_epsilon(model: str) -> bool:
    """Whether timm gives this model's batch norms another epsilon for its published weights."""
    return "bn_eps" in _TIMM_SETTINGS.get(model.partition(".")[0], {})


def torchvision_weights(model: str) -> Any:
    from torchvision.models import get_model_weights

    architecture, _, tag = model.partition(".")
    return get_model_weights(architecture)[tag or "DEFAULT"]


def torchvision_preprocessing(weights: Any) -> Preprocessing:
    """The equivalent of `weights.transforms()`."""
    preset = weights.transforms()
    (crop,), (resize,) = preset.crop_size, preset.resize_size
    return Preprocessing(
        input_size=(3, crop, crop),
        crop_pct=crop / resize,
        interpolation=preset.interpolation.value,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
    )


def _timm_preprocessing(network: nn.Module) -> Preprocessing:
    from timm.data import resolve_model_data_config

    return Preprocessing(**resolve_model_data_config(network))


def _outermost_empty(trunk: nn.Module, classifier: str) -> str:
    """The largest submodule around the classifier that has no trunk in it, and may be replaced."""
    state = trunk.state_dict()
    around = accumulate(classifier.split("."), "{}.{}".format)
    return next((name for name in around if not _under(state, name)), classifier)


def _grid_side(network: nn.Module, state: State, positions: str, own_side: int) -> int:
    """How many patches a side the position embeddings in `state` are for, if they form a square."""
    own, given = network.state_dict().get(positions), state.get(positions)
    if own is None or given is None or not own.ndim == given.ndim == 3:
        return own_side
    patches = own_side**2 + given.shape[1] - own.shape[1]
    side = math.isqrt(max(patches, 1))
    return side if side**2 == patches else own_side


def _head_name(network: nn.Module) -> str:
    return [name for name, _ in network.named_children()][-1]


def _fit_head(network: nn.Module, head: State) -> State:
    """Keep as much of a torchvision network's head as `head` fills, and return what fills it."""
    place = _head_name(network)
    layers = {
        name: layer
        for name, layer in network.get_submodule(place).named_modules(prefix=place)
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    first, last = next(iter(layers)), next(reversed(layers))
    own = _under(network.state_dict(), place)
    own_hidden = _without(own, _under(own, last))
    hidden = {name: head[name] for name in own_hidden if name in head}
    rest = _without(head, hidden)
    if _shapes(hidden) == _shapes(own_hidden):
        # A layer elsewhere in the head stays spare: stored results have a digest of the state.
        in_place = len(_under(rest, last)) == len(rest)
        if in_place and (classifier := _put_classifier(network, last, layers[last], rest)):
            return hidden | classifier
        if isinstance(layers[last], nn.Linear) and (in_place or _lone_layer(rest, last)):
            network.set_submodule(last, nn.Identity())
            return hidden
    # The head was replaced. One layer can take its place, unless the head also flattens or pools.
    start = next(network.get_submodule(place).children(), None)
    network.set_submodule(place, nn.Identity())
    if own_hidden and isinstance(start, nn.Linear | nn.Dropout):
        return _put_classifier(network, place, layers[first], head)
    return {}


def _put_classifier(network: nn.Module, name: str, like: Any, head: State) -> State:
    """If `head` is one layer with the inputs of `like`, make it the submodule `name`."""
    classifier = _lone_layer(head, name)
    weight = classifier.get(f"{name}.weight")
    if weight is None or weight.shape[1:] != like.weight.shape[1:]:
        return {}
    classes, inputs = weight.shape[:2]
    bias = like.bias is not None or f"{name}.bias" in classifier
    if isinstance(like, nn.Linear):
        network.set_submodule(name, nn.Linear(inputs, classes, bias))
    else:
        network.set_submodule(name, nn.Conv2d(inputs, classes, 1, bias=bias))
    if hasattr(network, "num_classes"):
        vars(network)["num_classes"] = classes
    return _match_biases(network, classifier)


def _lone_layer(head: State, name: str) -> State:
    """The tensors renamed to `name`, if they are of one layer, as in `Sequential(Dropout, Linear)`.

    The activations between several layers are not in the file, so those cannot be rebuilt.
    """
    layers = {key.rpartition(".")[0] for key in head}
    renamed = {f"{name}.{key.rpartition('.')[2]}": tensor for key, tensor in head.items()}
    plain = renamed.keys() <= {f"{name}.weight", f"{name}.bias"}
    return renamed if len(layers) == 1 and plain else {}


def _match_biases(network: nn.Module, head: State) -> State:
    """A layer that was trained without a bias has one of zeros."""
    own = network.state_dict()
    biases = [name.removesuffix("weight") + "bias" for name in head if name.endswith(".weight")]
    return {name: torch.zeros_like(own[name]) for name in biases if name in own} | head


def _under(state: Mapping[str, Tensor], *modules: str) -> State:
    prefixes = tuple(f"{module}." for module in modules)
    return {name: tensor for name, tensor in state.items() if name.startswith(prefixes)}


def _without(state: State, others: State) -> State:
    return {name: tensor for name, tensor in state.items() if name not in others}


def _shapes(state: State) -> dict[str, torch.Size]:
    return {name: t.shape for name, t in state.items() if not name.endswith("num_batches_tracked")}
