"""Fold batch norms into the convolutions before them, which saves a pass over each activation."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fold_batch_norms(network: nn.Module, run: Callable[[], object]) -> int:
    """Fold, in place, each norm that `run()` hands a convolution's output. Return how many."""
    from timm.layers import BatchNormAct2d

    pairs = _trace_pairs(network, run, (nn.BatchNorm2d, BatchNormAct2d))
    for convolution, name in pairs:
        norm = network.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d)
        if norm.running_mean is None or norm.running_var is None:
            continue
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        network.set_submodule(name, getattr(norm, "act", nn.Identity()))
    return len(pairs)


def _trace_pairs(
    network: nn.Module, run: Callable[[], object], norms: tuple[type, ...]
) -> list[tuple[nn.Conv2d, str]]:
    """The convolutions and norms that run once, one straight after the other."""
    pairs: list[tuple[nn.Conv2d, str]] = []
    calls: Counter[nn.Module | str] = Counter()
    latest: list[tuple[nn.Conv2d, Tensor]] = []

    def convolved(convolution: nn.Conv2d, _inputs: object, output: Tensor) -> None:
        calls[convolution] += 1
        latest[:] = [(convolution, output)]

    def normalizing(name: str, _norm: nn.Module, inputs: tuple[Tensor]) -> None:
        calls[name] += 1
        if latest and latest[0][1] is inputs[0]:
            pairs.append((latest.pop()[0], name))

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_hook(convolved))
            elif type(module) in norms:
                hooks.enter_context(module.register_forward_pre_hook(partial(normalizing, name)))
        run()
    return [(conv, norm) for conv, norm in pairs if calls[conv] == calls[norm] == 1]
