"""Turns a jaxpr into a graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.extend import core

from layerkit._core import dispatch, versions
from layerkit._graph.graph import Graph, Node, Value

# `accelerate` opens this name scope around its choice between a function and its faster form.
ACCELERATED = "layerkit.accelerate"

# The primitives that just run a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "call"), "call_jaxpr"),
    "custom_vmap_call": "call",
    "layerkit_op": "body",
    "layerkit_kernel": "definition",
}
_CONTROL_FLOW = {"scan": ("jaxpr",), "cond": ("branches",)}
_BODIES = _CONTROL_FLOW | {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "shard_map"), ("jaxpr",)),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), ("call_jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
# These return their operands, and only advise the compiler.
_HINTS = frozenset({"optimization_barrier", "device_put"})


@dataclasses.dataclass(frozen=True)
class Walker:
    """Builds graphs.

    Attributes:
      keeps: with `"values"` the graph computes the same values, and is as flat as can be: every
        call is inlined, and effects are dropped. With `"meaning"` it also has the same derivatives,
        effects and shardings, so only a plain `jit` is inlined. With `"effects"` it is for
        `freeze`: every call is inlined, a kernel's as it runs on a CPU, and effects stay.
      accelerated: which form of an accelerated function to take.
      keeps_whole: the calls, of layerkit's ops or of `jit`, that stay one equation even so.
    """

    keeps: Literal["values", "effects", "meaning"]
    accelerated: Literal["original", "faster"] = "original"
    keeps_whole: Callable[[Any], bool] = lambda equation: False

    def graph(self, jaxpr: Any, calls: tuple[Any, ...] = ()) -> Graph:
        inputs = [Value(variable.aval) for variable in versions.open_jaxpr(jaxpr)[0].invars]
        graph = Graph(inputs, [], [])
        graph.outputs = self._inline(jaxpr, inputs, calls, graph.nodes)
        graph.prune(keep_effects=self.keeps != "values")
        return graph

    def append(
        self, function: Any, inputs: Sequence[Value], calls: tuple[Any, ...], nodes: list[Node]
    ) -> list[Value]:
        """Appends the equations of `function(*inputs)` to `nodes`, and returns its outputs."""
        jaxpr = jax.make_jaxpr(function)(*(value.aval for value in inputs))
        return self._inline(jaxpr, inputs, calls, nodes)

    def _inline(
        self, closed: Any, inputs: Sequence[Value], calls: tuple[Any, ...], nodes: list[Node]
    ) -> list[Value]:
        jaxpr, constants = versions.open_jaxpr(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = Value(variable.aval, constant=constant)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return Value(atom.aval, constant=atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._add((equation, *calls), list(map(read, equation.invars)), nodes)
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(
        self, equations: tuple[Any, ...], inputs: list[Value], nodes: list[Node]
    ) -> list[Value]:
        equation = equations[0]
        name, params = equation.primitive.name, equation.params
        node = Node(name, equation.primitive, dict(params), inputs, equations)
        if name == "cond" and _is_accelerated(equation):
            faster, original = params["branches"]
            branch = original if self.accelerated == "original" else faster
            return self._inline(branch, inputs[1:], equations, nodes)
        if name == "layerkit_kernel" and self.keeps == "effects":
            return self.append(dispatch.frozen_form(**params), inputs, equations, nodes)
        if name == "layerkit_op" and (self.keeps == "meaning" or self.keeps_whole(equation)):
            node.name = params["op"]
        elif name == "jit" and self.keeps == "meaning" and self.keeps_whole(equation):
            pass
        elif name in _CALLS and (self.keeps != "meaning" or _is_plain_jit(equation)):
            return self._inline(params[_CALLS[name]], inputs, equations, nodes)
        elif name in _HINTS and self.keeps == "values":
            return inputs
        elif name in ("fma", "fmuladd") and self.keeps == "values":
            return self.append(_multiply_and_add, inputs, equations, nodes)
        elif name == "broadcast_in_dim" and self.keeps == "values" and _permutes(params):
            return self.append(_in_two_steps(params), inputs, equations, nodes)

        for variable in equation.outvars:
            node.add_output(variable.aval)
        for key in (_BODIES if self.keeps == "meaning" else _CONTROL_FLOW).get(name, ()):
            jaxprs = params[key] if name == "cond" else [params[key]]
            node.bodies += [self.graph(jaxpr, equations) for jaxpr in jaxprs]
        nodes.append(node)
        return list(node.outputs)


def body_parameters(node: Node) -> tuple[str, ...]:
    """The parameters that hold the jaxprs of a node's bodies. A `cond` has all in one."""
    return _BODIES[node.name] if node.bodies else ()


def _multiply_and_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    return jax.lax.add(jax.lax.mul(a, b), c)


def _permutes(broadcast: dict[str, Any]) -> bool:
    return list(broadcast["broadcast_dimensions"]) != sorted(broadcast["broadcast_dimensions"])


def _in_two_steps(broadcast: dict[str, Any]) -> Callable[[jax.Array], jax.Array]:
    """A transpose and a plain broadcast. JAX cannot differentiate a broadcast that does both."""
    places = broadcast["broadcast_dimensions"]
    order = sorted(range(len(places)), key=places.__getitem__)
    return lambda x: jax.lax.broadcast_in_dim(
        x.transpose(order), broadcast["shape"], sorted(places)
    )


def is_accelerated(node: Node) -> bool:
    """Whether it comes from an accelerated function."""
    return any(e.primitive.name == "cond" and _is_accelerated(e) for e in node.equations)


def _is_accelerated(cond: Any) -> bool:
    scopes = [scope.name for scope in cond.source_info.name_stack.stack]
    return ACCELERATED in scopes and cond.params.get("branches_platforms") == (("cpu",), None)


def _is_plain_jit(equation: Any) -> bool:
    return equation.primitive.name == "jit" and not versions.jit_has_options(equation.params)
