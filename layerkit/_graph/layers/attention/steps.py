"""Reads attention backwards, from its product with the values to that of the queries and keys."""

import dataclasses
import math
from typing import Literal, NamedTuple

import numpy as np

from layerkit._graph import matching, numbers, operations
from layerkit._graph.axes import varying_axes
from layerkit._graph.graph import SEARCH_LIMIT, Node, Value
from layerkit._graph.layers.attention import masks
from layerkit._graph.layers.attention.masks import Condition, Seen
from layerkit._graph.matching import Consumers, MismatchError


class Step(NamedTuple):
    """One thing that happens between the two products. Its `node` has the scores' shape then.

    Attributes:
      number: a mask's fill, the softmax's axis, or the factor of a `"scale"` or an `"add"`.
      operand: a bias, or a factor that is not a number. A `"divide"` divides by it.
    """

    kind: Literal["move", "scale", "divide", "add", "mask", "softmax"]
    node: Node
    number: float = 1.0
    operand: Value | None = None
    conditions: tuple[Condition, ...] = ()


@dataclasses.dataclass(frozen=True)
class Attention:
    scores: Node
    steps: tuple[Step, ...]
    product: Node
    # Which operand of the last product the weights are.
    side: int

    @property
    def operands(self) -> list[Value]:
        seen = (each for s in self.steps for c in s.conditions for each in c.operands)
        return [*(s.operand for s in self.steps if s.operand), *(v for e in seen for v in e.inputs)]

    @property
    def inputs(self) -> list[Value]:
        values = self.product.inputs[1 - self.side]
        return list(dict.fromkeys([*self.scores.inputs, values, *self.operands]))


