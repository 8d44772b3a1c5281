"""Takes a mask apart into the conditions that must all hold, each as small as it was written.

A padding mask is then a row of booleans, and a causal mask two rows of positions. Joined, they
would take as many entries as the scores do.
"""

import dataclasses
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from layerkit._graph import numbers, operations
from layerkit._graph.axes import moved
from layerkit._graph.graph import SEARCH_LIMIT, Node, Value
from layerkit._graph.views import View

# For `a ≥ b`, `a > b` and their like: whether the second is to be the greater, and strictly so.
_ORDERS = {"ge": (False, False), "gt": (False, True), "le": (True, False), "lt": (True, True)}


@dataclasses.dataclass(frozen=True)
class Seen:
    """A value, and the equations after it that broadcast or move its entries."""

    value: Value
    path: tuple[Node, ...] = ()

    def behind(self, node: Node, operand: int = 0) -> "Seen":
        return Seen(node.inputs[operand], (node, *self.path))

    @property
    def inputs(self) -> list[Value]:
        return [] if self._iota() else [self.value]

    def _iota(self) -> tuple[int, int] | None:
        """The axis and the first number, if it counts along an axis."""
        value, first = self.value, 0.0
        if node := value.made_by("add"):
            first, value = numbers.literal(node.inputs[1]), node.inputs[0]  # type: ignore[assignment]
        node = value.made_by("iota")
        if (
            node is None
            or first is None
            or value.aval != self.value.aval
            or value.dtype != np.int32
        ):
            return None
        return node.params["dimension"], int(first)

    def view(self, views: Mapping[Value, View]) -> View:
        if iota := self._iota():
            counted = jnp.arange(self.value.shape[iota[0]], dtype=np.int32) + iota[1]
            view = View.of(counted).broadcast(self.value.shape, iota[:1])
        else:
            view = views[self.value]
        for node in self.path:
            if node.name == "broadcast_in_dim":
                places = list(map(int, node.params["broadcast_dimensions"]))
                view = view.broadcast(node.output.shape, places)
            elif operations.is_layout(node):
                view = moved(view, [node])
            else:
                view = view.broadcast(node.output.shape)
        return view


@dataclasses.dataclass(frozen=True)
class Condition:
    """With one operand, that it is true. With two integers, that the first is at least the second.

    If it is `negated`, the opposite holds.
    """

    operands: tuple[Seen, ...]
    negated: bool


def conditions(mask: Seen, negated: bool = False) -> Iterator[Condition]:
    """Those under which booleans are true, or if `negated` false. Numbers must be 0 or 1."""
    node = mask.value.producer if len(mask.path) < SEARCH_LIMIT else None
    name = node.name if node else None
    if (number := numbers.literal(mask.value)) is not None and bool(number) != negated:
        return
    if node is None:
        yield Condition((mask,), negated)
    elif name == "broadcast_in_dim" or operations.is_layout(node) or _is_cast_of_flags(node):
        yield from conditions(mask.behind(node), negated)
    elif name == "not":
        yield from conditions(mask.behind(node), not negated)
    elif name in (("or",) if negated else ("and", "mul")):
        for operand in (0, 1):
            yield from conditions(mask.behind(node, operand), negated)
    elif (
        name == "select_n"
        and len(node.inputs) == 3
        and not negated
        and numbers.literal(node.inputs[1]) == 0
    ):
        for operand in (0, 2):
            yield from conditions(mask.behind(node, operand))
    elif (
        name in ("ne", "eq", "gt")
        and numbers.literal(node.inputs[1]) == 0
        and is_flags(node.inputs[0])
    ):
        yield from conditions(mask.behind(node), negated != (name == "eq"))
    elif name in _ORDERS and node.inputs[0].dtype == np.int32:
        swaps, is_strict = _ORDERS[name]
        # a > b is the opposite of b ≥ a.
        order = (1, 0) if swaps != is_strict else (0, 1)
        yield Condition(
            tuple(_unbroadcast(mask.behind(node, i)) for i in order), negated != is_strict
        )
    elif name == ("ne" if negated else "eq") and node.inputs[0].dtype == np.int32:
        for order in ((0, 1), (1, 0)):
            yield Condition(tuple(_unbroadcast(mask.behind(node, i)) for i in order), False)
    else:
        yield Condition((mask,), negated)


def is_flags(value: Value, depth: int = SEARCH_LIMIT) -> bool:
    """Whether its entries are booleans, or numbers that are all 0 or 1."""
    if value.dtype == bool or numbers.literal(value) in (0, 1):
        return True
    if (node := value.producer) is None or not depth:
        return False
    keeps = node.name in ("broadcast_in_dim", "convert_element_type", "mul", "select_n")
    return (keeps or operations.is_layout(node)) and all(
        is_flags(operand, depth // len(node.inputs) - 1 if depth > 2 else 0)
        for operand in node.inputs
    )


def _is_cast_of_flags(node: Node) -> bool:
    return node.name == "convert_element_type" and is_flags(node.inputs[0])


def _unbroadcast(seen: Seen) -> Seen:
    while (node := seen.value.producer) and node.name == "broadcast_in_dim":
        seen = seen.behind(node)
    return seen
