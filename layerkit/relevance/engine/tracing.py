"""Traces a model, and inlines all its calls into one graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from layerkit._core import autodiff, versions
from layerkit._core.capture import capture
from layerkit.relevance.engine.graph import Facts, Graph, Node, Value

# The primitives that just run a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "call"), "call_jaxpr"),
    "custom_vmap_call": "call",
    "layerkit_kernel": "definition",
}

# These return their operands, and only advise the compiler.
_HINTS = frozenset({"optimization_barrier", "device_put"})


def trace(model: Callable[..., Any], x: Any, args: tuple[Any, ...]) -> Graph:
    """The graph from the leaves of `x` to `model(x, *args)`. The model's arrays are constants."""
    captured = capture(model, args)
    jaxpr, output = jax.make_jaxpr(captured.call, return_shape=True)(captured.arrays, x)
    _check_output(output)
    count = len(captured.arrays)
    weights = [
        Value(aval, constant=array, facts=Facts(stored=True, path=path or None))
        for aval, array, path in zip(
            jaxpr.in_avals[:count], captured.arrays, captured.paths, strict=True
        )
    ]
    inputs = [Value(aval) for aval in jaxpr.in_avals[count:]]
    nodes: list[Node] = []
    graph = Graph(inputs, nodes, _inline(jaxpr, weights + inputs, (), nodes))
    graph.prune()
    return graph


def _check_output(output: Any) -> None:
    if not isinstance(output, jax.ShapeDtypeStruct):
        entries = jax.tree.leaves_with_path(output)
        first = jax.tree_util.keystr(entries[0][0]) if entries else "[0]"
        raise TypeError(
            f"explain: the model must return one array, got a {type(output).__name__} with "
            f"{len(entries)} arrays. Choose one: explain(lambda x: model(x){first}, x)."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(
            f"explain: the model must return real scores, got dtype {output.dtype}. "
            "Return the logits, without argmax or a threshold."
        )


def append(
    function: Callable[..., Any], inputs: Sequence[Value], calls: tuple[Any, ...], nodes: list[Node]
) -> list[Value]:
    """Appends the equations of `function(*inputs)` to `nodes`, and returns its outputs."""
    jaxpr = jax.make_jaxpr(function)(*(value.aval for value in inputs))
    return _inline(jaxpr, inputs, calls, nodes)


def _inline(
    closed: Any, inputs: Sequence[Value], calls: tuple[Any, ...], nodes: list[Node]
) -> list[Value]:
    """Appends a jaxpr's equations to `nodes`, with fresh values, and returns its outputs."""
    jaxpr, constants = versions.open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = _constant(variable.aval, constant)

    def read(atom: Any) -> Value:
        return _constant(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = _add((equation, *calls), [read(atom) for atom in equation.invars], nodes)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(aval: Any, array: Any) -> Value:
    known = not aval.shape and not isinstance(array, jax.Array)
    facts = Facts(nonnegative=known and bool(np.asarray(array) >= 0), stored=bool(aval.shape))
    return Value(aval, constant=array, facts=facts)


def _add(equations: tuple[Any, ...], inputs: list[Value], nodes: list[Node]) -> list[Value]:
    equation = equations[0]
    name, params = equation.primitive.name, dict(equation.params)
    if _is_layerkit_max_pool(equation):
        name = "layerkit_max_pool"
    elif name == "jit" and params["name"] == "add_rounding_error":
        name = params["name"]
    elif name in _CALLS:
        return _inline(params[_CALLS[name]], inputs, equations, nodes)
    elif name in _HINTS:
        return inputs
    elif name in ("fma", "fmuladd"):
        return append(lambda a, b, c: jax.lax.add(jax.lax.mul(a, b), c), inputs, equations, nodes)
    elif name == "layerkit_mark":
        name = f"mark_{params['role']}"

    node = Node(name, equation.primitive, params, inputs, equations)
    for variable in equation.outvars:
        node.add_output(variable.aval)
    if name == "scan":
        params["constants"], params["carries"] = versions.scan_counts(params)
        node.bodies = [_body(params["jaxpr"], equations)]
    elif name == "cond":
        node.bodies = [_body(branch, equations) for branch in params["branches"]]
    nodes.append(node)
    return list(node.outputs)


def _body(closed: Any, calls: tuple[Any, ...]) -> Graph:
    inputs = [Value(aval) for aval in closed.in_avals]
    nodes: list[Node] = []
    graph = Graph(inputs, nodes, _inline(closed, inputs, calls, nodes))
    graph.prune()
    return graph


def _is_layerkit_max_pool(equation: Any) -> bool:
    """Its own gradient is already the rule, and is far faster than its definition's."""
    if equation.primitive.name != "jit" or equation.params["name"] != "max_pool":
        return False
    jaxpr, _ = versions.open_jaxpr(equation.params["jaxpr"])
    ours = autodiff.__file__ in (jaxpr.debug_info.func_src_info or "")
    return ours and [atom.aval.dtype for atom in equation.invars] in ([np.float32], [np.float64])
