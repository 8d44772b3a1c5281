"""Numbers the values of a graph as it is traced, so that equal numbers mean equal computations."""

import zlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from layerkit.interop.exporting.operators import memory_of, storages, written_by
from layerkit.interop.exporting.recorder import Recorder, contents_of, note_of

_OVERWRITES = ("copy_", "fill_", "zero_")


class Value(NamedTuple):
    """`call` is the call that made it, if it differs between calls: from inputs, or from noise."""

    number: int
    call: int | None


class Fingerprints:
    """Follows several calls in one graph. `changing` names the weights that a call changes."""

    def __init__(self, recorder: Recorder, changing: Collection[str]) -> None:
        self._recorder, self._changing = recorder, changing
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[fx.Node, Value] = {}
        # What was last written to each tensor's memory.
        self._writes: dict[torch.UntypedStorage, Value] = {}
        self._call = 0

    def start_call(
        self, inputs: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Each call's inputs and weights count as the same, whatever the last did to them."""
        self._catch_up()
        for name, tensor in (*inputs.items(), *weights.items()):
            node = self._recorder.node(tensor)
            if node is None:
                continue
            # A table that the model put in a buffer's place stays that table.
            is_table = node.op == "call_function" and self._of(node).call is None
            if name in inputs or not (is_table and name in self._changing):
                changes = name in inputs or name in self._changing
                self._values[node] = Value(self._number(name), self._call + 1 if changes else None)
                self._writes.pop(memory_of(tensor), None)
        self._call += 1

    def __call__(self, tensor: torch.Tensor) -> Hashable:
        self._catch_up()
        node = self._recorder.node(tensor)
        return ("unused", id(tensor)) if node is None else self._of(node).number

    def varies(self, value: Any) -> bool:
        """Whether it is a tensor that differs from call to call."""
        self._catch_up()
        node = self._recorder.node(value) if isinstance(value, torch.Tensor) else None
        return node is not None and self._of(node).call is not None

    def _storages(self, node: fx.Node) -> list[torch.UntypedStorage]:
        """Each use of a constant has a node of its own, and they have only the tensor in common."""
        held = self._recorder.attribute(node) if node.op == "get_attr" else None
        return [memory_of(held)] if isinstance(held, torch.Tensor) else storages(node)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _of(self, node: fx.Node) -> Value:
        parts = [
            self._values[node],
            *(self._writes[s] for s in self._storages(node) if s in self._writes),
        ]
        calls = [part.call for part in parts if part.call is not None]
        is_left_over = any(call != self._call for call in calls)
        key = is_left_over, *(part.number for part in parts)
        return Value(self._number(key), self._call if calls else None)

    def _catch_up(self) -> None:
        new = []
        for node in reversed(self._recorder.graph.nodes):
            if node in self._values:
                break
            new.append(node)
        for node in reversed(new):
            self._add(node)

    def _add(self, node: fx.Node) -> None:
        if node.op != "call_function":
            held = self._recorder.attribute(node) if node.op == "get_attr" else node.name
            self._values[node] = Value(self._number(_contents(held)), None)
            return
        target: Any = node.target
        is_op = isinstance(target, torch._ops.OpOverload)
        written = written_by(target, node.args, node.kwargs) if is_op else []
        arguments = node.args
        if is_op and target._opname in _OVERWRITES and _fills_its_memory(written[0].meta["val"]):
            arguments = arguments[1:]
        operands: list[Value] = []

        def numbered(operand: fx.Node) -> str:
            operands.append(self._of(operand))
            return f"#{operands[-1].number}"

        key = target, repr(fx.node.map_arg((arguments, node.kwargs), numbered))
        note = note_of(node)
        is_random = is_op and torch.Tag.nondeterministic_seeded in target.tags
        changes = is_random or any(operand.call is not None for operand in operands)
        value = Value(
            self._number((key, note and note.has_gradient)), self._call if changes else None
        )
        self._writes.update(
            {storage: value for each in written for storage in self._storages(each)}
        )
        is_in_place = written and not set(storages(node)).isdisjoint(storages(written[0]))
        self._values[node] = self._values[written[0]] if is_in_place else value


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _contents(held: Any) -> Hashable:
    if isinstance(held, torch.Tensor):
        return tuple(held.shape), held.dtype, zlib.crc32(contents_of(held))
    return held.code if isinstance(held, fx.GraphModule) else str(held)
