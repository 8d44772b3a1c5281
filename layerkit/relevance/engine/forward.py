"""Computes a graph, and keeps every value for the way back."""

import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.relevance.engine import kernels
from layerkit.relevance.engine.graph import Graph, Node, Value, scan_parts

Array = jax.Array


class Settings(NamedTuple):
    """What holds for a whole explanation.

    Attributes:
      dtype: the type of the relevance.
      exact: the results of the convolutions that must keep zeros and ties as they are.
      stabilizer: the `ε` of sums, means and attention.
    """

    dtype: np.dtype
    exact: Container[Value]
    stabilizer: float


@dataclasses.dataclass
class Values:
    """The arrays of one run of a graph, and for each scan the carries that each step began with."""

    settings: Settings
    arrays: dict[Value, Any]
    carries: dict[Node, list[Array]] = dataclasses.field(default_factory=dict)

    @property
    def dtype(self) -> np.dtype:
        return self.settings.dtype

    def __getitem__(self, value: Value) -> Any:
        return self.arrays[value] if value.constant is None else value.constant

    def widened(self, value: Value) -> Array:
        return jnp.asarray(self[value]).astype(self.dtype)

    def zeros(self, value: Value) -> Array:
        return jnp.zeros_like(self[value], self.dtype)


def evaluate(graph: Graph, inputs: Sequence[Array], settings: Settings) -> Values:
    values = Values(settings, dict(zip(graph.inputs, inputs, strict=True)))
    for node in graph.nodes:
        arrays = [values[value] for value in node.inputs]
        if node.name == "scan":
            results, values.carries[node] = _scan(node, arrays, settings)
        elif node.name == "cond" and "branches_platforms" not in node.params:
            branches = [functools.partial(_branch, body, settings) for body in node.bodies]
            results = jax.lax.switch(arrays[0], branches, *arrays[1:])
        else:
            results = kernels.run(node, arrays, exact=node.output in settings.exact)
        values.arrays.update(zip(node.outputs, results, strict=True))
    return values


def _branch(body: Graph, settings: Settings, *operands: Array) -> list[Array]:
    values = evaluate(body, operands, settings)
    return [values[value] for value in body.outputs]


def _scan(node: Node, arrays: list[Array], settings: Settings) -> tuple[list[Array], list[Array]]:
    (body,) = node.bodies
    constants, initial, sequences = scan_parts(node, arrays)

    def step(carries: list[Array], slices: list[Array]) -> Any:
        values = evaluate(body, constants + carries + slices, settings)
        outputs = [values[value] for value in body.outputs]
        return outputs[: len(carries)], (outputs[len(carries) :], carries)

    final, (stacked, history) = jax.lax.scan(
        step, initial, sequences, node.params["length"], node.params["reverse"]
    )
    return final + stacked, history
