"""Linear layers for float32 on a CPU.

torch's default, MKL, is slow everywhere on the few rows of a decoding step, and on AMD runs large products at half
speed. So it keeps only the large ones on Intel.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from rollick.devices import empty
from rollick.model import kernels

_FEW_ROWS = 96
_RECIPE = "rollick_recipe"
_merged: ContextVar[Mapping[nn.Module, Tensor] | None] = ContextVar("merged_weights", default=None)


def _product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Of two matrices, each of which is contiguous or the transpose of one that is. It is added to `onto`."""
    result = empty(len(left), right.shape[1]) if onto is None else onto
    if not kernels.serve(left) or kernels.on_intel():
        return result.addmm_(left, right, beta=int(onto is not None))
    stored = [(each, False) if each.is_contiguous() else (each.T, True) for each in (left, right)]
    kernels.call("product", *result.shape, len(right), *stored[0], *stored[1], result, onto is not None)
    return result


def _project(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs, weight, (width, depth) = inputs.contiguous(), weight.contiguous(), weight.shape
    if inputs.shape[-1] != depth:
        return nn.functional.linear(inputs, weight)  # For its error message.
    if (rows := inputs.numel() // depth) <= _FEW_ROWS and kernels.serve(inputs):
        outputs = inputs.new_empty((*inputs.shape[:-1], width))
        kernels.call("project_few", rows, width, depth, inputs, weight, outputs)
    else:  # Not a view, which autograd would forbid a model to change in place.
        outputs = _product(inputs.view(rows, depth), weight.T).view(*inputs.shape[:-1], width).detach()
    return outputs if bias is None else outputs.add_(bias)


class _Projection(torch.autograd.Function):
    """It adds to the weight's `grad` itself. Autograd would store each micro-batch's share first, and then add it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.remake, *sources = getattr(inputs, _RECIPE, (lambda same: same, inputs))
        ctx.save_for_backward(*sources if weight.requires_grad else ())
        ctx.weight, ctx.shape = weight, inputs.shape
        return _project(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, grads = ctx.weight, grad.flatten(0, -2).contiguous()
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        if for_weight:
            inputs = ctx.remake(*ctx.saved_tensors).flatten(0, -2).contiguous()
            weight.grad = _product(grads.T, inputs, weight.grad)
        of_inputs = _product(grads, weight.contiguous()).view(ctx.shape) if for_inputs else None
        return of_inputs, None, grads.sum(0) if for_bias else None


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            merged = (_merged.get() or {}).get(self)
            return _project(input, self.weight if merged is None else merged, self.bias)
        if input.dim() < 2 or not self.weight.is_leaf:
            return super().forward(input)
        output: Tensor = _Projection.apply(input, self.weight, self.bias)
        return output


class _Lookup(torch.autograd.Function):
    """Autograd would make a whole table of zeros for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.tokens, ctx.weight, ctx.padding = tokens.flatten(), weight, padding
        return nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        weight, learns = ctx.weight, slice(None) if ctx.padding is None else ctx.tokens != ctx.padding
        table = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad = table.index_add_(0, ctx.tokens[learns], grad.reshape(-1, weight.shape[1])[learns])
        return None, None, None


class _Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and self.weight.is_leaf):
            return super().forward(input)
        output: Tensor = _Lookup.apply(input, self.weight, self.padding_idx)
        return output


def accelerate(model: nn.Module) -> None:
    for module in model.modules():
        faster = {nn.Linear: _Linear, nn.Embedding: _Embedding}.get(type(module))
        if faster and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = faster


def remade(make: Callable[..., Tensor], *sources: Tensor, result: Tensor) -> Tensor:
    """A linear layer that is given this keeps the sources for its backward pass, which are kept anyway."""
    setattr(result, _RECIPE, (make, *sources))
    return result


def takes_merged(layer: nn.Module) -> bool:
    return isinstance(layer, _Linear)


def is_merged(layer: nn.Module) -> bool:
    """Whether it computes with a stand-in for its weight just now."""
    return layer in (_merged.get() or ())


@contextmanager
def using(merged: Mapping[nn.Module, Tensor]) -> Iterator[None]:
    token = _merged.set(merged)
    try:
        yield
    finally:
        _merged.reset(token)
