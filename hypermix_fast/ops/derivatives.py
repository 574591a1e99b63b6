"""How a fast path takes part in autograd: it gives first derivatives, and leaves the rest to the formula."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from hypermix_fast.common.errors import InputError

Result = TypeVar("Result")
Gradients = Sequence[Tensor | None]


def transformed() -> bool:
    """Whether this runs under `torch.func` or in forward mode, which only plain torch ops can follow."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def differentiable(
    formula: Callable[..., Result],
    forward: Callable[..., tuple[Result, Sequence[Tensor | None]]],
    backward: Callable[..., Gradients],
    tensors: int,
) -> Callable[..., Result]:
    """Join a fast forward and backward pass into a function that differentiates as `formula` does.

    The function takes the formula's arguments: that many `tensors`, then any options.
    `forward(ctx, *arguments)` returns the result and more tensors to save; `ctx` is None if no gradient is
    wanted. `backward(ctx, *output_gradients, *tensors, *saved, *options)` returns the tensors' gradients.
    """

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Result:
            result, saved = forward(ctx, *args)
            ctx.set_materialize_grads(False)  # or autograd launches a kernel to fill unused ones with zeros
            ctx.save_for_backward(*args[:tensors], *saved)
            ctx.options = args[tensors:]
            return result

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            given = [grad for grad in grads if grad is not None]
            if not given:
                found: Gradients = [None] * tensors
            elif not torch.compiler.is_compiling() and _beyond_first_order(given):
                found = _formula_gradients(ctx, formula, ctx.saved_tensors[:tensors], grads)
            else:
                found = backward(ctx, *grads, *ctx.saved_tensors, *ctx.options)
            return *found, *[None] * len(ctx.options)

    def call(*args: Any) -> Result:
        if transformed():
            return formula(*args)
        if torch.is_grad_enabled():
            for tensor in args[:tensors]:
                if tensor.requires_grad:
                    result: Result = Fused.apply(*args)
                    return result
        return forward(None, *args)[0]

    return call


def gradient_buffers(ctx: Any, *inputs: Tensor) -> list[Tensor | None]:
    """Contiguous buffers for the gradients of an op's first inputs; None where no gradient is wanted."""
    wanted = ctx.needs_input_grad
    return [x.new_empty(size=x.shape) if wanted[place] else None for place, x in enumerate(inputs)]


def _beyond_first_order(grads: Sequence[Tensor]) -> bool:
    """Whether a backward pass is itself differentiated (`create_graph`) or batched (`is_grads_batched`)."""
    return torch.is_grad_enabled() or transformed() or any(map(is_legacy_batchedtensor, grads))


def _formula_gradients(
    ctx: Any, formula: Callable[..., Any], inputs: Sequence[Tensor], grads: Gradients
) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may have been computed from another. Fresh views keep that path out of these gradients,
        # as autograd is about to follow it too.
        inputs = [x.view_as(x) for x in inputs]
        result = formula(*inputs, *ctx.options)
    outputs = [result] if isinstance(result, Tensor) else result
    pairs = zip(outputs, grads, strict=True)
    used, upstream = zip(*[(out, grad) for out, grad in pairs if grad is not None], strict=True)
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(used, wanted, upstream, create_graph=create_graph, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


def without_derivatives(name: str, function: Callable[..., Result], *args: object) -> Result:
    """Call an op that has no gradient. `vmap` works, and asking for a derivative is an error, not zeros."""
    result: Result = _Opaque.apply(name, function, *args) if transformed() else function(*args)
    return result


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(name: str, function: Callable[..., Any], *args: object) -> Any:
        return function(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.op_name = inputs[0]

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, int]:
        def one_slice(index: int) -> Any:
            pairs = zip(args, axes, strict=True)
            return _Opaque.apply(*(x if axis is None else x.select(axis, index) for x, axis in pairs))

        results = [one_slice(index) for index in range(info.batch_size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise InputError(f"{ctx.op_name} has no derivatives: detach its inputs to treat it as a constant")

    jvp = backward
