"""Find a network's weights among all that a trainer saved, and check that they are the network's.

A *set* is the tensors under one dotted prefix, such as `state_dict.encoder_q`.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import nn

from univfast.features.backbones.architectures import Architecture, Built, State, TimmArchitecture
from univfast.features.backbones.checkpoint_files import read_checkpoint, unwrapped

# Which set wins, at each level of a prefix. The last three are what MoCo and DINO evaluate.
_PREFERRED = (
    "state_dict",
    "model",
    "model_state_dict",
    "encoder_q",
    "base_encoder",
    "teacher.backbone",
)
# Neither plays a part in evaluation: batch norm's counter, and what the profiler thop leaves.
_BOOKKEEPING = ("num_batches_tracked", "total_ops", "total_params")
_TRAINING_ONLY = re.compile(r"aux.*|mask_token", re.IGNORECASE)
_SAME_OUTPUT = 1e-3
# What trainers keep beside the network that they train, by words in the tensors' names.
_STAND_IN = re.compile(r"loss|criteri|percept|lpips|discrim|(?<![a-z])(ema|swa)(?![a-z])", re.I)
_BESIDE = re.compile(
    rf"{_STAND_IN.pattern}|teacher|momentum|target|head|classif|logit|proj|predict|proto|decode"
    r"|queue|optim|(?<![a-z])(aux|fc|linear|mlp|mask_token)",
    re.I,
)
_ATTENTION = re.compile(r"(ca|sa|se|eca|bam|cbam|(channel|spatial)_?att[a-z]*)_?\d*", re.I)


def load_checkpoint(architecture: Architecture, path: Path, key: str | None = None) -> Built:
    """Build the network with the file's weights, or with those under the prefix `key`.

    Each of its tensors comes from the file, and each tensor of the file's trunk is used.
    """
    checkpoint = read_checkpoint(path)
    sets = _find_sets(architecture, checkpoint.tensors)
    chosen = list(sets) if key is None else _named(list(sets), unwrapped(key))
    prefixes = _distinct(sets, _preferred(chosen))
    if len(prefixes) > 1:
        fitting = [p for p in prefixes if not _faults(architecture.build_for(sets[p]))]
        if len(fitting) > 1:
            raise ValueError(f"several sets of weights in the file fit; {_choices(fitting)}")
        # That one set fits does not make it the one that was meant.
        prefixes.sort(key=lambda prefix: (bool(_BESIDE.search(prefix)), prefix in fitting))
    prefix = prefixes[0]
    built = architecture.build_for(sets[prefix])
    if faults := _faults(built):
        message = "; ".join(faults)
        if others := [other for other in sets if other and other != prefix]:
            place = f"under {prefix!r}, " if prefix else ""
            message = f"{place}{message}; for its other weights, {_choices(others)}"
        raise ValueError(message)
    if key is None:
        _check_not_a_stand_in(prefix, sets, checkpoint.tensors)
    _note_unused(built, path, prefix, sets)
    _fill(built)
    if key is None and checkpoint.architecture:
        _check_recorded(checkpoint.architecture, architecture, built, sets[prefix])
    return built


def _find_sets(architecture: Architecture, tensors: State) -> dict[str, State]:
    """The sets that have half the trunk's names and any parts beside them, or else the nearest."""
    wanted = {unwrapped(name): t.shape for name, t in _needed(architecture.trunk).items()}
    tensors = {architecture.current_name(name): tensor for name, tensor in tensors.items()}
    nearest: dict[str, State] = {}
    for rename in _spellings(architecture.trunk):
        votes: Counter[str] = Counter()
        for parts in (name.split(".") for name in tensors):
            for cut in range(len(parts)):
                if rename(".".join(parts[cut:])) in wanted:
                    votes[".".join(parts[:cut])] += 1
        if prefixes := [prefix for prefix, n in votes.most_common() if 2 * n >= len(wanted)]:
            sets = {prefix: _set(tensors, prefix, rename) for prefix in prefixes}
            for prefix in [prefix for prefix in votes if not _is_under(prefix, prefixes)]:
                part = _set(tensors, prefix, rename)
                fits = any(t.ndim > 1 and t.shape == wanted.get(name) for name, t in part.items())
                if fits and 2 * votes[prefix] > len(part):
                    sets[prefix] = part
            return sets
        prefix = max(votes, key=votes.__getitem__, default="")
        nearest = nearest or {prefix: _set(tensors, prefix, rename)}
    return nearest


