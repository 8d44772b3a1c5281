"""What the equations behind a scale say about it, and so what it may be folded with."""

from collections.abc import Iterator

from layerkit._graph import numbers, operations, patterns
from layerkit._graph.graph import Node, Value

# A norm's gain is made from its variance in fewer equations than this.
_MOST_EQUATIONS = 24
# A factor of up to this size moves a gain by little, beside the range of float32.
_MODEST = 2**10


def has_root(factor: Value) -> bool:
    """Whether it is made from a square root, as a norm's gain is from a variance."""
    return any(map(patterns.is_root, _history(factor)))


def keeps_range(factor: Value) -> bool:
    """Whether it is a modest number, or made from a statistic, by which a norm scales to size."""
    sources = (factor, *(operand for node in _history(factor) for operand in node.inputs))
    is_statistic = has_root(factor) or any(value.made_by("reduce_sum") for value in sources)
    return is_statistic or 1 / _MODEST <= abs(numbers.literal(factor) or 0) <= _MODEST


def is_bounded(factor: Value, *, divides: bool) -> bool:
    """Whether finite weights make it finite: it divides by nothing that might be zero."""
    if divides:
        return _is_guarded(factor)
    return all(
        _is_guarded(node.inputs[node.name == "div"])
        for node in _history(factor)
        if node.name == "div" or (patterns.exponent(node) or 0) < 0
    )


def _is_guarded(divisor: Value) -> bool:
    """Whether it is a number other than zero, or has an `ε` added, perhaps under a root."""
    divisor = patterns.viewed(divisor)
    if node := divisor.made_by("add", "max"):
        return any((numbers.literal(patterns.viewed(term)) or 0) > 0 for term in node.inputs)
    if divisor.producer and patterns.is_root(divisor.producer):
        return _is_guarded(divisor.producer.inputs[0])
    return bool(numbers.literal(divisor))


def _history(factor: Value) -> Iterator[Node]:
    """The entrywise equations and views that lead to it, as far back as a root."""
    values = [factor]
    for value in values:
        if node := value.made_by(*operations.ELEMENTWISE, *patterns.VIEWS):
            yield node
            if len(values) < _MOST_EQUATIONS and not patterns.is_root(node):
                values += [operand for operand in node.inputs if operand not in values]
