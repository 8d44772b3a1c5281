"""Says which operands of a product or a quotient of two tensors get its relevance."""

from typing import NamedTuple

from layerkit._graph.graph import Node, Value
from layerkit.relevance.engine import errors, normalizers
from layerkit.relevance.engine.facts import GATES


class Signals(NamedTuple):
    """The operands that do not count as constants, and what the account calls the product."""

    kind: str
    values: list[Value]


def signals(node: Node) -> Signals:
    left, right = node.inputs
    if right.facts.role == "deviation" and left.facts.role != "deviation":
        return Signals("norm", [left])
    if divisor := normalizers.normalizer(node):
        kind = "norm" if divisor.facts.role == "deviation" else "normalize"
        return Signals(kind, [left if divisor is right else right])
    if node.name == "div":
        raise errors.no_rule(node, "a division of two tensors whose divisor is no normaliser")
    for kind, fixed in (("norm", ("deviation",)), ("gate", GATES)):
        others = [value for value in node.inputs if value.facts.role not in fixed]
        if len(others) == 1:
            return Signals(kind, others)
    return Signals("product", [left, right])
