"""Finds a similarity to a prototype, and gives its relevance to the features that match.

A distance is a sum of mismatches, so sharing it by contribution would credit a high similarity to
the one feature that does not match. Instead each feature gets what it changes, against an input of
zero: `p² − (h − p)²`, for a squared distance. Each later function rescales those shares to its own
change (Shrikumar et al. 2017), and the similarity of an input of zero is absorbed, as a bias is.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import matching, numbers, operations
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.matching import source
from layerkit._graph.operations import (
    BILINEAR,
    ELEMENTWISE,
    ENTRY_BY_ENTRY,
    MOVES,
    SELECTIONS,
    SUMS,
    VIEWS,
)
from layerkit.relevance.engine.forward import Values
from layerkit.relevance.engine.treatments import as_function
from layerkit.relevance.shares import stabilized_ratio

Array = jax.Array

# A small difference, and a large one of either sign. Functions are told by what they make of these.
_DIFFERENCES = np.array([1e-3, 1e3, -1e3])


class DistanceTerm(NamedTuple):
    """How a value follows from some features, on the way to a distance or from one.

    Attributes:
      base: the earliest value that it is an elementwise function of, or else the value itself.
      probe: what it is for each of `_DIFFERENCES`.
      summed: the features have been summed.
      has_prototype: a constant has been subtracted from them.
    """

    features: Value
    base: Value
    probe: np.ndarray
    summed: bool = False
    has_prototype: bool = True

    @property
    def is_size(self) -> bool:
        """It grows with a difference of either sign, as a square does, or minus a square."""
        near, far, opposite = self.probe
        return bool(np.isclose(far, opposite, rtol=1e-6) and abs(far) > abs(near))

    @property
    def is_similarity(self) -> bool:
        """A value that rises with the distance is an error, and the mismatches do explain that."""
        return self.summed and self.has_prototype and bool(self.probe[0] > self.probe[1])


class Similarities(NamedTuple):
    """The similarities that the rest of a graph reads, and the terms that lead to them."""

    ends: set[Value]
    terms: dict[Value, DistanceTerm]


def similarities(graph: Graph) -> Similarities:
    found: dict[Value, DistanceTerm] = {}
    read = set(graph.outputs)
    for node in graph.nodes:
        data = [value for value in operations.data(node) if value.dependent]
        if data and all(value.has_type(jnp.floating) for value in (*data, node.output)):
            later = _later(node, data, found)
            is_distance = later and later.has_prototype and (later.summed or later.is_size)
            if term := later if is_distance else _first(node) or later:
                found[node.output] = term
        if data and node.output.dependent and node.output not in found:
            # A norm's factor falls with a distance too, but it counts as a constant.
            is_product = node.name == "mul"
            read.update(v for v in data if not (is_product and v.facts.role == "deviation"))
    return Similarities({v for v in read if v in found and found[v].is_similarity}, found)


def _first(node: Node) -> DistanceTerm | None:
    """The subtraction of a prototype, or the square that an expanded distance begins with."""
    subtracts = node.name == "sub" and any(v.facts.stored for v in node.inputs if not v.dependent)
    if not (subtracts or matching.is_square(node)):
        return None
    features = source(node.dependents[0], VIEWS)
    if subtracts:
        return DistanceTerm(features, node.output, _DIFFERENCES)
    return DistanceTerm(features, node.output, _DIFFERENCES**2, node.name == "dot_general", False)


def _later(
    node: Node, data: list[Value], found: Mapping[Value, DistanceTerm]
) -> DistanceTerm | None:
    known = [found[value] for value in data if value in found]
    if not known or any(term.features is not known[0].features for term in known):
        return None
    term = known[0]
    if len(known) < len(data):
        return _expanded(node, term, found)
    is_mask = node.name == "select_n" and not _probe(node.inputs[0], found).shape
    if node.name in ELEMENTWISE and not is_mask and all(t.base is term.base for t in known):
        probe = _probe(node.output, found)
        return term._replace(probe=probe) if probe.shape else None
    moved = term._replace(base=node.output)
    if node.name in MOVES or node.name in SELECTIONS:
        return moved
    if node.name == "dot_general" and matching.is_square(node):
        squared = moved._replace(probe=term.probe**2, summed=True)
        return squared if squared.is_size else None
    if len(data) > 1 or term.is_similarity:
        return None
    if node.name in BILINEAR and term.has_prototype:
        # A difference may be whitened, as in a Mahalanobis distance.
        return moved if node.name == "dot_general" and term.probe[1] == -term.probe[2] else None
    is_sum = node.name in SUMS or (node.name in BILINEAR and not term.summed)
    return moved._replace(summed=True) if is_sum and term.is_size else None


def _expanded(
    node: Node, term: DistanceTerm, found: Mapping[Value, DistanceTerm]
) -> DistanceTerm | None:
    """Matches the step in `‖h‖² − 2·h·p + ‖p‖²` that joins the first two terms."""
    if node.name not in ("add", "sub") or not term.summed or term.has_prototype:
        return None
    (other,) = (value for value in node.inputs if value not in found)
    while (step := other.producer) and len(step.dependents) == 1:
        if not (step.name in {*VIEWS, *BILINEAR, "add", "sub", "neg"} or matching.is_scaling(step)):
            break
        other = step.dependents[0]
        if other is term.features:
            sign = -1 if node.name == "sub" and node.inputs[1] in found else 1
            return DistanceTerm(term.features, node.output, sign * term.probe, summed=True)
    return None


def _probe(value: Value, found: Mapping[Value, DistanceTerm]) -> np.ndarray:
    """A parameter has no known value. It counts as one, since a width or a scale is positive."""
    near = matching.history(value, lambda n: n.name in ENTRY_BY_ENTRY and n.output not in found)

    @functools.cache
    def probe(value: Value) -> np.ndarray:
        node = value.producer if value in near else None
        if value in found:
            return found[value].probe
        if value.shape and value.constant is not None and not isinstance(value.constant, jax.Array):
            return np.asarray(-1.0 if np.all(np.asarray(value.constant) < 0) else 1.0)
        if node and node.name in VIEWS:
            return probe(node.inputs[0])
        operands = node.inputs if node and node.name in ELEMENTWISE else []
        result = numbers.entrywise(value, {each: probe(each) for each in operands})
        return np.ones(()) if result is None else result

    return probe(value)


def share(
    found: Mapping[Value, DistanceTerm],
    similarity: Value,
    values: Values,
    relevance: Sequence[Array],
) -> list[Array]:
    features = found[similarity].features

    def own_step(value: Value) -> tuple[Node, list[Value], list[Array]]:
        assert value.producer
        data = operations.signals(value.producer)
        return value.producer, data, [values.widened(each) for each in data]

    @functools.cache
    def at_zero(value: Value) -> Array:
        if value is features:
            return values.zeros(value)
        if value in found and (base := found[value].base) is not value:
            return entry_at_zero(value, base).astype(values.dtype)
        node, data, arrays = own_step(value)
        function, operands = as_function([node], data, [value], values), list(map(at_zero, data))
        if node.name in SELECTIONS:
            # The entry that won is compared with itself, whichever would win at zero.
            return jax.jvp(function, arrays, operands)[1][0]
        return function(*operands)[0]

    @functools.cache
    def entry_at_zero(value: Value, base: Value) -> Array:
        """Comparisons are made again too, since `where(d > 0, d, -d)` is one function."""
        if value is base:
            return at_zero(base).astype(base.dtype)
        node = value.made_by(*ELEMENTWISE)
        return (
            node.bind([entry_at_zero(v, base) for v in node.inputs])[0] if node else values[value]
        )

    def change(x: Array, value: Value) -> Array:
        """Linear in `x`, and `value − at_zero(value)` where `x` is the features."""
        if value is features:
            return x
        if (base := found[value].base if value in found else value) is not value:
            rise, run = (values.widened(each) - at_zero(each) for each in (value, base))
            return stabilized_ratio(jnp.where(jnp.isfinite(rise), rise, 0), run, 0) * change(
                x, base
            )
        node, data, arrays = own_step(value)
        if matching.is_square(node):
            # `d·d − d₀·d₀ = (d + d₀)·(d − d₀)`: the slope halfway is that of the whole change.
            arrays = [(array + at_zero(each)) / 2 for array, each in zip(arrays, data, strict=True)]
        function = as_function([node], data, [value], values)
        return jax.jvp(function, arrays, [change(x, each) for each in data])[1][0]

    x = values.widened(features)
    ratio = stabilized_ratio(relevance[0], values.widened(similarity), values.settings.stabilizer)
    return [x * jax.vjp(lambda x: change(x, similarity), x)[1](ratio)[0]]
