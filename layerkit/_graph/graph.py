"""A function as one flat list of equations and layers, in which each value knows its producer."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from layerkit._core import versions
from layerkit._core.identity import of_some

# No pattern spans more values than this, so no search goes further.
SEARCH_LIMIT = 32


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in a graph.

    Attributes:
      constant: the array, if no equation or graph input gives it.
      path: where a model holds that constant.
      dependent: patterns take it for data, and not for a weight. Their caller decides which are.
      facts: whatever else that caller has found out about it.
    """

    aval: Any
    producer: "Node | None" = None
    constant: Any = None
    path: str | None = None
    dependent: bool = False
    facts: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    def has_type(self, kind: Any) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.dtype, kind)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    def made_by(self, *names: Any) -> "Node | None":
        """The producer, if it is one of these operations."""
        return self.producer if self.producer and self.producer.name in names else None


class Layer(NamedTuple):
    """What some equations compute together.

    Attributes:
      run: maps views of the node's inputs to its outputs, or raises `MismatchError`. It is None
        for a near miss, which runs as written, for that `reason`.
      is_listed: the report has a row for it. It has none for a part of another layer.
      holds_others: `run` takes arrays, and what it computes may hold more layers.
    """

    kind: str
    run: Callable[..., Sequence[Any]] | None
    reason: str = ""
    is_listed: bool = True
    holds_others: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An equation in a graph, or a layer that stands for several.

    A layer's outputs keep their producers, so it can always run as it was written.

    Attributes:
      name: the primitive's name, or the definition of one of layerkit's ops.
      equations: the jaxpr's equation, then those of the calls around it, from the inside out.
      bodies: the graphs of the jaxprs that it runs, such as a `cond`'s branches.
    """

    name: Any
    primitive: Any
    params: dict[str, Any]
    inputs: list[Value]
    equations: tuple[Any, ...]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    layer: Layer | None = None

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

    def as_layer(
        self,
        kind: str,
        run: Callable[..., Sequence[Any]],
        inputs: Sequence[Value] = (),
        outputs: Sequence[Value] = (),
        **options: Any,
    ) -> "Node":
        """A layer with this equation's place in the source, and by default its values."""
        inputs, outputs = list(inputs or self.inputs), list(outputs or self.outputs)
        layer = Layer(kind, run, **options)
        # What is made of Python numbers alone promotes differently from a kernel's result.
        if not layer.holds_others and any(value.aval.weak_type for value in outputs):
            return self.left(kind, "it is made of Python numbers", is_listed=layer.is_listed)
        return dataclasses.replace(self, inputs=inputs, outputs=outputs, bodies=[], layer=layer)

    def left(self, kind: str, reason: str, *, is_listed: bool = True) -> "Node":
        """This equation, as a near miss of a layer."""
        return dataclasses.replace(self, layer=Layer(kind, None, reason, is_listed))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Gives new equations this one's mesh, name scopes and line of source."""
        names = source_info_util.current_name_stack()
        inlined = itertools.takewhile(lambda call: call.primitive.name == "jit", self.equations[1:])
        for equation in reversed([self.equations[0], *inlined]):
            names += equation.source_info.name_stack
        own = self.equations[0]
        with (
            source_info_util.user_context(own.source_info.traceback, name_stack=names),
            own.ctx.manager,
        ):
            yield

    def bind(self, arrays: Sequence[Any], **changes: Any) -> list[jax.Array]:
        params = self.primitive.get_bind_params(self.params | changes)
        # The equation's context holds the mesh it was traced on, which a caller may have replaced.
        mesh = jax.sharding.get_abstract_mesh()
        with self.equations[0].ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            result = self.primitive.bind(*arrays, **params)
        return list(result) if self.primitive.multiple_results else [result]

    def derivative(self, moving: list[int]) -> Callable[..., Any]:
        """Its custom rule, as a function of its inputs and of the tangents of those at `moving`.

        That returns the outputs, and the tangents of the inexact ones or else a pullback for those.
        """

        def call(*inputs: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = self.bind(inputs)
            return [y for y in outputs if jnp.issubdtype(y.dtype, jnp.inexact)], outputs

        def rule(inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
            function, point = of_some(call, inputs, moving), [inputs[index] for index in moving]
            if self.name == "custom_jvp_call":
                return jax.jvp(function, point, list(tangents), has_aux=True)[:0:-1]
            return jax.vjp(function, *point, has_aux=True)[:0:-1]

        return rule


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # For each value, the layers that can give it. The last is the one among the nodes, if any is.
    makers: Mapping[Value, Sequence[Node]] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def listed(values: Iterable[Value]) -> str:
            return ", ".join(f"{names.setdefault(v, f'v{len(names)}')}:{v}" for v in values)

        lines = [f"given {listed(self.inputs)}"]
        for node in self.nodes:
            name = node.layer.kind if node.layer else getattr(node.name, "__name__", node.name)
            lines.append(f"{listed(node.outputs)} = {name}({listed(node.inputs)})")
            lines += [f"  {line}" for body in node.bodies for line in str(body).splitlines()]
        return "\n".join([*lines, f"return {listed(self.outputs)}"])

    def with_layers(self, layers: Iterable[Node]) -> "Graph":
        """The same function, with each layer in the place of the equations that only it needs."""
        choices: dict[Value, list[Node]] = {}
        for layer in layers:
            for value in layer.outputs:
                choices.setdefault(value, []).append(layer)
        makers = {value: each[-1] for value, each in choices.items()}
        nodes = []
        for node in self.nodes:
            node = next((makers[value] for value in node.outputs if value in makers), node)
            nodes += [*(makers[value] for value in node.inputs if value in makers), node]
        graph = Graph(self.inputs, list(dict.fromkeys(nodes)), self.outputs, choices)
        graph.prune(keep_effects=True)
        return graph

    def walk(self) -> Iterator[Node]:
        """Every equation, those of bodies included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def values(self) -> Iterator[Value]:
        """Every value that is read or returned, in bodies too."""
        yield from (*self.inputs, *self.outputs)
        for node in self.nodes:
            yield from node.inputs
            for body in node.bodies:
                yield from body.values()

    def prune(self, *, keep_effects: bool = False) -> None:
        """Drops the equations that no output needs."""
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or (keep_effects and node.equations[0].effects):
                live.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def insert_before(self, node: Node, nodes: Sequence[Node]) -> None:
        index = self.nodes.index(node)
        self.nodes[index:index] = nodes

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes all that is added to the graph from now on, in its bodies too."""
        blocks = [node for node in self.walk() if node.bodies]
        owners = [self, *blocks, *(body for node in blocks for body in node.bodies)]
        saved = [
            (owner, name, getattr(owner, name).copy())
            for owner in owners
            for name in ("inputs", "outputs", "nodes" if isinstance(owner, Graph) else "params")
        ]

        def restore() -> None:
            for owner, name, content in saved:
                setattr(owner, name, content.copy())

        return restore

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

    def readers(self) -> dict[Value, list[Node]]:
        """The equations that read each value, once for each operand that it is."""
        found: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
        return found

    def sole_consumers(self) -> dict[Value, Node]:
        """The equation that reads a value, for each value that is read just once."""
        returned = set(self.outputs)
        return {v: n[0] for v, n in self.readers().items() if len(n) == 1 and v not in returned}


def reshaped(like: Node, value: Value, shape: tuple[int, ...]) -> Node:
    """A new equation, at the place in the source of another."""
    params = {"new_sizes": shape, "dimensions": None, "sharding": None}
    node = Node("reshape", jax.lax.reshape_p, params, [value], like.equations)
    node.add_output(
        value.aval.update(shape=shape, sharding=value.aval.sharding.update(spec=jax.P()))
    )
    return node


def scan_parts(node: Node, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits what stands for a scan's inputs into its constants, carries and sequences."""
    first, count = versions.scan_counts(node.params)
    return list(items[:first]), list(items[first : first + count]), list(items[first + count :])


def add_operand(node: Node, like: int, outer: Value, inner: Sequence[Value]) -> None:
    """Gives a `scan` or a `cond` an operand of the same kind as that at position `like`.

    It goes behind the others of its kind, and `inner` stands for it in each body. For a carry, the
    caller must add an output too. The node's jaxpr no longer fits, so it cannot be bound.
    """
    ends = [len(node.inputs)]
    if node.name == "scan":
        constants, carries = versions.scan_counts(node.params)
        ends = [constants, constants + carries, *ends]
        node.params["num_consts"] = constants + (like < ends[0])
        node.params["num_carry"] = carries + (ends[0] <= like < ends[1])
    end = next(end for end in ends if like < end)
    for body, value in zip(node.bodies, inner, strict=True):
        body.inputs.insert(end - len(node.inputs) + len(body.inputs), value)
    node.inputs.insert(end, outer)


def is_stacked(node: Node, index: int) -> bool:
    """Whether a node is a scan, and its output at `index` holds a result of every step."""
    return node.name == "scan" and index >= versions.scan_counts(node.params)[1]
