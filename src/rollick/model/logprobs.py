"""Log-probabilities and entropies from hidden states, a chunk at a time, so that the logits in memory are bounded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollick.model import kernels


def chunked_logprobs(
    head: Callable[[Tensor], Tensor], hidden: Tensor, tokens: Tensor, temperature: float, chunk: int, kept: int = 0
) -> tuple[Tensor, Tensor]:
    """Of `tokens` [targets] given `hidden` [targets, width].

    The first `kept` chunks keep their logits for the backward pass, and the others compute them again.
    """

    def one_chunk(states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(states)
        result: tuple[Tensor, Tensor] = (_MeasureInC if kernels.serve(logits) else _Measure).apply(
            logits, targets, temperature
        )
        return result

    again = functools.partial(checkpoint, one_chunk, use_reentrant=False, preserve_rng_state=False)
    chunks = enumerate(zip(hidden.split(chunk), tokens.split(chunk), strict=True))
    logprobs, entropies = zip(*[(one_chunk if at < kept else again)(*pair) for at, pair in chunks], strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """What a log-probability is, for sampler and learner alike. Greedy counts as temperature 1."""
    if temperature not in (0, 1):
        logits = logits.float() / temperature
    return logits.log_softmax(-1, dtype=torch.float32)


class _Measure(torch.autograd.Function):
    """Written by hand, this makes fewer passes over the logits than autograd would."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs = log_softmax(logits, temperature)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        entropy = -logprobs.exp().mul_(logprobs).nansum(1)  # A banned token gives 0 * inf.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logprobs, tokens, entropy)
        ctx.temperature = temperature or 1
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, of_chosen: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor, None, None]:
        logprobs, tokens, entropy = ctx.saved_tensors
        of_chosen = (torch.zeros_like(entropy) if of_chosen is None else of_chosen)[:, None] / ctx.temperature
        factor = -of_chosen
        if of_entropy is not None:
            surprise = (logprobs + entropy[:, None]).nan_to_num_(neginf=0)
            factor = surprise.mul_(-of_entropy[:, None] / ctx.temperature).add_(factor)
        return logprobs.exp().mul_(factor).scatter_add_(1, tokens[:, None], of_chosen), None, None


class _MeasureInC(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logits, tokens, ctx.sizes = logits.contiguous(), tokens.contiguous(), (*logits.shape, 1 / (temperature or 1))
        if not 0 <= tokens.min() <= tokens.max() < logits.shape[1]:
            raise IndexError(f"A token is outside the model's {logits.shape[1]} logits.")
        chosen, entropy, shifts = (logits.new_empty(len(logits) * count) for count in (1, 1, 2))
        kernels.call("measure", *ctx.sizes, logits, tokens, chosen, entropy, shifts)
        ctx.save_for_backward(logits, tokens, entropy, shifts)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, of_chosen: Tensor, of_entropy: Tensor) -> tuple[Tensor, None, None]:
        saved, grads = ctx.saved_tensors, (of_chosen.contiguous(), of_entropy.contiguous())
        kernels.call("measure_backward", *ctx.sizes, *saved, *grads, of_logits := torch.empty_like(saved[0]))
        return of_logits, None, None
