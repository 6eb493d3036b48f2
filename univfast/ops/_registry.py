"""Registers kernels with torch.library, without making eager calls pay for it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def needs_gradient(*values: object) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def _is_traced(lead: object) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(lead) is not Tensor
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def operator(
    outputs: Callable[..., Any], backward: Callable[..., tuple[Tensor | None, ...]] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes the function `_name` the op `torch.ops.univfast.name`.

    `outputs` takes the same arguments and returns empty results, which is all that tracing needs.
    `backward` takes the same arguments, then the results' gradients, and returns the gradients of
    the leading arguments.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        name = kernel.__name__.removeprefix("_")
        qualified = f"univfast::{name}"
        torch.library.define(qualified, torch.library.infer_schema(kernel, mutates_args=()))
        torch.library.impl(qualified, "default", kernel)
        torch.library.register_fake(qualified, outputs)
        if backward is not None:
            _register_backward(qualified, backward)
        registered = getattr(torch.ops.univfast, name).default

        @functools.wraps(kernel)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            if _is_traced(arguments[0]) or (backward is not None and needs_gradient(*arguments)):
                return registered(*arguments, **keywords)
            return kernel(*arguments, **keywords)

        return call

    return register


def _register_backward(qualified: str, backward: Callable[..., tuple[Tensor | None, ...]]) -> None:
    def save_arguments(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]

    def differentiate(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [
            setting if tensor is None else tensor
            for tensor, setting in zip(ctx.saved_tensors, ctx.settings, strict=True)
        ]
        gradients = backward(*arguments, *upstream)
        return (*gradients, *[None] * (len(arguments) - len(gradients)))

    torch.library.register_autograd(qualified, differentiate, setup_context=save_arguments)
