"""Finds the chains of layerkit's ops that one kernel can compute."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerkit._graph import operations
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.matching import following, preceding
from layerkit.acceleration.fusion.definition import activate
from layerkit.conv3d.convolution.definition import conv, transpose
from layerkit.norm.definition import normalize

# As `kMostBlockOutputs` in `csrc/conv/direct`.
_BLOCK_OUTPUTS = 128


class Prologue(NamedTuple):
    """`activation(norm(source))`, which a kernel computes as it reads. Either may be absent.

    Or else `source·gate`, with a gate for each sample and channel, as in squeeze-and-excitation.
    """

    source: Value
    norm: Node | None = None
    activation: Node | None = None
    gate: Value | None = None


@dataclasses.dataclass(frozen=True)
class Chain:
    """`activation(norm(convolution(parts)) + residual)`, which is the output of `last`.

    Attributes:
      parts: the convolution's input, or the two that are joined along the channels to make it.
        Without a convolution, the one part is the whole chain.
    """

    last: Node
    parts: Sequence[Prologue]
    convolution: Node | None = None
    norm: Node | None = None
    residual: Value | None = None
    activation: Node | None = None


def is_op(node: Node, *ops: Any) -> bool:
    """Whether it is one of these ops, and a kernel can serve it."""
    if node.name not in ops or node.params["mapped"]:
        return False
    # In a model that is accelerated twice, an activation may have a norm fused in already.
    if node.name is activate and len(node.inputs) > 1:
        return False
    spec = node.params["spec"]
    backend = (spec.norm if node.name is activate else spec).backend
    return backend.implementation != "xla" and all(all(v.shape) for v in node.inputs)


def matrix_shape(norm: Node) -> tuple[int, int] | None:
    """The samples and the columns of a norm without a mask whose axes are neighbours."""
    axes, shape = norm.params["spec"].axes, norm.output.shape
    if len(norm.inputs) != 5 or not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
        return None
    return math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])


class ChainFinder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers, self._consumers = graph.readers(), graph.sole_consumers()
        self._outputs = set(graph.outputs)
        # The equations that are in a convolution's epilogue already.
        self._taken: set[Node] = set()

    def chains(self) -> Iterator[Chain]:
        # Where two convolutions are added, the later one takes the sum.
        convolutions = [node for node in self._graph.nodes[::-1] if is_op(node, conv, transpose)]
        for node, chain in [(node, self._with_epilogue(node)) for node in convolutions]:
            yield dataclasses.replace(chain, parts=list(map(self._input, self._parts(node))))
        for node in self._graph.nodes:
            if is_op(node, activate) and node not in self._taken:
                yield Chain(node, [self._prologue(node.output)])

    def _with_epilogue(self, convolution: Node) -> Chain:
        """What follows it, as long as nothing else reads the values in between."""
        chain, channels = Chain(convolution, (), convolution), convolution.output.shape[-1]

        def next_step() -> tuple[Node | None, Value]:
            self._taken.add(chain.last)
            moves, node = following(chain.last.output, self._consumers, keeps_entries)
            return None if node in self._taken else node, (chain.last, *moves)[-1].output

        node, y = next_step()
        is_norm = node and is_op(node, normalize) and node.inputs[0] is y
        # The kernel adds `sum·gain` and `−mean·gain`, which is NaN if the gain is infinite.
        if node and is_norm and node.params["spec"].epsilon and matrix_shape(node) == (1, channels):
            chain = dataclasses.replace(chain, last=node, norm=node)
            node, y = next_step()
        if node and node.name == "add":
            (other,) = (value for value in node.inputs if value is not y)
            # XLA adds a broadcast term without ever storing it.
            if other.shape == y.shape and not origin(other).made_by("broadcast_in_dim"):
                chain = dataclasses.replace(chain, last=node, residual=other)
                node, y = next_step()
        # A bare activation is left to the convolutions that read it, so training need not save it.
        is_bare = chain.last is convolution
        if node and is_op(node, activate) and not (is_bare and self._is_only_convolved(node)):
            chain = dataclasses.replace(chain, last=node, activation=node)
            self._taken.add(node)
        return chain

    def _parts(self, convolution: Node) -> Sequence[Value]:
        """The convolution of two joined volumes is the sum of theirs, and needs no copy."""
        join = origin(convolution.inputs[0]).made_by("concatenate")
        return join.inputs if join and self._splitting(join) else convolution.inputs[:1]

    def _splitting(self, join: Node) -> list[Node]:
        """The convolutions that read a concatenation, if nothing else does and each gains so."""
        shape, readings = join.output.shape, list(self._readings(join.output))
        if len(join.inputs) != 2 or join.params["dimension"] != len(shape) - 1:
            return []
        layers = [
            node
            for value, node in readings
            if node
            and (is_op(node, conv) or (is_op(node, transpose) and is_pointwise(node)))
            and value not in node.inputs[1:]
            and node.params["spec"].groups == 1
            and value.shape[-1] == shape[-1]
            # The second convolution passes over the output again, which must be the smaller.
            and min(part.shape[-1] for part in join.inputs) >= node.output.shape[-1]
        ]
        return layers if len(layers) == len(readings) else []

    def _readings(self, value: Value) -> Iterator[tuple[Value, Node | None]]:
        """Each reshape of it that is used, and by what. None stands for the graph's caller."""
        if value in self._outputs:
            yield value, None
        for reader in self._readers.get(value, ()):
            yield from self._readings(reader.output) if keeps_entries(reader) else [(value, reader)]

    def _unshared_origin(self, value: Value) -> Value:
        return preceding(value, lambda n: keeps_entries(n) and n.output in self._consumers)[0]

    def _input(self, volume: Value) -> Prologue:
        if (product := origin(volume).made_by("mul")) and self._is_only_convolved(product):
            for x, gate in (product.inputs, product.inputs[::-1]):
                shape = (volume.shape[0], *[1] * (len(x.shape) - 2), volume.shape[-1])
                is_volume = x.shape == product.output.shape and x.shape[-1:] == shape[-1:]
                if is_volume and gate.shape == shape != x.shape and x.shape[0] == shape[0]:
                    return Prologue(x, gate=gate)
        prologue = self._prologue(volume)
        last = prologue.activation or prologue.norm
        return (
            prologue if last and self._is_only_convolved(last, prologue.norm) else Prologue(volume)
        )

    def _prologue(self, value: Value) -> Prologue:
        def free(value: Value, op: Any) -> Node | None:
            node = origin(value).producer
            return node if node and is_op(node, op) and node not in self._taken else None

        activation = free(value, activate)
        value = activation.inputs[0] if activation else value
        norm = free(value, normalize)
        if norm is None or matrix_shape(norm) is None:
            return Prologue(value, None, activation)
        is_own = self._unshared_origin(value) is norm.output and norm.output in self._consumers
        if activation and not is_own:
            return Prologue(value, None, activation)
        return Prologue(norm.inputs[0], norm, activation)

    def _is_only_convolved(self, node: Node, norm: Node | None = None) -> bool:
        """Whether the node's output need never be stored, as each of its readers can compute it."""
        is_curve = node.name is activate and node.params["spec"].activation.is_curve
        for value, reader in self._readings(node.output):
            if not (layers := self._convolutions_of(value, reader) if reader else []):
                return False
            if is_curve and not (all(map(reads_once, layers)) and len(layers) == 1):
                return False
            samples, channels = {layer.inputs[0].shape[0] for layer in layers}, value.shape[-1]
            if norm and any(
                matrix_shape(norm) not in ((1, channels), (n, channels)) for n in samples
            ):
                return False
        return True

    def _convolutions_of(self, value: Value, reader: Node) -> list[Node]:
        """The convolutions that `reader` is or feeds, if `value` is a part of their input."""
        layers = self._splitting(reader) if reader.name == "concatenate" else [reader]
        fits = all(
            is_op(layer, conv, transpose)
            and value not in layer.inputs[1:]
            and value in self._parts(layer)
            for layer in layers
        )
        return layers if fits else []


def is_plain(chain: Chain) -> bool:
    """Whether it is a convolution of one volume, all in float32."""
    if chain.convolution is None or len(chain.parts) > 1:
        return False
    values = *chain.convolution.inputs, chain.last.output, chain.parts[0].source
    return all(value.dtype == np.float32 for value in values)


def is_pointwise(convolution: Node) -> bool:
    """Whether it is a matrix product of each voxel's channels."""
    spec = convolution.params["spec"]
    is_idle = all(a.window == a.stride == 1 and a.size == a.output_size for a in spec.geometry)
    return is_idle and spec.groups == 1


def reads_once(convolution: Node) -> bool:
    """A wider window reads an input several times, and so does each further block of outputs."""
    window = convolution.params["spec"].geometry.window
    return window == (1, 1, 1) and convolution.output.shape[-1] <= _BLOCK_OUTPUTS


def keeps_entries(node: Node) -> bool:
    return node.name == "copy" or operations.is_reshape(node)


def origin(value: Value) -> Value:
    """What it is a reshape of, or else itself."""
    return preceding(value, keeps_entries)[0]
