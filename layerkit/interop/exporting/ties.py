"""What a source ties to its weights outside its forward, and an export would cut loose."""

import collections
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from layerkit.interop.exporting.python_state import Snapshot


class Origin(NamedTuple):
    """A plain tensor at `path` that shares the memory of `weights`, or was computed from them."""

    path: str
    weights: tuple[str, ...]
    shares_memory: bool


class Ties:
    """Made from the source's own parameters and buffers, none of which it keeps alive.

    Attributes:
      untrainable: for some weights, why they would not train as in PyTorch.
      origins: by their paths, the plain tensors that come from the weights.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._storages = weakref.WeakValueDictionary(
            {name: x.untyped_storage() for name, x in weights.items() if x.numel()}
        )
        self.origins: dict[str, Origin] = {}
        self.untrainable = {
            name: f"{name} has a hook that changes its gradient, or reads its values. Remove the "
            "hook, and do the same to the gradients in the training step."
            for name, x in weights.items()
            if _has_active_hook(x)
        }
        for pair in _overlapping(weights):
            self.untrainable |= dict.fromkeys(
                pair,
                f"{pair[0]} and {pair[1]} share memory, but would train apart. Tie them as one "
                "parameter, as in b.weight = a.weight, or give one a clone() of its own.",
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_storages": {}}

    def add_origins(self, source: nn.Module, plain: Mapping[str, torch.Tensor]) -> None:
        names = {id(x): name for name, x in source.named_parameters()}
        for path, tensor in plain.items():
            computed_from = tuple(names[id(x)] for x in _leaves_of(tensor) if id(x) in names)
            if shared := self.sharing(tensor):
                self.origins[path] = Origin(path, shared, shares_memory=True)
            elif computed_from:
                self.origins[path] = Origin(path, computed_from, shares_memory=False)

    def sharing(self, tensor: torch.Tensor) -> tuple[str, ...]:
        """The weights of the source itself whose memory a tensor lies in."""
        if tensor.layout != torch.strided:
            return ()
        own = tensor.untyped_storage()
        return tuple(name for name, storage in self._storages.items() if storage is own)


def _has_active_hook(weight: torch.Tensor) -> bool:
    if weight._post_accumulate_grad_hooks:
        return True
    for hook in (weight._backward_hooks or {}).values():
        gradient, before = torch.empty_like(weight, device="meta"), Snapshot({"hook": hook}, id)
        try:
            if hook(gradient) is not None or gradient._version:
                return True
        except Exception:
            return True
        finally:
            before.restore(Snapshot({"hook": hook}, id))
    return False


def _overlapping(weights: Mapping[str, torch.Tensor]) -> Iterable[tuple[str, str]]:
    """cuDNN keeps a recurrent layer's weights in one block of memory, but side by side."""
    by_storage = collections.defaultdict(list)
    for name, tensor in weights.items():
        by_storage[tensor.untyped_storage()].append(name)
    pairs = (pair for names in by_storage.values() for pair in itertools.combinations(names, 2))
    return [
        (a, b) for a, b in pairs if np.shares_memory(_footprint(weights[a]), _footprint(weights[b]))
    ]


def _footprint(tensor: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, for NumPy to compare. It is never read."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(n * size for n in tensor.stride())}
    interface = layout | {"typestr": f"|V{size}", "data": (tensor.data_ptr(), True), "version": 3}
    return np.asarray(type("Footprint", (), {"__array_interface__": interface})())


def _leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    pending, seen = [tensor.grad_fn], {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = getattr(node, "variable", None)
            pending += [parent for parent, _ in node.next_functions]
    return [leaf for leaf in seen.values() if leaf is not None]