def read(product: Node, side: int, consumers: Consumers) -> Attention:
    """Raises `MismatchError` for what the kernel does not compute."""
    if any(value.dtype != np.float32 for value in (*product.inputs, product.output)):
        raise MismatchError(f"its type is {product.inputs[side].dtype}")
    value, later = product.inputs[side], list[Step]()
    while not (softmax := _softmax(value)):
        if not (step := _of_weights(value)) or len(later) > SEARCH_LIMIT:
            raise MismatchError("its weights are more than a softmax with masks or dropout")
        value, later = step[0], [*step[1], *later]
    if any(step.node.output not in consumers for step in (softmax[1], *later)):
        raise MismatchError("something else reads its weights")
    if not (earlier := _of_scores(softmax[0], SEARCH_LIMIT // 2)):
        raise MismatchError("its scores are more than a product with scales, biases and masks")
    found = Attention(earlier[0], (*earlier[1], softmax[1], *later), product, side)
    if any(value.dtype != np.float32 for value in found.scores.inputs):
        raise MismatchError(f"its type is {found.scores.inputs[0].dtype}")
    if not all(all(value.shape) for value in found.inputs):
        raise MismatchError("it is empty")
    for operand in found.operands:
        if found.scores.output in matching.history(operand, lambda n: n is not found.scores):
            raise MismatchError("a mask or a bias is made from its scores")
    return found


def _is_move(node: Node) -> bool:
    is_copy = node.name in ("copy", "convert_element_type") and node.inputs[0].dtype == np.float32
    return is_copy or operations.is_layout(node)


def _mask(node: Node) -> tuple[Value, Step] | None:
    """`where(mask, x, number)` or `where(mask, number, x)`."""
    if node.name != "select_n" or len(node.inputs) != 3 or node.inputs[0].dtype != bool:
        return None
    for data in (2, 1):
        if (fill := numbers.literal(node.inputs[3 - data])) is not None and fill < math.inf:
            found = masks.conditions(Seen(node.inputs[0]), negated=data == 1)
            return node.inputs[data], Step("mask", node, fill, conditions=tuple(found))
    return None


def _full_operands(node: Node) -> list[tuple[Value, Value]]:
    """Each operand that may be the scores, with the other."""
    pairs = [node.inputs, node.inputs[::-1]][: 1 if node.name == "div" else 2]
    return [(x, other) for x, other in pairs if x.shape == node.output.shape]


def _of_weights(value: Value) -> tuple[Value, list[Step]] | None:
    """One equation back: a move, a mask, a number, or a product with dropout's flags."""
    if (node := value.producer) is None:
        return None
    if _is_move(node):
        return node.inputs[0], [Step("move", node)]
    if (masked := _mask(node)) and masked[1].number == 0:
        return masked[0], [masked[1]]
    for x, other in _full_operands(node) if node.name in ("mul", "div") else ():
        if number := numbers.literal(other):
            return x, [Step("scale", node, number if node.name == "mul" else 1 / number)]
        if node.name == "mul" and (flags := _scaled_flags(Seen(other))):
            kept = Step("mask", node, 0.0, conditions=tuple(masks.conditions(flags[0])))
            return x, [kept, Step("scale", node, flags[1])]
    return None


def _scaled_flags(seen: Seen) -> tuple[Seen, float] | None:
    if masks.is_flags(seen.value):
        return seen, 1.0
    node = seen.value.made_by("mul", "div", "broadcast_in_dim")
    number = node and (1 if node.name == "broadcast_in_dim" else numbers.literal(node.inputs[1]))
    if node and number and (found := _scaled_flags(seen.behind(node))):
        return found[0], found[1] / number if node.name == "div" else found[1] * number
    return None


def _softmax(value: Value) -> tuple[Value, Step] | None:
    """`exp(z − max) / Σ exp(z − max)`. No shift of a row changes its value or its derivatives."""
    node = value.made_by("div", "mul")
    for top, bottom in _full_operands(node) if node else ():
        assert node
        if node.name == "mul":
            inverse = _unspread(bottom).made_by("div", "integer_pow")
            is_inverse = inverse and (
                matching.exponent(inverse) == -1
                or (inverse.name == "div" and numbers.literal(inverse.inputs[0]) == 1)
            )
            if not (inverse and is_inverse):
                continue
            bottom = inverse.inputs[-1]
        power, kept = top.made_by("exp"), _unspread(bottom)
        total = matching.preceding(kept, operations.is_reshape)[0].made_by("reduce_sum")
        if not (power and total and len(total.params["axes"]) == 1):
            continue
        axis, z = int(total.params["axes"][0]), power.inputs[0]
        if kept.shape != tuple(1 if a == axis else n for a, n in enumerate(top.shape)):
            continue
        if (shift := z.made_by("sub")) and axis not in varying_axes(shift.inputs[1]):
            z = shift.inputs[0]
        if total.inputs[0] is top or _hides_only_zeros(total.inputs[0], top, z):
            return z, Step("softmax", node, axis)
    return None


def _unspread(value: Value) -> Value:
    def keeps_axes(node: Node) -> bool:
        return node.name == "broadcast_in_dim" and len(node.inputs[0].shape) == len(value.shape)

    return matching.preceding(value, keeps_axes)[0]


def _hides_only_zeros(summed: Value, powers: Value, logits: Value) -> bool:
    """With `where=`, the sum leaves out the entries whose logit is −∞."""
    first, second = (value.producer and _mask(value.producer) for value in (logits, summed))
    if not (first and second and second[0] is powers):
        return False

    def described(step: Step) -> list[object]:
        """A mask is broadcast anew for each use, which gives other equations of the same effect."""
        return [
            (each.negated, seen.value, [(n.name, n.params) for n in seen.path])
            for each in step.conditions
            for seen in each.operands
        ]

    fills = first[1].number, second[1].number
    return fills == (-math.inf, 0) and described(first[1]) == described(second[1])


def _of_scores(value: Value, depth: int) -> tuple[Node, list[Step]] | None:
    """The product that it is made from, and the steps from there."""
    if (node := value.producer) is None or not depth or value.dtype != np.float32:
        return None
    if node.name == "dot_general":
        return node, []
    ways: list[tuple[Value, Step]] = []
    if _is_move(node):
        ways = [(node.inputs[0], Step("move", node))]
    elif masked := _mask(node):
        ways = [masked]
    elif node.name in ("add", "sub"):
        pairs = [p for p in _full_operands(node) if node.name == "add" or p[0] is node.inputs[0]]
        ways = [(x, Step("add", node, 1 if node.name == "add" else -1, b)) for x, b in pairs]
    elif node.name in ("mul", "div"):
        for x, other in _full_operands(node):
            if 0 < (number := numbers.literal(other) or 0) < math.inf:
                ways += [(x, Step("scale", node, number if node.name == "mul" else 1 / number))]
            else:
                ways += [(x, Step("scale" if node.name == "mul" else "divide", node, 1, other))]
    for x, step in ways:
        if found := _of_scores(x, depth - 1):
            return found[0], [*found[1], step]
    return None
