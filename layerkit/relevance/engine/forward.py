"""Computes a graph, on layerkit's kernels where it can, and keeps every value for the way back."""

import contextlib
import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.dispatch import Backend, choose_backend
from layerkit._core.sharding import partitioned
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node, Value, scan_parts
from layerkit._graph.layers import linear, pool, recurrence
from layerkit._graph.layers.recurrence import running
from layerkit._graph.matching import MismatchError
from layerkit._graph.operations import BILINEAR, COPIES, is_layout
from layerkit.conv3d.pooling import gradient as pools
from layerkit.conv3d.pooling.definition import max_pool
from layerkit.conv3d.resizing.definition import resample
from layerkit.relevance.engine import roles
from layerkit.relevance.scheduling import after

Array = jax.Array

# By default a GPU or TPU rounds factors to ten bits or seven, and rules divide by small sums.
_FLOAT32 = (jax.lax.Precision.HIGHEST,) * 2


class Settings(NamedTuple):
    """What holds for a whole explanation.

    Attributes:
      dtype: the type of the relevance.
      exact: the results of the convolutions that must keep zeros and ties as they are.
      stabilizer: the `ε` of sums, means and attention.
      keeps_arrays: the account holds each layer's relevance, and not just its sums.
      through_deviation: relevance passes through the deviations of the norms that allow it.
    """

    dtype: np.dtype
    exact: Container[Value]
    stabilizer: float
    keeps_arrays: bool
    through_deviation: Array | bool = False


class Values(Evaluation):
    """The arrays of one run of a graph, and for each scan the carries that each step began with."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], settings: Settings) -> None:
        super().__init__(_run)
        self.settings, self.dtype = settings, settings.dtype
        self.carries: dict[Node, list[Array]] = {}
        self._visited: set[Node] = set()
        self.outputs = self.evaluate(graph, inputs)

    def widened(self, value: Value) -> Array:
        return jnp.asarray(self[value]).astype(self.dtype)

    def zeros(self, value: Value) -> Array:
        return jnp.zeros_like(self[value], self.dtype)

    def resize_again(self, value: Value, relevance: Array) -> None:
        """If `value` is the result of a resize, computes it anew once `relevance` is there.

        That is cheap, and spares holding a decoder's largest arrays through the layers above.
        """
        nodes: list[Node] = []
        while (node := value.producer) and node not in self._visited:
            if not (node.dependents and (roles.is_resize(node) or is_layout(node))):
                break
            nodes.insert(0, node)
            value = node.dependents[0]
        self._visited.update(nodes)
        if any(map(roles.is_resize, nodes)):
            self._known[value] = after(relevance, self[value])
            for node in nodes:
                self._compute(node)


def _run(node: Node, values: Values) -> Sequence[Array]:
    arrays, settings = [values[value] for value in node.inputs], values.settings
    if node.name == "scan":
        results, values.carries[node] = _scan(node, arrays, settings)
        return results
    if node.name == "cond" and "branches_platforms" not in node.params:
        branches = [lambda *x, body=body: Values(body, x, settings).outputs for body in node.bodies]
        return jax.lax.switch(arrays[0], branches, *arrays[1:])
    return _compute(node, arrays, exact=node.output in settings.exact)


def _scan(node: Node, arrays: list[Array], settings: Settings) -> tuple[list[Array], list[Array]]:
    (body,) = node.bodies
    constants, initial, sequences = scan_parts(node, arrays)
    wanted = body.outputs[len(initial) :] + scan_parts(node, body.inputs)[1]
    with contextlib.suppress(MismatchError):
        loop = recurrence.match(node, wanted, is_exact=False)
        known = dict(zip(node.inputs, arrays, strict=True))
        last, stacked = running.run(
            loop,
            [known[value] for value in loop.inputs],
            lambda part, x: Values(part, x, settings).outputs,
            _backend(node),
            _FLOAT32,
        )
        return last + stacked[: -len(initial)], stacked[-len(initial) :]

    def step(carries: list[Array], slices: list[Array]) -> Any:
        outputs = Values(body, constants + carries + slices, settings).outputs
        return outputs[: len(carries)], (outputs[len(carries) :], carries)

    final, (stacked, history) = jax.lax.scan(
        step, initial, sequences, node.params["length"], node.params["reverse"]
    )
    return final + stacked, history


def _compute(node: Node, arrays: Sequence[Array], *, exact: bool) -> list[Array]:
    if node.name == "conv_general_dilated" and not linear.obstacle(node):
        return [_convolve(node, arrays, exact).astype(node.output.dtype)]
    if node.name == "reduce_window_max" and not pool.obstacle(node):
        return [pool.max_pool(pool.windows_of(node.params), *arrays)]
    return node.bind(arrays, precision=_FLOAT32) if node.name in BILINEAR else node.bind(arrays)


def run_widened(node: Node, arrays: Sequence[Array], *, exact: bool = False) -> list[Array]:
    """Computes an equation on data in the type of the relevance, and stays in that type."""
    if node.name in COPIES:
        return list(arrays[:1])
    if node.name is resample:
        # Its jaxpr is traced for the model's type.
        return [node.bind([arrays[0].astype(node.output.dtype)])[0].astype(arrays[0].dtype)]
    if node.name is max_pool and arrays[0].dtype != node.output.dtype:
        return list(partitioned(pools.max_pool, node.params["spec"], arrays[0]))
    if node.name == "scatter-add":
        # Its own combiner is traced for the model's type.
        operand, indices, updates = arrays
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        return [jax.lax.scatter_add(operand, indices, updates, numbers, mode=mode)]
    if node.name == "conv_general_dilated" and not linear.obstacle(node):
        return [_convolve(node, arrays, exact)]
    if node.name in BILINEAR:
        return node.bind(arrays, precision=_FLOAT32, preferred_element_type=None)
    return _compute(node, arrays, exact=exact)


def _backend(node: Node) -> Backend:
    """That of the op of layerkit's which the equation is part of, if it is part of one."""
    for spec in (call.params["spec"] for call in node.equations if "spec" in call.params):
        return spec[0] if isinstance(spec, tuple) else spec.backend
    return choose_backend("explain", None, np.float32)


def _convolve(node: Node, arrays: Sequence[Array], exact: bool) -> Array:
    """`exact` rules out Winograd's method. Other platforms than the CPU get float32 always."""
    run = linear.Convolution(node).in_own_layout
    is_plain = _backend(node).implementation == "xla"
    fast = functools.partial(run, implementation="xla" if is_plain else None)
    precise = functools.partial(fast, precision=_FLOAT32)
    return (
        precise(*arrays)
        if exact
        else jax.lax.platform_dependent(*arrays, cpu=fast, default=precise)
    )
