"""Takes a kernel from PyTorch's layout, which is Equinox's too, to layerkit's.

XLA's own transpose would take longer than the convolution of a wide layer, and it would be
compiled anew for each shape.
"""

import functools
import itertools
import math

import jax

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit._core.dispatch import Backend
from layerkit._core.native import Library
from layerkit._graph.graph import Graph, Node, reshaped
from layerkit._graph.views import View
from layerkit.acceleration.fusion import chains
from layerkit.conv3d.convolution.definition import conv, transpose

Array = jax.Array


def exchange_channels(graph: Graph) -> None:
    """A pointwise convolution by a transposed kernel is the transposed convolution by that kernel.

    This rewrites the graph in place. Its convolutions can then run only as chains.
    """
    for node in [node for node in graph.nodes if chains.is_op(node, conv)]:
        *_, inputs, outputs = node.inputs[1].shape
        turn = chains.origin(node.inputs[1]).made_by("transpose")
        if turn and chains.is_pointwise(node) and _as_reversal(turn) == (outputs, 1, inputs):
            reshape = reshaped(turn, turn.inputs[0], (1, 1, 1, outputs, inputs))
            graph.insert_before(node, [reshape])
            node.name, node.inputs[1] = transpose, reshape.output
    graph.prune(keep_effects=True)


def find(convolution: Node) -> Node | None:
    """The transpose that gives a convolution its kernel, as a layer, if it is such a one."""
    node = chains.origin(convolution.inputs[1]).made_by("transpose")
    if node is None or (shape := _as_reversal(node)) is None:
        return None
    backend, result = convolution.params["spec"].backend, node.output.shape

    def run(kernel: View) -> list[Array]:
        return [reverse_axes(backend, kernel.array().reshape(shape)).reshape(result)]

    return node.as_layer("kernel layout", run, is_listed=False)


def _as_reversal(turn: Node) -> tuple[int, int, int] | None:
    """The shape in which this transpose reverses three axes, if it does."""
    shape = turn.inputs[0].shape
    moved = [axis for axis in turn.params["permutation"] if shape[axis] > 1]
    ranks = [sorted(moved).index(axis) for axis in moved]
    # Axes that stay neighbours count as one.
    runs = [
        [moved[place] for place in run]
        for _, run in itertools.groupby(range(len(moved)), lambda place: ranks[place] - place)
    ]
    if len(runs) not in (2, 3) or runs != sorted(runs)[::-1]:
        return None
    last, *middle, first = (math.prod(shape[axis] for axis in run) for run in runs)
    return first, math.prod(middle), last


def _reversed(_: Backend, x: Array) -> Array:
    return x.transpose()


def _native(library: Library, _: Backend, x: Array) -> Array:
    return library.call("reverse_axes", [jax.ShapeDtypeStruct(x.shape[::-1], x.dtype)], x)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reverse_axes(backend: Backend, x: Array) -> Array:
    """y[c, b, a] = x[a, b, c], which is its own transpose."""
    return dispatch.run(backend, _reversed, _native, backend, x, takes_half_types=True)


reverse_axes = differentiable(_reverse_axes, _reversed)

_reverse_axes.defvjp(
    lambda backend, x: (reverse_axes(backend, x), None),
    lambda backend, _, dy: (reverse_axes(backend, dy),),
)
