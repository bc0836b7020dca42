"""Linear layers through oneDNN, for float32 on x86 CPUs.

torch's default, MKL, runs at half speed or less on AMD, and is slow everywhere on the few rows of a decoding step.
The operators are private, so where they are missing the layers are left as they are.
"""

import itertools
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight")
_packed: ContextVar[Mapping[nn.Module, Tensor] | None] = ContextVar("packed_weights", default=None)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, grads = inputs.reshape(-1, inputs.shape[-1]).contiguous(), grad.reshape(-1, grad.shape[-1]).contiguous()
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        of_weight = None
        if for_weight:  # The operator copies a transposed first operand, so the narrower one goes first.
            of_weight = _product(grads.T, rows.T) if len(weight) <= weight.shape[1] else _product(rows.T, grads.T).T
        of_inputs = _product(grads, weight.T).view_as(inputs) if for_inputs else None
        return of_inputs, of_weight, grads.sum(0) if for_bias else None


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not input.numel():
            return super().forward(input)
        if packed := _packed.get():
            return _product(input, packed[self], self.bias)
        output: Tensor = _Product.apply(input, self.weight, self.bias)
        return output


def accelerate(model: nn.Module) -> None:
    usable = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    if usable and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS):
        # Each new batch size adds kernels to two caches. A thousand of them, the default, pin gigabytes of freed heap.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "32")
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
                module.__class__ = _Linear


def pack_weights(
    model: nn.Module, rows: int, instead: Iterable[tuple[nn.Module, Tensor]] = ()
) -> dict[nn.Module, Tensor]:
    """Copies of the weights in the order that oneDNN reads them, for products of about this many rows.

    `instead` gives some layers other weights than their own.
    """
    own = [(module, module.weight) for module in model.modules() if isinstance(module, _Linear)]
    packed: dict[nn.Module, Tensor] = {}
    for layer, weight in itertools.chain(instead, own) if own else ():
        if isinstance(layer, _Linear) and layer not in packed:
            packed[layer] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return packed


def is_packed(layer: nn.Module) -> bool:
    """Whether it computes with a copy just now."""
    return layer in (_packed.get() or ())


@contextmanager
def using(packed: Mapping[nn.Module, Tensor]) -> Iterator[None]:
    token = _packed.set(packed)
    try:
        yield
    finally:
        _packed.reset(token)
