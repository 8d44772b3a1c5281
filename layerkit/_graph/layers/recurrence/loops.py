"""Cuts a `scan` into what comes before its cell, the cell, and what comes after it.

The cell runs on the kernels. The other two are whatever else the body does, such as dropout, a
count or another layer. They keep their own equations, and so their library's meaning.
"""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from layerkit._graph.graph import Node, Value, scan_parts
from layerkit._graph.layers.recurrence import cells, operands
from layerkit._graph.layers.recurrence.entries import Entries
from layerkit._graph.layers.recurrence.formulas import Formula, Reader
from layerkit._graph.matching import MismatchError


class Stage(NamedTuple):
    """Some equations of a body, the carries that they update, and the values that they stack."""

    nodes: list[Node]
    updates: dict[Value, Value]
    results: list[Value]

    def reads(self) -> list[Value]:
        return [*(v for n in self.nodes for v in n.inputs), *self.updates.values(), *self.results]


class _Shown(NamedTuple):
    """A part of the state, before or after each step, with its units along `axis`."""

    part: int
    is_old: bool
    axis: int


class Loop:
    """A scan whose carries `state` are those of a cell. It raises `MismatchError` if they are not.

    Args:
      stateful: the values of the body that depend on that state.
      results: those that are to be stacked over the steps.

    Attributes:
      inputs: the scan's operands that are still needed, and any values from before those.
      varying: the values of the body that change from step to step.
      axis: that of the state's units.
      shown: the values that the last stage reads from the cell, and what each holds.
    """

    def __init__(
        self,
        scan: Node,
        state: Sequence[Value],
        stateful: set[Value],
        results: Sequence[Value],
        *,
        is_exact: bool,
    ) -> None:
        self.scan, (self._body,) = scan, scan.bodies
        _, carries, sequences = scan_parts(scan, self._body.inputs)
        updates = dict(zip(carries, self._body.outputs, strict=False))
        self.varying = {*carries, *sequences}
        for node in self._body.nodes:
            self.varying.update(() if self.varying.isdisjoint(node.inputs) else node.outputs)
        self._reader = Reader(stateful, self.varying, is_exact)
        self.match, self.axis = self._find_cell({each: updates[each] for each in state})

        # `explain`, which is not exact, needs the earlier product itself anyway.
        outer = dict(zip(sequences, scan_parts(scan, scan.inputs)[2], strict=True))
        self.match = (is_exact and cells.with_earlier_product(self.match, outer)) or self.match
        needed = dict.fromkeys(each.readable().value for each in operands.needed(self.match))
        own = set(self._body.values())
        given = [value for value in needed if value in own]
        before = _ancestors(given, updates)
        self._inside = _ancestors([updates[each] for each in state], {}) & stateful
        self.shown: dict[Value, _Shown] = {}
        later = {c: updates[c] for c in carries if c not in before and c not in state}
        after = _ancestors([*later.values(), *results], {}, before | self._inside)
        self.after = Stage(
            [self._reading_state(node) for node in self._nodes(after)],
            {carry: self._operand(update) for carry, update in later.items()},
            list(map(self._operand, results)),
        )
        read = dict.fromkeys([*given, *self.after.reads()])
        made = (before & self.varying).difference(sequences)
        self.before = Stage(
            self._nodes(before),
            {carry: updates[carry] for carry in carries if carry in before},
            [value for value in read if value in made],
        )
        unread = set(sequences).difference(read, self.before.reads())
        used = (
            v
            for v, inner in zip(scan.inputs, self._body.inputs, strict=True)
            if inner not in unread
        )
        self.inputs = list(dict.fromkeys([*used, *(v for v in needed if v not in own)]))
        # What is made of Python numbers alone promotes differently from a kernel's result.
        last = (scan.outputs[carries.index(each)] for each in state)
        if any(value.aval.weak_type for value in (*self.shown, *last)):
            raise MismatchError("its state is made of Python numbers. Give it a dtype")

    def _nodes(self, values: set[Value]) -> list[Node]:
        made = values & self.varying
        return [node for node in self._body.nodes if not made.isdisjoint(node.outputs)]

    def _find_cell(self, updates: Mapping[Value, Value]) -> tuple[cells.Match, int]:
        shapes, failures = {each.shape for each in updates}, []
        if min(shapes)[-1] == 1:
            failures.append(MismatchError("its state has just one unit"))
        for axis, size in reversed(list(enumerate(min(shapes)))):
            if size > 1 and len(shapes) == 1:
                pairs = [
                    (Entries.whole(a, axis), Entries.whole(b, axis)) for a, b in updates.items()
                ]
                try:
                    return cells.match(self._reader, pairs), axis
                except MismatchError as failure:
                    failures.append(failure)
        raise next(iter(failures), MismatchError("its state is not one or two vectors of one size"))

    def _reading_state(self, node: Node) -> Node:
        inputs = [self._operand(value, node, index) for index, value in enumerate(node.inputs)]
        return dataclasses.replace(node, inputs=inputs)

    def _operand(self, value: Value, reader: Node | None = None, index: int = 0) -> Value:
        """What stands for a value after the cell. Of the cell's own, only the state is kept."""
        if value not in self._inside:
            return value
        for axis in range(len(value.shape)):
            entries = Entries.whole(value, axis)
            for number, part in enumerate(self.match.parts):
                if entries.shape == part.old.shape and (
                    (is_old := self._holds(entries, Formula.of(part.old)))
                    or self._holds(entries, part.new)
                    or (self._holds(entries, part.unmasked) and self._masks(reader, index, entries))
                ):
                    self.shown[fresh := Value(value.aval)] = _Shown(number, is_old, axis)
                    return fresh
        raise MismatchError(
            "more than its state is read from the cell, as in a gradient. If this is one, "
            "differentiate the accelerated model"
        )

    def _holds(self, entries: Entries, formula: Formula) -> bool:
        try:
            return self._reader.formula(entries) == formula
        except MismatchError:
            return False

    def _masks(self, node: Node | None, index: int, entries: Entries) -> bool:
        """Whether a node takes its operand only at the steps that are not masked."""
        if node is None or node.name != "select_n" or index not in (1, 2):
            return False
        return self.match.parts[0].valid == (self._reader.flags(node, entries), index == 2)


def _ancestors(
    ends: Iterable[Value], updates: Mapping[Value, Value], stop: Container[Value] = ()
) -> set[Value]:
    """Some values and all that they are made from, through the `updates` of carries too."""
    found, pending = set(), list(ends)
    for value in pending:
        if value not in found and value not in stop:
            found.add(value)
            pending += value.producer.inputs if value.producer else [updates.get(value, value)]
    return found
