"""Finds the chains of layerkit's ops that one kernel can compute."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from layerkit._graph import operations
from layerkit._graph.graph import Graph, Node, Value

CONVOLUTIONS = ("layerkit_conv", "layerkit_transpose")
ACTIVATION, NORM = "layerkit_activate", "layerkit_normalize"


@dataclasses.dataclass(frozen=True)
class Reading:
    """A volume that is `activation(norm(source))`, give or take reshapes. Either may be absent."""

    source: Value
    norm: Node | None = None
    activation: Node | None = None
    # All the equations between the source and the volume.
    covers: Sequence[Node] = ()


@dataclasses.dataclass(frozen=True)
class Chain:
    """`activation(norm(convolution(parts)) + residual)`, which is the output of `last`.

    Attributes:
      parts: the convolution's input, or the two that are joined along the channels to make it.
        Without a convolution, the one reading is the whole chain.
      covers: the other equations that it makes needless.
    """

    last: Node
    parts: Sequence[Reading]
    covers: Sequence[Node]
    convolution: Node | None = None
    norm: Node | None = None
    residual: Value | None = None
    activation: Node | None = None


def is_op(node: Node | None, *names: str) -> bool:
    """Whether it is one of these ops, and a kernel can serve it."""
    if node is None or node.name not in names or node.params["mapped"]:
        return False
    # In a model that is accelerated twice, an activation may have a norm fused in already.
    if node.name == ACTIVATION and len(node.inputs) > 1:
        return False
    spec = node.params["spec"]
    backend = (spec.norm if node.name == ACTIVATION else spec).backend
    return backend.implementation != "xla" and all(all(v.shape) for v in node.inputs)


def matrix_shape(norm: Node) -> tuple[int, int] | None:
    """The samples and the columns of a norm without a mask whose axes are neighbours."""
    axes, shape = norm.params["spec"].axes, norm.output.shape
    if len(norm.inputs) != 5 or not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
        return None
    return math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])


class Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers, self._consumers = graph.readers(), graph.sole_consumers()
        self._outputs = set(graph.outputs)
        # The equations that a chain has taken for its own end.
        self._taken: set[Node] = set()

    def chains(self) -> Iterator[Chain]:
        # Where two convolutions are added, the later one takes the sum.
        convolutions = [node for node in reversed(self._graph.nodes) if is_op(node, *CONVOLUTIONS)]
        chains = list(map(self._with_output, convolutions))
        for node, chain in zip(convolutions, chains, strict=True):
            parts, joins = self._parts(node)
            readings = [self._input(part) for part in parts]
            covers = [*chain.covers, *joins, *(n for each in readings for n in each.covers)]
            yield dataclasses.replace(chain, parts=readings, covers=covers)
        for node in self._graph.nodes:
            if is_op(node, ACTIVATION) and node not in self._taken:
                reading = self._reading(node.output)
                yield Chain(node, [reading], [n for n in reading.covers if n is not node])

    def _with_output(self, convolution: Node) -> Chain:
        """What follows it, as long as nothing else reads the values in between."""
        nodes, channels = [convolution], convolution.output.shape[-1]

        def following() -> list[Node]:
            steps = [self._consumers.get(nodes[-1].output)]
            while steps[-1] and _keeps_entries(steps[-1]):
                steps.append(self._consumers.get(steps[-1].output))
            return [] if None in steps or steps[-1] in self._taken else list(filter(None, steps))

        norm = residual = activation = None
        if (steps := following()) and is_op(steps[-1], NORM):
            is_data = steps[-1].inputs[0] is [nodes[-1], *steps][-2].output
            # The kernel adds `sum·gain` and `−mean·gain`, which is NaN if the gain is infinite.
            is_bounded = steps[-1].params["spec"].epsilon > 0
            if is_data and is_bounded and matrix_shape(steps[-1]) == (1, channels):
                nodes, norm = nodes + steps, steps[-1]
        if (steps := following()) and steps[-1].name == "add":
            own = [nodes[-1], *steps][-2].output
            (other,) = (value for value in steps[-1].inputs if value is not own)
            # XLA adds a broadcast term without ever storing it.
            if other.shape == own.shape and not origin(other).made_by("broadcast_in_dim"):
                nodes, residual = nodes + steps, other
        # A bare activation is left to the convolutions that read it, so training need not save it.
        if (
            (steps := following())
            and is_op(steps[-1], ACTIVATION)
            and (norm or residual or not self._is_only_read(steps[-1]))
        ):
            nodes, activation = nodes + steps, steps[-1]
        self._taken.update(nodes)
        return Chain(nodes[-1], (), nodes[:-1], convolution, norm, residual, activation)

    def _parts(self, convolution: Node) -> tuple[Sequence[Value], list[Node]]:
        """The convolution of two joined volumes is the sum of theirs, and needs no copy."""
        value, steps = convolution.inputs[0], []
        while value in self._consumers and value.producer and _keeps_entries(value.producer):
            steps.append(value.producer)
            value = value.producer.inputs[0]
        join = value.made_by("concatenate")
        pays = (
            join is not None
            and value in self._consumers
            and convolution.name == "layerkit_conv"
            and convolution.params["spec"].groups == 1
            and len(join.inputs) == 2
            and join.params["dimension"] == len(value.shape) - 1
            and value.shape[-1] == convolution.inputs[0].shape[-1]
            # The second convolution passes over the output again, which must be the smaller.
            and min(part.shape[-1] for part in join.inputs) >= convolution.output.shape[-1]
        )
        return (join.inputs, [*steps, join]) if join and pays else (convolution.inputs[:1], [])

    def _input(self, volume: Value) -> Reading:
        reading = self._reading(volume)
        if (last := reading.activation or reading.norm) is None:
            return Reading(volume)
        if self._is_only_read(last, reading.norm):
            return reading
        return Reading(volume)

    def _reading(self, value: Value) -> Reading:
        covers: list[Node] = []

        def take(name: str) -> Node | None:
            nonlocal value
            steps = [value.producer]
            while steps[-1] and _keeps_entries(steps[-1]):
                steps.append(steps[-1].inputs[0].producer)
            node = steps[-1]
            if node is None or not is_op(node, name) or node in self._taken:
                return None
            is_shared = covers and not all(n and n.output in self._consumers for n in steps)
            if name == NORM and (is_shared or matrix_shape(node) is None):
                return None
            covers.extend(filter(None, steps))
            value = node.inputs[0]
            return node

        activation, norm = take(ACTIVATION), take(NORM)
        return Reading(value, norm, activation, covers)

    def _is_only_read(self, node: Node, norm: Node | None = None) -> bool:
        """Whether only convolutions read its output, and each can compute it as it does so."""
        is_gated = node.name == ACTIVATION and node.params["spec"].activation.is_gated
        pending = [node.output]
        while pending:
            value = pending.pop()
            if value in self._outputs:
                return False
            for reader in self._readers.get(value, ()):
                if _keeps_entries(reader):
                    pending.append(reader.output)
                    continue
                layer = self._convolution_of(value, reader)
                if layer is None:
                    return False
                # A wider window reads an input several times.
                if is_gated and layer.params["spec"].geometry.window != (1, 1, 1):
                    return False
                samples, channels = layer.inputs[0].shape[0], value.shape[-1]
                if norm and matrix_shape(norm) not in ((1, channels), (samples, channels)):
                    return False
        return True

    def _convolution_of(self, value: Value, reader: Node) -> Node | None:
        """The convolution that `reader` is or feeds, if `value` is a part of its input."""
        layer: Node | None = reader
        while layer and (layer is reader or _keeps_entries(layer)):
            if is_op(layer, *CONVOLUTIONS):
                break
            layer = self._consumers.get(layer.output) if layer.outputs else None
        if layer is None or not is_op(layer, *CONVOLUTIONS) or value in layer.inputs[1:]:
            return None
        return layer if value in self._parts(layer)[0] else None


def _keeps_entries(node: Node) -> bool:
    return node.name == "copy" or operations.is_reshape(node)


def origin(value: Value) -> Value:
    """What it is a reshape of, or else itself."""
    while value.producer and _keeps_entries(value.producer):
        value = value.producer.inputs[0]
    return value
