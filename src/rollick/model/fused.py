"""Faster forms of what the packed architectures spell out in many operations: norm, gate and rotation."""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from rollick.devices import empty
from rollick.model import kernels, linear

# The norm's weight adds up its gradient in this many parts, however many threads there are.
_PARTS = 32


def fuse(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    on_cpu = device.type == "cpu" and kernels.serve(torch.empty(1, dtype=dtype))
    for module in model.modules():
        if (on_cpu or device.type == "cuda") and type(module) is type(model.model.norm):
            module.forward = functools.partial(_norm, module)
    for layer in model.model.layers if on_cpu else ():
        if model.config.hidden_act == "silu":
            layer.mlp.forward = functools.partial(_gated, layer.mlp)
        # The attention's own code runs, and finds another function under this one name.
        own = type(layer.self_attn).forward
        if "apply_rotary_pos_emb" in own.__code__.co_names:
            names = own.__globals__ | {"apply_rotary_pos_emb": _rotate_both}
            copy = types.FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
            layer.self_attn.forward = functools.partial(copy, layer.self_attn)


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    if hidden.is_cuda:
        return nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
    return _Norm.run(hidden.contiguous(), norm.weight, norm.variance_epsilon)


def _gated(mlp: Any, hidden: Tensor) -> Tensor:
    output: Tensor = mlp.down_proj(_Gate.run(mlp.gate_proj(hidden), mlp.up_proj(hidden)))
    return output


def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The states are [1, heads, tokens, size], and the angles [1, tokens, size]."""
    cos, sin = cos.contiguous(), sin.contiguous()
    return _Rotation.run(query, cos, sin, 1), _Rotation.run(key, cos, sin, 1)


class _Kernel(torch.autograd.Function):
    @classmethod
    def run(cls, *inputs: Any) -> Tensor:
        """A decoding step would spend longer in autograd's wrapper than in the kernel."""
        if not torch.is_grad_enabled():
            output: Tensor = cls.forward(*inputs)
            return output
        rest = inputs[2:]
        return linear.remade(lambda *kept: cls.forward(*kept, *rest), *inputs[:2], result=cls.apply(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.rest = inputs[2:]


class _Norm(_Kernel):
    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output = empty(*hidden.shape)
        kernels.call("norm", hidden.numel() // weight.numel(), weight.numel(), epsilon, hidden, weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight = ctx.saved_tensors
        of_hidden, of_weight = empty(*hidden.shape), weight.new_zeros(_PARTS, len(weight))
        sizes = hidden.numel() // len(weight), len(weight), *ctx.rest
        kernels.call("norm_backward", *sizes, hidden, weight, grad.contiguous(), of_hidden, _PARTS, of_weight)
        return of_hidden, of_weight.sum(0), None


class _Gate(_Kernel):
    @staticmethod
    def forward(gates: Tensor, inputs: Tensor) -> Tensor:
        kernels.call("gate", gates.numel(), gates, inputs, output := empty(*gates.shape))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gates, inputs = ctx.saved_tensors
        of_gates, of_inputs = empty(*gates.shape), empty(*gates.shape)
        kernels.call("gate_backward", gates.numel(), gates, inputs, grad.contiguous(), of_gates, of_inputs)
        return of_gates, of_inputs


class _Rotation(_Kernel):
    @staticmethod
    def forward(states: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        by_token = states.transpose(1, 2).contiguous()
        _, tokens, heads, size = by_token.shape
        assert cos.shape == (len(states), tokens, size) == (1, tokens, size)
        kernels.call("rotate", tokens, heads, size, sign, cos, sin, by_token, output := empty(*by_token.shape))
        return output.transpose(1, 2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotation.forward(grad, cos, sin, -1), None, None, None
