"""Registers kernels with torch.library, without making eager calls pay for it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from univfast.ops._contracts import Contract, enforce

P = ParamSpec("P")
R = TypeVar("R")


class Gradient(NamedTuple):
    """How an op is differentiated.

    `save(results, *arguments)` picks the tensors and settings that `backward` needs.
    `backward(wanted, upstream, *saved)` gets a flag for each argument, and for each result a
    gradient or None. It returns the gradients of the leading arguments; those that are not wanted
    may be anything.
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
        gradients: list[Tensor | None] = [None] * len(wanted)
        # Some of torch's own gradients are zeros without storage, which no kernel can read.
        given = [None if grad is None or grad._is_zerotensor() else grad for grad in upstream]
        if any(grad is not None for grad in given):
            saved = [
                setting if tensor is None else tensor
                for tensor, setting in zip(ctx.saved_tensors, ctx.settings, strict=True)
            ]
            for place, gradient in enumerate(self.backward(wanted, given, *saved)):
                gradients[place] = gradient if wanted[place] else None
        return tuple(gradients)


def needs_gradient(*values: object) -> bool:
    # An exported program may be trained later, and torch.func hides what needs a gradient.
    return torch.is_grad_enabled() and (
        _requires_grad(values) or torch.compiler.is_exporting() or _is_transformed()
    )


def _requires_grad(values: tuple[object, ...]) -> bool:
    for value in values:  # noqa: SIM110  # A generator would cost a third of a microsecond.
        if getattr(value, "requires_grad", False):
            return True
    return False


def operator(
    outputs: Callable[..., Any], contract: Contract, gradient: Gradient | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes the function `_name` the op `torch.ops.univfast.name`.

    `outputs` takes the same arguments and returns empty results, which is all that tracing needs.
    Eager calls, whose arguments the public functions have checked, skip both the dispatcher and
    the contract.
    """

    def register(kernel: Callable[P, R]) -> Callable[P, R]:
        name = kernel.__name__.removeprefix("_")
        rule = gradient or Gradient(lambda *_: (name,), _refuse)
        registered = _define(name, kernel, outputs, contract, rule)
        record = _eager_function(name, kernel, rule).apply
        transform = _transformable_function(name, registered, rule).apply

        @functools.wraps(kernel)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            if is_traced(arguments[0]):
                return (transform if _is_transformed() else registered)(*arguments, **keywords)
            # Forward mode has no rule, and is recorded so that it raises rather than gives zeros.
            if forward_ad._current_level >= 0 or (
                torch.is_grad_enabled() and _requires_grad(arguments)
            ):
                return record(*arguments, **keywords)
            return kernel(*arguments, **keywords)

        return call

    return register


def is_traced(lead: object) -> bool:
    """Whether the call must go through the dispatcher."""
    return (
        _is_watched()
        or (type(lead) is not Tensor and type(lead) is not torch.nn.Parameter)
        or lead.is_neg()
    )


def runs_plainly() -> bool:
    """Whether no tracer, mode or transform needs to see what happens to plain tensors."""
    return not _is_watched() and forward_ad._current_level < 0


def _is_watched() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


def _is_transformed() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def _define(
    name: str,
    kernel: Callable[..., Any],
    outputs: Callable[..., Any],
    contract: Contract,
    gradient: Gradient,
) -> Callable[..., Any]:
    parameters = list(inspect.signature(kernel).parameters)

    def guarded(*arguments: object) -> Any:
        enforce(contract, dict(zip(parameters, arguments, strict=True)))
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


def _eager_function(name: str, kernel: Callable[..., Any], gradient: Gradient) -> Any:
    def forward(ctx: Any, *arguments: object) -> Any:
        results = kernel(*arguments)
        gradient.remember(ctx, arguments, results)
        return results

    return _function(name, forward=forward, backward=gradient.differentiate)


def _transformable_function(name: str, op: Callable[..., Any], gradient: Gradient) -> Any:
    """The slower form of a Function, which torch.func needs."""
    function = _function(
        name,
        forward=lambda *arguments: op(*arguments),
        setup_context=gradient.remember,
        backward=gradient.differentiate,
    )
    function.generate_vmap_rule = True
    return function


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {method: staticmethod(body) for method, body in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def _refuse(wanted: object, upstream: object, name: str) -> NoReturn:
    raise RuntimeError(
        f"torch.ops.univfast.{name} has no gradient. The public ops can be differentiated once: "
        "double backward is not supported."
    )
