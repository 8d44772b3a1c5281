"""Has PyTorch itself compute the part of a graph that depends on no input.

Models compare and bucket such values, as in `arange(1 / 14, 1, 1 / 14)`, so the last bit matters.
"""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from layerkit.interop.exporting import operators

# A larger result would swell the compiled program, and is computed in it.
_MOST_BYTES = 2**24


class Folder:
    """Computes the `fixed` nodes in the graph's order, with their writes and views."""

    def __init__(self, nodes: Sequence[fx.Node], constants: Mapping[fx.Node, torch.Tensor]) -> None:
        writes = {node: _written_memory(node) for node in nodes}
        self._written = {storage for storages in writes.values() for storage in storages}
        self.fixed = _fixed_nodes(nodes, constants, writes, self._written)
        self._values: dict[fx.Node, Any] = {
            node: tensor.detach().to("cpu", copy=self.may_change(node))
            for node, tensor in constants.items()
        }

    def may_change(self, node: fx.Node) -> bool:
        return not self._written.isdisjoint(operators.storages(node))

    def __getitem__(self, node: fx.Node) -> Any:
        return self._values[node]

    def compute(self, node: fx.Node) -> None:
        if node in self._values:
            return
        arguments = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
        target: Any = node.target
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            value = target(*args, **kwargs)
        self._values[node] = value.zero_() if "empty" in target.__name__ else value


def _fixed_nodes(
    nodes: Sequence[fx.Node],
    constants: Collection[fx.Node],
    writes: Mapping[fx.Node, list[Any]],
    written: set[Any],
) -> set[fx.Node]:
    """Memory that is written to is fixed only if every node that writes to it, or views it, is."""
    candidates = [node for node in nodes if node in constants or _can_fold(node)]
    varying: set[Any] = set()
    while True:
        fixed: set[fx.Node] = set()
        for node in candidates:
            touched = (*operators.storages(node), *writes[node])
            if fixed.issuperset(node.all_input_nodes) and varying.isdisjoint(touched):
                fixed.add(node)
        others = (node for node in nodes if node not in fixed)
        found = written & {s for node in others for s in (*operators.storages(node), *writes[node])}
        if found == varying:
            return fixed
        varying = found


def _can_fold(node: fx.Node) -> bool:
    target, results = node.target, tree_leaves(node.meta.get("val"))
    if target is not operator.getitem and not (
        isinstance(target, torch._ops.OpOverload)
        and target.namespace in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in target.tags
    ):
        return False
    if not results or not all(map(torch.is_tensor, results)) or operators.has_symbols(results):
        return False
    # `nbytes` raises if the strides are symbolic.
    return all(
        x.layout == torch.strided and math.prod(x.shape) * x.element_size() <= _MOST_BYTES
        for x in results
    )


def _written_memory(node: fx.Node) -> list[Any]:
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        # Its body may write to any operand.
        written = node.all_input_nodes
    elif isinstance(target, torch._ops.OpOverload):
        written = operators.written_by(target, node.args, node.kwargs)
    else:
        written = []
    return [storage for each in written for storage in operators.storages(each)]
