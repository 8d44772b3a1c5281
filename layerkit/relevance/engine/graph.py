"""A model as one flat list of equations, in which each value knows its producer."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Role = Literal["square", "variance", "deviation", "gate", "softmax", "rate"]


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a value without computing it.

    Attributes:
      dependent: it depends on `x`, and so can hold relevance. A comparison never does.
      unmixed: it is still the model's input: moved, resampled or rescaled, but not summed.
      weighted: a weighted layer lies between `x` and it.
      nonnegative: no entry is negative.
      role: what it is to a product that takes it as a factor. A rate is a multiple of a softplus,
        whose exponential is a gate.
      stored: it is made from stored arrays, such as parameters.
      positional: it is made from `iota`.
      path: the path in the model of the array that it is made from.
      random: the equation that drew random bits for it.
      training: an equation behind it that shows the model to be in training mode.
    """

    dependent: bool = False
    unmixed: bool = False
    weighted: bool = False
    nonnegative: bool = False
    role: Role | None = None
    stored: bool = False
    positional: bool = False
    path: str | None = None
    random: "Node | None" = None
    training: "Node | None" = None


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in a graph. `constant` holds it, if no equation or graph input does."""

    aval: Any
    producer: "Node | None" = None
    constant: Any = None
    facts: Facts = Facts()

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def dependent(self) -> bool:
        return self.facts.dependent

    def has_type(self, kind: Any) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.dtype, kind)

    def made_by(self, *names: str) -> "Node | None":
        """The producer, if it is one of these operations."""
        return self.producer if self.producer and self.producer.name in names else None


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An equation in a graph.

    Attributes:
      name: the operation, which is the primitive's name unless the engine knows better.
      equations: the jaxpr's equation, then those of the calls around it, from the inside out.
      bodies: the graphs of a `scan`'s body or of a `cond`'s branches.
    """

    name: str
    primitive: Any
    params: dict[str, Any]
    inputs: list[Value]
    equations: tuple[Any, ...]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    bodies: list["Graph"] = dataclasses.field(default_factory=list)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def dependents(self) -> list[Value]:
        return [value for value in self.inputs if value.dependent]

    def add_output(self, aval: Any) -> Value:
        self.outputs.append(Value(aval, self))
        return self.outputs[-1]

    def with_inputs(self, inputs: Iterable[Value]) -> "Node":
        """A new equation for the same operation, with outputs of its own."""
        node = dataclasses.replace(self, inputs=list(inputs), outputs=[])
        for output in self.outputs:
            node.add_output(output.aval)
        return node

    def bind(self, arrays: Sequence[Any], **changes: Any) -> list[jax.Array]:
        params = self.primitive.get_bind_params(self.params | changes)
        # The equation's context holds the mesh that it was traced on, which `meshes` may replace.
        mesh = jax.sharding.get_abstract_mesh()
        with self.equations[0].ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            result = self.primitive.bind(*arrays, **params)
        return list(result) if self.primitive.multiple_results else [result]


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def prune(self) -> None:
        """Drops the equations that no output needs."""
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def feeders(self, is_sink: Callable[[Node], bool], ends: Iterable[Value] = ()) -> set[Value]:
        """The values that `ends`, or the operands of a sink, are computed from; in bodies too."""
        found = set(ends)
        for node in reversed(self.nodes):
            entries = {index for index, value in enumerate(node.outputs) if value in found}
            if not node.bodies and (entries or is_sink(node)):
                found.update(node.inputs)
            for body in node.bodies:
                carries = scan_parts(node, body.inputs)[1] if node.name == "scan" else []
                while True:
                    inner = body.feeders(is_sink, [body.outputs[index] for index in entries])
                    earlier = {index for index, carry in enumerate(carries) if carry in inner}
                    if earlier <= entries:
                        break
                    entries |= earlier
                pairs = zip(node.inputs[::-1], body.inputs[::-1], strict=False)
                found |= inner | {outer for outer, value in pairs if value in inner}
        return found

    def sole_consumers(self) -> dict[Value, Node]:
        """The equation that reads a value, for each value that is read just once."""
        readers: dict[Value, Node | None] = dict.fromkeys(self.outputs)
        for node in self.nodes:
            for value in node.inputs:
                readers[value] = None if value in readers else node
        return {value: node for value, node in readers.items() if node is not None}


def scan_parts(node: Node, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits what stands for a scan's inputs into its constants, carries and sequences."""
    first, count = node.params["constants"], node.params["carries"]
    return list(items[:first]), list(items[first : first + count]), list(items[first + count :])
