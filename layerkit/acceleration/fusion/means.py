"""Takes the mean over a volume's positions, as squeeze-and-excitation does, on the norms' kernel.

There each core reads the part that it has just written, and XLA's sum would fetch it from another.
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit._core.dispatch import Backend
from layerkit._core.native import Library
from layerkit._graph.graph import Graph, Node
from layerkit._graph.rows import backend
from layerkit._graph.views import View
from layerkit.acceleration.fusion import chains

Array = jax.Array

# A smaller volume does not repay a kernel's call.
_FEWEST_ENTRIES = 1 << 16


def find(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        x = node.inputs[0] if node.name == "reduce_sum" else None
        if not x or x.dtype != np.float32 or math.prod(x.shape) < _FEWEST_ENTRIES:
            continue
        axes, source = sorted(map(int, node.params["axes"])), chains.origin(x).producer
        is_global = axes and axes == list(range(axes[0], len(x.shape) - 1))
        if is_global and source and source.primitive.name == "layerkit_op":
            shape = math.prod(x.shape[: axes[0]]), -1, x.shape[-1]
            run = functools.partial(_run, shape, node.output.shape)
            yield node.as_layer("mean", run, is_listed=False)


def _run(shape: tuple[int, ...], result: tuple[int, ...], x: View) -> list[Array]:
    matrices = x.array().reshape(shape)
    return [column_sums((backend(), matrices.shape[1]), matrices).reshape(result)]


def _sums(_: tuple[Backend, int], x: Array) -> Array:
    return x.sum(1)


def _native(library: Library, _: tuple[Backend, int], x: Array) -> Array:
    result = jax.ShapeDtypeStruct(x.shape[::2], x.dtype)
    return library.call("column_sums", [result], x, sample_inputs=1)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _column_sums(spec: tuple[Backend, int], x: Array) -> Array:
    """y[n, c] = Σ x[n, r, c], over so many rows r;  dx[n, r, c] = dy[n, c]."""
    return dispatch.run(spec[0], _sums, _native, spec, x, samples=len(x))


column_sums = differentiable(_column_sums, _sums)

_column_sums.defvjp(
    lambda spec, x: (column_sums(spec, x), None),
    lambda spec, _, dy: (jnp.repeat(dy[:, None], spec[1], 1),),
)
