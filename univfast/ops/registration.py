"""Registers kernels with torch.library, so that autograd, compilers and modes all see them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap

from univfast.ops.argument_checks import ArgumentSpec, argument_checker

P = ParamSpec("P")
R = TypeVar("R")


class Gradient(NamedTuple):
    """How an op is differentiated.

    `save(results, *arguments)` picks the tensors and settings that `backward` needs.
    `backward(wanted, upstream, *saved)` gets a flag for each argument, and for each result a
    gradient or None. It returns the gradients of the leading arguments; those that are not wanted
    may be anything. For a list of tensors, the flag and the gradient are lists.
    """

    save: Callable[..., tuple[Any, ...]]
    backward: Callable[..., tuple[Tensor | None, ...]]

    def remember(self, ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        saved = self.save(output, *inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.settings = [None if isinstance(value, Tensor) else value for value in saved]

    def differentiate(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        gradients: list[Any] = [[None] * len(w) if isinstance(w, list) else None for w in wanted]
        if any(grad is not None for grad in upstream):
            saved = [
                setting if tensor is None else tensor
                for tensor, setting in zip(ctx.saved_tensors, ctx.settings, strict=True)
            ]
            for place, gradient in enumerate(self.backward(wanted, upstream, *saved)):
                gradients[place] = gradient if wanted[place] else None
        return tuple(gradients)


def needs_gradient(*values: object) -> bool:
    # An exported program may be trained later, and torch.func hides what needs a gradient.
    return torch.is_grad_enabled() and (
        any(getattr(value, "requires_grad", False) for value in values)
        or torch.compiler.is_exporting()
        or are_transformed(values)
    )


def operator(
    outputs: Callable[..., Any],
    spec: ArgumentSpec | Callable[..., object],
    gradient: Gradient | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes the function `_name` the op `torch.ops.univfast.name`, and calls it through torch.

    `outputs` takes the same arguments and returns empty results, which is all that tracing needs.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        name = kernel.__name__.removeprefix("_")
        rule = gradient or Gradient(lambda *_: (name,), _refuse)
        registered = _define(name, kernel, outputs, spec, rule)
        function = _autograd_function(name, registered, rule).apply

        @functools.wraps(kernel)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            op = function if are_transformed(arguments) else registered
            return op(*arguments, **keywords)

        return call

    return register


def are_transformed(values: tuple[object, ...]) -> bool:
    """Whether torch.func has wrapped one of the tensors, or one has a forward-mode tangent."""
    if torch.compiler.is_compiling():
        return False
    for value in values:
        # What debug_unwrap returns is not safe to compute with, so it is only compared.
        if isinstance(value, Tensor) and (
            debug_unwrap(value, recurse=False) is not value
            or unpack_dual(value).tangent is not None
        ):
            return True
    return False


def _define(
    name: str,
    kernel: Callable[..., Any],
    outputs: Callable[..., Any],
    spec: ArgumentSpec | Callable[..., object],
    gradient: Gradient,
) -> Callable[..., Any]:
    check = argument_checker(spec, list(inspect.signature(kernel).parameters))

    def guarded(*arguments: object) -> Any:
        check(arguments)
        return kernel(*arguments)

    qualified = f"univfast::{name}"
    schema = torch.library.infer_schema(kernel, mutates_args=())
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "default", guarded)
    torch.library.register_fake(qualified, outputs)
    torch.library.register_autograd(
        qualified, gradient.differentiate, setup_context=gradient.remember
    )
    return getattr(torch.ops.univfast, name).default


def _autograd_function(name: str, op: Callable[..., Any], gradient: Gradient) -> Any:
    """torch.func cannot use an op's registered gradient, and forward mode would take it for zero.

    A Function serves the first, and makes the second raise.
    """
    members = {
        "forward": staticmethod(lambda *arguments: op(*arguments)),
        "setup_context": staticmethod(gradient.remember),
        "backward": staticmethod(gradient.differentiate),
        "generate_vmap_rule": True,
    }
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def _refuse(wanted: object, upstream: object, name: str) -> NoReturn:
    raise RuntimeError(
        f"torch.ops.univfast.{name} has no gradient. The public ops can be differentiated once: "
        "double backward is not supported."
    )
