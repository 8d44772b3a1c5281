"""Cuts a run of elementwise equations into activations, and the shifts that lie between them."""

from typing import Literal, NamedTuple

import jax.numpy as jnp

from layerkit._graph import matching, operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.layers import activation
from layerkit._graph.operations import COPIES
from layerkit.relevance.engine import roles


class Link(NamedTuple):
    """How a value follows from `source`, the nearest tensor that it is a function of."""

    source: Value
    kind: Literal["copy", "scale", "shift", "activation"]
    depth: int


class ScaleAndShift(NamedTuple):
    """A constant scale and shift of `source`."""

    source: Value
    nodes: tuple[Node, ...]


class Functions:
    """The elementwise functions of one tensor in a graph, whose equations are added in order."""

    def __init__(self) -> None:
        self._links: dict[Value, Link] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._links

    def add(self, node: Node) -> None:
        if roles.adds_position_embedding(node) or roles.looked_up_tokens(node):
            return
        if any(value.has_type(jnp.complexfloating) for value in (*node.inputs, node.output)):
            return
        operands = [value for value in operations.data(node) if value.dependent]
        if node.name == "select_n":
            # A `where` on any other condition chooses between data and a constant.
            if node.inputs[0] not in self and not node.inputs[0].dependent:
                return
            operands = []
        operands = operands or [v for v in node.inputs if v.dependent or v in self]
        source = operands[0] if operands else None
        for other in operands[1:]:
            source = source and self._common_source(source, other)
        if source is None:
            return
        kind = _kind(node) if len(operands) == 1 and source.dependent else "activation"
        # `hard_sigmoid` begins with a shift, and a sigmoid made from `tanh` ends with one.
        match = node.output.facts.role == "gate" and activation.curve(node.output)
        if match and self._common_source(source, match.argument) is match.argument:
            source, kind = match.argument, "activation"
        self._links[node.output] = Link(source, kind, self._depth(source) + 1)

    def shift(self, value: Value, *, before_activation: bool = False) -> ScaleAndShift | None:
        """The scale and shift that end at `value`, if the shift counts as a bias.

        It does not where it normalises the model's input. Nor does a plain number between two
        parts of an activation, as in `log(1 + exp(x))`.
        """
        affine = self._affine(value)
        shifts = [node for node in affine.nodes if self._links[node.output].kind == "shift"]
        if before_activation and affine.source in self:
            shifts = [n for n in shifts if any(v.facts.stored for v in n.inputs)]
        is_bias = shifts and value.has_type(jnp.floating) and not affine.source.facts.unmixed
        return affine if is_bias else None

    def activation(self, value: Value) -> tuple[Value, str | None]:
        """Where the function that ends at `value` begins, and the simplest name for it."""
        affine = self._affine(value)
        name = None if all(node.name in COPIES for node in affine.nodes) else "affine"
        source = affine.source
        while link := self._links.get(source):
            name = "activation"
            if link.source.dependent and self.shift(link.source, before_activation=True):
                return link.source, name
            source = self._affine(link.source).source
        return source, name

    def _affine(self, value: Value) -> ScaleAndShift:
        nodes = []
        while (link := self._links.get(value)) and link.kind != "activation":
            assert value.producer
            nodes.append(value.producer)
            value = link.source
        return ScaleAndShift(value, tuple(nodes[::-1]))

    def _depth(self, value: Value) -> int:
        return self._links[value].depth if value in self else 0

    def _common_source(self, first: Value, second: Value) -> Value | None:
        while first is not second:
            first, second = sorted((first, second), key=self._depth)
            if second not in self:
                return None
            second = self._links[second].source
        return first


def _kind(node: Node) -> Literal["copy", "scale", "shift", "activation"]:
    if node.name in COPIES:
        return "copy"
    if node.name in ("add", "sub"):
        return "shift"
    return "scale" if node.name == "neg" or matching.is_scaling(node) else "activation"