def _spellings(trunk: nn.Module) -> Iterator[Callable[[str], str]]:
    """From a tensor's name in the file to its name in the network, by how the network was held."""
    children = {str(index): name for index, (name, _) in enumerate(trunk.named_children())}
    features = dict(getattr(trunk, "features", nn.Identity()).named_children())

    def in_sequential_of_children(name: str) -> str:
        first, dot, rest = name.partition(".")
        return children.get(first, first) + dot + rest

    def in_features_alone(name: str) -> str:
        first = name.partition(".")[0]
        return f"features.{name}" if first in features or first.isdigit() else name

    yield from (str, in_sequential_of_children, in_features_alone)


def _set(tensors: State, prefix: str, rename: Callable[[str], str]) -> State:
    start = f"{prefix}." if prefix else ""
    return {
        rename(name.removeprefix(start)): tensor
        for name, tensor in tensors.items()
        if name.startswith(start)
    }


def _is_under(name: str, prefixes: Iterable[str]) -> bool:
    return any(not prefix or f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _named(prefixes: list[str], key: str) -> list[str]:
    """A key is any run of a prefix's parts, and the start of one before all."""
    starting = [prefix for prefix in prefixes if f"{prefix}.".startswith(f"{key}.")]
    if named := starting or [prefix for prefix in prefixes if f".{key}." in f".{prefix}."]:
        return named
    hint = f"; {_choices(prefixes)}" if any(prefixes) else ""
    raise ValueError(f"the file has none of the model's weights under {key!r}{hint}")


def _preferred(prefixes: list[str]) -> list[str]:
    """Go down the prefixes, and where they part, follow the preferred key if there is one."""
    rests = {prefix: f"{prefix}." if prefix else "" for prefix in prefixes}
    while len(rests) > 1:
        if ended := [prefix for prefix, rest in rests.items() if not rest]:
            return ended
        firsts = {rest.partition(".")[0] for rest in rests.values()}
        for key in firsts if len(firsts) == 1 else _PREFERRED:
            if inside := {p: r for p, r in rests.items() if r.startswith(f"{key}.")}:
                rests = {prefix: rest.removeprefix(f"{key}.") for prefix, rest in inside.items()}
                break
        else:
            break
    return list(rests)


def _distinct(sets: dict[str, State], prefixes: list[str]) -> list[str]:
    """Leave out each set that only repeats another, or a part of it."""

    def repeats(part: State, whole: State) -> bool:
        return all(name in whole and torch.equal(t, whole[name]) for name, t in part.items())

    kept: list[str] = []
    for prefix in sorted(prefixes, key=lambda p: (-len(sets[p]), bool(_BESIDE.search(p)))):
        if not any(repeats(sets[prefix], sets[other]) for other in kept):
            kept.append(prefix)
    return kept


def _choices(prefixes: list[str]) -> str:
    return f"end the file's name with {' or '.join(f'#{prefix}' for prefix in prefixes if prefix)}"


def _needed(network: nn.Module) -> State:
    state = network.state_dict()
    return {name: t for name, t in state.items() if t.numel() and not name.endswith(_BOOKKEEPING)}


def _spare(built: Built) -> list[str]:
    # Some buffers are computed, and were stored by earlier versions of the library.
    known = {unwrapped(name) for name, _ in built.network.named_buffers(remove_duplicate=False)}
    known |= {unwrapped(name) for name in built.network.state_dict()}
    return [name for name in built.state if name not in known and not name.endswith(_BOOKKEEPING)]


def _check_not_a_stand_in(prefix: str, sets: Iterable[str], tensors: State) -> None:
    """An average or a loss network is not taken unasked for a network of another architecture."""
    for name in tensors if _STAND_IN.search(prefix) else ():
        if name.endswith("weight") and not _is_under(name, sets) and not _BESIDE.search(name):
            raise ValueError(
                f"the file's main weights, such as {name!r}, are not the model's; "
                f"for its other weights, {_choices([prefix])}"
            )


def _note_unused(built: Built, path: Path, prefix: str, sets: Iterable[str]) -> None:
    """Only the trainer's code says whether such layers ran before the representation or after."""
    others = [other.removeprefix(f"{prefix}.") for other in sets if other != prefix]
    parts = dict.fromkeys(
        name.partition(".")[0]
        for name in _spare(built)
        if (built.state[name].ndim > 1 or name.endswith("weight"))
        and not _is_under(name, filter(None, others))
    )
    if unknown := [repr(part) for part in parts if not _BESIDE.search(part)]:
        warnings.warn(
            f"ignoring {', '.join(unknown)} in {path}: the model has no such layers. If they are "
            "part of the trunk, build the module yourself and pass it to uf.evaluate",
            stacklevel=2,
        )


def _faults(built: Built) -> list[str]:
    """Why the weights are not this network's."""
    state, needed = built.state, {unwrapped(n): t for n, t in _needed(built.network).items()}
    faults = []
    if unused := [n for n in _spare(built) if _is_of_trunk(n, state[n], built.network)]:
        faults.append(
            f"the file is of another architecture: the model has no use for {len(unused)} "
            f"of its trunk's tensors, such as {unused[0]!r}"
        )
    if odd := [
        name for name in needed if name in state and state[name].shape != needed[name].shape
    ]:
        faults.append(
            f"{len(odd)} of the file's tensors differ in shape, such as {odd[0]!r}: "
            f"{list(state[odd[0]].shape)}, where the model has {list(needed[odd[0]].shape)}"
        )
    if missing := [name for name in needed if name not in state]:
        faults.append(
            f"the file lacks {len(missing)} of the model's tensors, such as {missing[0]!r}; "
            f"its own start with {next(iter(state), None)!r}"
        )
    if not faults and (broken := [name for name in needed if state[name].isnan().any()]):
        faults.append(f"the file's {broken[0]!r} holds NaN, as after training that diverged")
    return faults


def _is_of_trunk(name: str, tensor: torch.Tensor, network: nn.Module) -> bool:
    """Whether it is in a part of the network, one more of a numbered row, or a CNN's attention.

    Anything else may have been hung beside the network: a projector, a decoder, a queue or a loss.
    """
    part = name.partition(".")[0]
    if _TRAINING_ONLY.fullmatch(part):
        return False
    if hasattr(network, part) or part.endswith(("_token", "_tokens")):
        return True
    if _ATTENTION.fullmatch(part) and tensor.ndim == 4:
        return True
    numbered = [child for child, _ in network.named_children() if re.search(r"\d", child)]
    return re.sub(r"\d+", "0", part) in {re.sub(r"\d+", "0", child) for child in numbered}


def _fill(built: Built) -> None:
    state = built.network.state_dict()  # It carries the layers' versions, which some insist on.
    state.update({name: built.state.get(unwrapped(name), own) for name, own in state.items()})
    built.network.load_state_dict(state)


def _check_recorded(recorded: str, architecture: Architecture, built: Built, state: State) -> None:
    """Architectures may have the same tensors, and differ in padding, activations or heads."""
    import timm

    name = recorded.partition(".")[0]
    if name == architecture.name or name not in timm.list_models():
        return
    other = TimmArchitecture(name).build_for(state)
    if _faults(other) or other.preprocessing.input_size != built.preprocessing.input_size:
        return
    _fill(other)
    noise = torch.randn(1, *built.preprocessing.input_size, generator=torch.Generator())
    with torch.no_grad():
        ours, theirs = (each.network.eval()(noise) for each in (built, other))
    built.network.train()
    if ours.shape == theirs.shape and (ours - theirs).norm() > _SAME_OUTPUT * theirs.norm():
        raise ValueError(
            f"the file says that it is of {name}, which has the same tensors as "
            f"{architecture.name} but computes otherwise: name timm/{recorded}"
        )
