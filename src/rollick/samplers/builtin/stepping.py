"""Run the model's body for one decoding step: call by call, or as a replay of its kernels."""

import functools
import logging

import numpy as np
import torch
from torch import Tensor

from rollick.devices import to_device
from rollick.model import kernels
from rollick.model.attention import Attend
from rollick.model.kernels.replay import Recording
from rollick.model.network import Network
from rollick.samplers.builtin.cache import (
    OWN_LENGTH,
    PROMPT_LENGTH,
    TOKEN,
    Cache,
    DecodeAttention,
    Shape,
    compiled_attention,
)
from rollick.types import Ints

# Below this many rows a GPU's step takes about the same time, so smaller graphs are not worth capturing.
_SMALLEST_GRAPH = 64
# A CPU computes this many rows as fast as one. A recording holds all of a step's activations.
_LANES, _LARGEST_RECORDING = 16, 64


class Stepper:
    def __init__(self, network: Network, cache: Cache) -> None:
        self._network, self._cache = network, cache

    def __call__(self, step: Ints) -> Tensor:
        return self._body(to_device(step, self._network.device), DecodeAttention(self._cache, step))

    def _padded(self, step: Ints, size: int) -> Tensor:
        """Spare rows have no context, and write only to slots that hold nothing yet."""
        spare = min(size, self._cache.shape.rows) - step.shape[1]
        return to_device(np.pad(step, ((0, 0), (0, spare))), self._network.device)

    def _body(self, step: Tensor, attend: Attend) -> Tensor:
        return self._network.body(step[TOKEN], step[PROMPT_LENGTH] + step[OWN_LENGTH], attend)


class CompiledStepper(Stepper):
    """The weights flush the processor's caches in every layer, so Python would take a third of each step."""

    def __init__(self, network: Network, cache: Cache) -> None:
        super().__init__(network, cache)
        self._recordings: dict[int, tuple[Recording, Tensor]] = {}

    def __call__(self, step: Ints) -> Tensor:
        rows = step.shape[1]
        padded = self._padded(step, -(-rows // _LANES) * _LANES)
        if (size := padded.shape[1]) in self._recordings:
            recording, inputs = self._recordings[size]
            inputs.copy_(padded)
            return recording.replay()[:rows]
        body = functools.partial(self._body, padded, functools.partial(compiled_attention, self._cache, padded))
        if size > _LARGEST_RECORDING:
            return body()[:rows]
        self._recordings[size] = (recording := Recording(body)), padded
        return recording.result[:rows]


class GraphStepper(Stepper):
    """Python needs far longer to launch a step's kernels than a GPU needs to run them."""

    def __init__(self, network: Network, cache: Cache) -> None:
        super().__init__(network, cache)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, step: Ints) -> Tensor:
        rows = step.shape[1]
        padded = self._padded(step, max(_SMALLEST_GRAPH, 1 << (rows - 1).bit_length()))
        if (size := padded.shape[1]) not in self._graphs:
            return self._capture(padded)[:rows]
        graph, inputs, hidden = self._graphs[size]
        inputs.copy_(padded)
        graph.replay()
        return hidden[:rows]

    def _capture(self, step: Tensor) -> Tensor:
        from rollick.samplers.builtin.kernel import kernel_attention

        attend = functools.partial(kernel_attention, self._cache, step)
        result = self._body(step, attend)  # Capturing computes nothing, and cannot compile or load kernels.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._graphs[step.shape[1]] = graph, step, self._body(step, attend)
        return result


def choose_stepper(network: Network) -> type[Stepper]:
    if network.device.type != "cuda":
        return CompiledStepper if kernels.serve(network.model.model.norm.weight) else Stepper
    try:  # Triton needs a C compiler and a recent GPU. Trying the kernel is the one sure test.
        from rollick.samplers.builtin.kernel import kernel_attention

        cache = Cache(network, Shape(1, 1, 1, 1))
        key = cache.rows.new_zeros(1, *network.spec.cache_shape[1:])
        query = key.new_zeros(1, network.spec.config.num_attention_heads, key.shape[2])
        kernel_attention(cache, key.new_zeros(4, 1, dtype=torch.long), 0, query, key, key, 1.0)
    except Exception as error:
        logging.getLogger(__name__).warning("Sampling will be several times slower, as Triton cannot run: %s", error)
        return Stepper
    return GraphStepper
