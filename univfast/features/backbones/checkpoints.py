"""Load a state dict that someone trained themselves, whatever became of its classifier."""

from collections.abc import Callable
from pathlib import Path

from torch import nn


def load_checkpoint(
    build: Callable[..., nn.Module], classifiers: Callable[[nn.Module], list[str]], path: Path
) -> nn.Module:
    """Return `build(num_classes=...)` with the file's weights, every one of which must be there.

    `classifiers` names a network's last layers. The file may give them any size, or omit them.
    """
    from timm.models import load_state_dict

    state = load_state_dict(str(path), weights_only=True)
    heads = tuple(f"{name}." for name in classifiers(build()))
    sizes = [len(value) for key, value in state.items() if key.startswith(heads)]
    network = build(num_classes=sizes[-1] if sizes else 0)
    # Extra entries, such as a self-supervised projector, do no harm.
    if missing := network.load_state_dict(state, strict=False).missing_keys:
        raise ValueError(
            f"the file lacks {len(missing)} of the model's tensors, such as {missing[0]!r}; "
            f"its own start with {next(iter(state), None)!r}"
        )
    return network
