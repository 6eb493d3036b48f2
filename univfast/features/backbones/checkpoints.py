"""Find a network's weights among all that a trainer saved, and check that they are the network's.

A *set* is the tensors under one dotted prefix, such as `state_dict.encoder_q`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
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
        prefixes = fitting or prefixes
    built = architecture.build_for(sets[prefixes[0]])
    if faults := _faults(built):
        others = [prefix for prefix in sets if prefix and prefix not in prefixes]
        hint = [f"for its other weights, {_choices(others)}"] if others else []
        raise ValueError("; ".join(faults + hint))
    _fill(built)
    if key is None and checkpoint.architecture:
        _check_recorded(checkpoint.architecture, architecture, built, sets[prefixes[0]])
    return built


def _find_sets(architecture: Architecture, tensors: State) -> dict[str, State]:
    """The sets that have half the trunk's names or more, or else the one that comes nearest."""
    wanted = {unwrapped(name) for name in _needed(architecture.trunk)}
    tensors = {architecture.current_name(name): tensor for name, tensor in tensors.items()}
    nearest: dict[str, State] = {}
    for rename in _spellings(architecture.trunk):
        votes: Counter[str] = Counter()
        for parts in (name.split(".") for name in tensors):
            for cut in range(len(parts)):
                if rename(".".join(parts[cut:])) in wanted:
                    votes[".".join(parts[:cut])] += 1
        if prefixes := [prefix for prefix, n in votes.most_common() if 2 * n >= len(wanted)]:
            return {prefix: _set(tensors, prefix, rename) for prefix in prefixes}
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
    for prefix in sorted(prefixes, key=lambda prefix: -len(sets[prefix])):
        if not any(repeats(sets[prefix], sets[other]) for other in kept):
            kept.append(prefix)
    return kept


def _choices(prefixes: list[str]) -> str:
    return f"end the file's name with {' or '.join(f'#{prefix}' for prefix in prefixes if prefix)}"


def _needed(network: nn.Module) -> State:
    state = network.state_dict()
    return {name: t for name, t in state.items() if t.numel() and not name.endswith(_BOOKKEEPING)}


def _faults(built: Built) -> list[str]:
    """Why the weights are not this network's."""
    state, needed = built.state, {unwrapped(n): t for n, t in _needed(built.network).items()}
    # Some buffers are computed, and were stored by earlier versions of the library.
    known = {unwrapped(name) for name, _ in built.network.named_buffers(remove_duplicate=False)}
    known |= {unwrapped(name) for name in built.network.state_dict()}
    spare = [name for name in state if name not in known and not name.endswith(_BOOKKEEPING)]
    faults = []
    if unused := [name for name in spare if _is_of_trunk(name, built.network)]:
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


def _is_of_trunk(name: str, network: nn.Module) -> bool:
    """Whether it is inside a part of the network, or in one more of a numbered row of parts.

    Anything else was hung beside the network: a projector, a decoder, a queue or a loss.
    """
    part = name.partition(".")[0]
    if _TRAINING_ONLY.fullmatch(part):
        return False
    if hasattr(network, part) or part.endswith(("_token", "_tokens")):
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
