"""The words in which patterns are written: searches, steps through views, and small formulas."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from layerkit._graph import numbers, operations
from layerkit._graph.graph import SEARCH_LIMIT, Node, Value
from layerkit._graph.operations import COPIES, VIEWS

T = TypeVar("T")
# From each value that is read just once, to the equation that reads it.
Consumers = Mapping[Value, Node]
Readers = Mapping[Value, Sequence[Node]]

_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
POWERS = frozenset({*_EXPONENTS, "pow", "integer_pow"})


class MismatchError(Exception):
    """Something looks like a layer, but must run as it is written. The message says why."""


def search(start: T, neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """`start` and what can be reached from it, the nearest first, up to the limit."""
    found = [start]
    for each in found:
        if len(found) <= SEARCH_LIMIT:
            found += [other for other in dict.fromkeys(neighbours(each)) if other not in found]
    return found


def history(value: Value, through: Callable[[Node], Any]) -> list[Value]:
    """A value, and those that it is made from by equations that pass the test."""
    return search(value, lambda v: v.producer.inputs if v.producer and through(v.producer) else ())


def followers(first: Node, readers: Readers, through: Collection[Any]) -> list[Node]:
    """An equation, and those that read its results, also after the named operations."""
    return search(
        first, lambda n: [r for v in n.outputs if n.name in through for r in readers.get(v, ())]
    )


def following(
    value: Value, consumers: Consumers, through: Callable[[Node], Any]
) -> tuple[list[Node], Node | None]:
    """Steps on from reader to sole reader. Returns those that pass the test, and the next one."""
    steps = []
    while (node := consumers.get(value)) and through(node):
        steps.append(node)
        value = node.output
    return steps, node


def preceding(value: Value, through: Callable[[Node], Any]) -> tuple[Value, list[Node]]:
    """Steps back by first operands. Returns where that ends, and the way from there."""
    steps = []
    while (node := value.producer) and through(node):
        steps.append(node)
        value = node.inputs[0]
    return value, steps[::-1]


def viewed(value: Value) -> Value:
    """What a value is a view of."""
    return preceding(value, lambda node: node.name in VIEWS)[0]


def source(value: Value, through: Collection[Any] = COPIES) -> Value:
    """Steps back through the named operations, while just one of their operands is data."""
    while value.producer and value.producer.name in through:
        if len(sources := operations.signals(value.producer)) != 1:
            break
        value = sources[0]
    return value


def number(value: Value) -> float | None:
    """The one number that a value is a view of."""
    return numbers.literal(viewed(value))


def exponent(node: Node) -> float | None:
    """The number that it raises its first operand to, if it does."""
    if node.name == "integer_pow":
        return node.params["y"]
    return number(node.inputs[1]) if node.name == "pow" else _EXPONENTS.get(node.name)


def is_root(node: Node) -> bool:
    return exponent(node) in (0.5, -0.5)


def is_square(node: Node) -> bool:
    """The factors may be copies of one value, and so differ in their derivatives."""
    if node.name == "dot_general":
        (contracted, other), (batch, _) = node.params["dimension_numbers"]
        if contracted != other or len(contracted) + len(batch) != len(node.inputs[0].shape):
            return False
    elif node.name != "mul":
        return exponent(node) == 2
    return source(node.inputs[0]) is source(node.inputs[1])


def is_scaling(node: Node) -> bool:
    """Whether it multiplies or divides by a constant."""
    if node.name == "div":
        return not node.inputs[1].dependent
    return node.name == "mul" and len(node.dependents) == 1
