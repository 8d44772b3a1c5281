"""`torch.compile(net, backend="layerkit")`, which PyTorch finds through an entry point.

PyTorch keeps the parameters, the optimiser and all Python control flow. Each graph that it captures
runs through the translation of `from_torch`, and its backward through JAX's.
"""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch.autograd import forward_ad

from layerkit._core.garbage import uncollected
from layerkit._core.recent import Recent
from layerkit.interop.backend import tracing
from layerkit.interop.backend.running import NeedsPyTorchError, Runner
from layerkit.interop.exporting.exporter import EXPORTING

# PyTorch would end a graph at each LSTM, GRU or RNN, and it has no such setting for one backend.
torch._dynamo.config.allow_rnn = True
# Each value of a Python float is compiled anew, so one that follows a schedule is left to PyTorch.
_MOST_NUMBERS = 4


def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Any:
    """What runs in the place of one captured graph."""
    if settings:
        raise TypeError(
            f"torch.compile: the backend 'layerkit' has no settings, but got {settings}. "
            "Leave out mode and options."
        )
    return _Compiled(graph).call if tracing.has_layers(graph) else graph.forward


class _Compiled:
    """A graph may have symbolic sizes and numbers, and is translated for each that it meets."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph, self._places = graph, tracing.places_of_numbers(graph)
        self._runners = Recent[Hashable, Runner | str]()
        self._numbers: set[Hashable] = set()
        self._reasons: set[str] = set()

    def call(self, *inputs: Any) -> Any:
        given = list(inputs)
        for place in self._places:
            given[place] = tracing.Number(inputs[place].item())
        if isinstance(found := self._runner(given), Runner):
            try:
                return found(*given)
            except NeedsPyTorchError as error:
                found = str(error)
        if found not in self._reasons:
            self._reasons.add(found)
            message = f"layerkit leaves a part of the model to PyTorch, at its speed: {found}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._graph(*inputs)

    def _runner(self, inputs: Sequence[Any]) -> Runner | str:
        """A string says why there is none."""
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "it is inside torch.func or forward-mode autograd"
        if torch.is_autocast_enabled("cpu"):
            return "autocast is on"
        numbers = tuple(inputs[place] for place in self._places)
        if numbers not in self._numbers and len(self._numbers) == _MOST_NUMBERS:
            return "a Python float in it keeps changing. Hold that in a buffer"
        self._numbers.add(numbers)
        key = torch.is_grad_enabled(), *map(tracing.describe, inputs)
        return self._runners.get(key, lambda: self._translate(inputs))

    def _translate(self, inputs: Sequence[Any]) -> Runner | str:
        try:
            with EXPORTING, uncollected():
                return Runner(tracing.trace(self._graph, inputs))
        except Exception as error:
            # If the graph itself is at fault, PyTorch then raises its own error.
            return next(iter(str(error).splitlines()), "") or type(error).__name__
