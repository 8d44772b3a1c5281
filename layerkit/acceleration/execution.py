"""Traces a call, and runs it as a part of an outer trace, or compiled once for each program."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from layerkit._core import versions
from layerkit._core.garbage import uncollected
from layerkit._core.recent import Recent
from layerkit._graph.equations import WALKER
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.tracing import body_parameters
from layerkit._graph.views import as_array
from layerkit.acceleration import calls, staging, state
from layerkit.acceleration.rewriting import Rewriter

# Each holds a compiled program, and the equations that it was made from.
_PROGRAMS = Recent[Hashable, Callable[..., list[jax.Array]]]()
# Custom derivatives call each other without end. Programs are compared up to this order.
_DERIVATIVES_COMPARED = 2


def is_staged() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, accelerated."""
    if jax.default_backend() != "cpu" and not is_staged():
        return function(*args, **kwargs)
    with state.traced(function, args, kwargs) as traced:
        return traced.finish(_run(traced.jaxpr, traced.arrays))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit(accelerate(function))`, for a pure function of arrays. Its first call is quicker."""

    @functools.wraps(function)
    def anywhere(*args: Any) -> Any:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(results), _run(jaxpr, jax.tree.leaves(args)))

    staged, direct = jax.jit(anywhere), jax.jit(on_cpu(function))

    def call(*args: Any) -> Any:
        # An outer trace may be explained, or lowered for another platform. A derivative does
        # without the original form, which would take as long again to differentiate.
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        needs_original = is_traced and not versions.is_differentiating()
        with uncollected():
            return (staged if needs_original or jax.default_backend() != "cpu" else direct)(*args)

    return call


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pure function of arrays, accelerated, without its original form for other platforms."""

    @functools.wraps(function)
    def accelerated(*args: Any) -> Any:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = Rewriter().run(WALKER.graph(jaxpr), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), map(as_array, outputs))

    return accelerated


def _run(jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
    """The jaxpr's outputs. One that merely hands on an input is that very object."""
    graph = WALKER.graph(jaxpr)
    given, outputs = dict(zip(graph.inputs, arrays, strict=True)), graph.outputs
    computed = [index for index, value in enumerate(outputs) if value not in given]
    graph.outputs = [outputs[index] for index in computed]
    if is_staged():

        def original() -> list[jax.Array]:
            results = core.jaxpr_as_fun(jaxpr)(*arrays)
            return [results[index] for index in computed]

        results = staging.stage(graph, arrays, original)
    elif any(node.primitive.name == "check" for node in graph.nodes):
        # Without `checkify`, one of its checks raises where it runs, and cannot be compiled.
        results = list(map(as_array, Rewriter().run(graph, arrays)))
    else:
        results = _compiled(graph, given)
    each = iter(results)
    return [given[value] if value in given else jnp.asarray(next(each)) for value in outputs]


def _compiled(graph: Graph, given: dict[Value, Any]) -> list[jax.Array]:
    """What the function refers to becomes an input, so that new weights need no compilation."""
    read = dict.fromkeys([*(v for node in graph.nodes for v in node.inputs), *graph.outputs])
    graph.inputs = [v for v in read if v in given or (v.producer is None and not _is_number(v))]
    arrays = [given.get(value, value.constant) for value in graph.inputs]
    for value in graph.inputs:
        value.constant = None
    # A custom derivative matters only under a transformation, and takes time to trace.
    is_transformed = any(isinstance(array, jax.core.Tracer) for array in arrays)
    settings = tuple(map(os.environ.get, ("LAYERKIT_IMPLEMENTATION", "LAYERKIT_INSTRUCTION_SET")))
    key = _fingerprint(graph, _DERIVATIVES_COMPARED if is_transformed else 0), settings
    return _PROGRAMS.get(key, lambda: _program(graph))(*arrays)


def _program(graph: Graph) -> Callable[..., list[jax.Array]]:
    def accelerated(*arrays: jax.Array) -> list[jax.Array]:
        return list(map(as_array, Rewriter().run(graph, arrays)))

    return jax.jit(accelerated)


def _is_number(value: Value) -> bool:
    return not value.shape and isinstance(
        value.constant, int | float | complex | np.generic | np.ndarray
    )


def _fingerprint(graph: Graph, order: int) -> Hashable:
    """Equal for two graphs only if they, and their derivatives up to `order`, compute the same."""
    numbers = {value: index for index, value in enumerate(graph.inputs)}

    def name(value: Value) -> Hashable:
        return numbers[value] if value in numbers else (value.aval, _of_constant(value.constant))

    equations = []
    for node in graph.nodes:
        bodies = tuple(_fingerprint(body, order) for body in node.bodies)
        operands = tuple(map(name, node.inputs))
        equations.append(
            (node.primitive, _of_parameters(node, order), bodies, operands, node.equations[0].ctx)
        )
        numbers |= {value: index for index, value in enumerate(node.outputs, len(numbers))}
    return tuple(v.aval for v in graph.inputs), tuple(equations), tuple(map(name, graph.outputs))


def _of_parameters(node: Node, order: int) -> Hashable:
    if node.name in calls.CUSTOM:
        return _of_rule(node, order - 1) if order else None
    skipped = body_parameters(node)
    if node.primitive.name == "layerkit_op":
        # Its body is traced once for each description and shape, so that is compared by identity.
        return tuple(node.params.items())
    return tuple((k, _of_parameter(v, order)) for k, v in node.params.items() if k not in skipped)


def _of_parameter(parameter: Any, order: int) -> Hashable:
    if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
        return _fingerprint(WALKER.graph(parameter), order)
    if isinstance(parameter, tuple):
        return tuple(_of_parameter(each, order) for each in parameter)
    return parameter


def _of_rule(node: Node, order: int) -> Hashable:
    """A rule is a new function in every trace, and may close over a number that has changed."""
    inputs = list(enumerate(node.inputs))[node.params.get("num_consts", 0) :]
    moving = [index for index, value in inputs if value.has_type(jnp.inexact)]

    def differentiate(*arrays: jax.Array) -> Any:
        outputs, result = node.derivative(moving)(arrays, [arrays[i] for i in moving])
        if node.name == "custom_vjp_call":
            result = result([y for y in outputs if jnp.issubdtype(y.dtype, jnp.inexact)])
        return outputs, result

    try:
        jaxpr = jax.make_jaxpr(differentiate)(*(value.aval for value in node.inputs))
    except Exception:
        # The rule may refuse an input that this call does not differentiate. Then compile anew.
        return object()
    return _fingerprint(WALKER.graph(jaxpr), order)


def _of_constant(constant: Any) -> Hashable:
    if isinstance(constant, int | float | complex | np.generic | np.ndarray):
        return np.asarray(constant).tobytes()
    return Identical(constant)


@dataclasses.dataclass(frozen=True, eq=False)
class Identical:
    """Equal for the same object, which it keeps alive so that no other can take its id."""

    target: Any

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and other.target is self.target
