"""Builds a call, a loop or a custom derivative again, around its accelerated body.

Inlining them would lose their meaning: a straight-through gradient, or what `checkpoint` saves.
Views pass through a `checkpoint` and a custom derivative, such as that of `relu`, as they are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from layerkit._core import versions
from layerkit._graph.equations import WALKER
from layerkit._graph.graph import Graph, Node
from layerkit._graph.tracing import body_parameters
from layerkit._graph.views import Layout, View, as_array
from layerkit.acceleration import layout

Array = jax.Array
# How each of several arrays is seen, or None where it is seen as it is.
Layouts = tuple[Layout | None, ...]

CUSTOM = ("custom_jvp_call", "custom_vjp_call")


class Runner(Protocol):
    def changes(self, graph: Graph) -> bool: ...

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]: ...


def hides_code(node: Node) -> bool:
    """Whether it has a custom derivative that may hold layers. That of an activation has none."""
    if node.name != "custom_jvp_call":
        return node.name == "custom_vjp_call"
    inner = node.bodies[0].walk()
    return not all(
        n.name in layout.ENTRYWISE or n.name in (*CUSTOM, "broadcast_in_dim") for n in inner
    )


def run(runner: Runner, node: Node, held: Sequence[Any]) -> Sequence[Any]:
    changes = hides_code(node) or any(map(runner.changes, node.bodies))
    views = [each for each in held if isinstance(each, View)]
    takes_views = node.name in (*CUSTOM, "remat2", "checkpoint")
    if takes_views and (changes or not all(view.is_in_order for view in views)):
        held = [each.expanded() if isinstance(each, View) else each for each in held]
        if node.name in CUSTOM:
            return _Custom(runner, node).apply(held)
        return _checkpoint(runner, node, held)
    arrays = list(map(as_array, held))
    if not changes:
        results = node.bind(arrays)
    elif node.name == "shard_map":
        options = versions.shard_map_options(node.params)
        results = list(jax.shard_map(_on_arrays(runner, node.bodies[0]), **options)(*arrays))
    else:
        jaxprs = tuple(
            _jaxpr(_on_arrays(runner, body), [v.aval for v in body.inputs]) for body in node.bodies
        )
        keys = body_parameters(node)
        results = node.bind(
            arrays, **dict(zip(keys, [jaxprs] if node.name == "cond" else jaxprs, strict=True))
        )
    return list(map(View.of, results)) if views and layout.is_viewable(node) else results


def _on_arrays(runner: Runner, body: Graph) -> Callable[..., tuple[Array, ...]]:
    return lambda *arrays: tuple(map(as_array, runner.run(body, arrays)))


def _jaxpr(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    # These equations take no jaxpr that has constants. The `jit` keeps them to itself.
    return jax.make_jaxpr(jax.jit(function))(*types)


def _split(held: Sequence[Any]) -> tuple[list[Array], Layouts]:
    pairs = [
        (each.memory, each.layout) if isinstance(each, View) else (each, None) for each in held
    ]
    return [array for array, _ in pairs], tuple(seen for _, seen in pairs)


def _join(arrays: Sequence[Array], layouts: Layouts) -> list[Any]:
    return [a if seen is None else View(a, seen) for a, seen in zip(arrays, layouts, strict=True)]


def _checkpoint(runner: Runner, node: Node, held: Sequence[Any]) -> list[Any]:
    arrays, layouts = _split(held)
    seen: list[Layouts] = []

    def body(*arrays: Array) -> list[Array]:
        results, result_layouts = _split(runner.run(node.bodies[0], _join(arrays, layouts)))
        seen.append(result_layouts)
        return results

    jaxpr, _ = versions.open_jaxpr(_jaxpr(body, list(map(jax.typeof, arrays))))
    return _join(node.bind(arrays, jaxpr=jaxpr), seen[0])


class _Custom:
    """A custom function of the views' memory, whose rule is the node's own, accelerated too."""

    def __init__(self, runner: Runner, node: Node) -> None:
        self.runner, self.node = runner, node
        self.layouts: Layouts = ()
        self.shapes: list[tuple[int, ...]] = []
        # How the body leaves its results: their layouts, and the shapes of their memory.
        self.results: list[tuple[Layout | None, tuple[int, ...]]] = []

    def apply(self, held: Sequence[Any]) -> list[Any]:
        arrays, self.layouts = _split(held)
        self.shapes = list(map(jnp.shape, arrays))
        function: Any
        if self.node.name == "custom_jvp_call":
            function = jax.custom_jvp(self._body)
            function.defjvp(self._jvp, symbolic_zeros=True)
        else:
            function = jax.custom_vjp(self._body)
            function.defvjp(self._forward, lambda backward, cts: backward(cts), symbolic_zeros=True)
        outputs = function(*arrays)
        return _join(outputs, tuple(seen for seen, _ in self.results))

    def _body(self, *arrays: Array) -> list[Array]:
        held = self.runner.run(self.node.bodies[0], _join(arrays, self.layouts))
        outputs, layouts = _split(
            [each.expanded() if isinstance(each, View) else each for each in held]
        )
        self.results = [(seen, jnp.shape(y)) for seen, y in zip(layouts, outputs, strict=True)]
        return outputs

    def _jvp(
        self, primals: Sequence[Array], tangents: Sequence[Any]
    ) -> tuple[list[Array], list[Any]]:
        self._learn_results(primals)
        moving = [
            i for i, t in enumerate(tangents) if type(t) is not SymbolicZero and _is_inexact(t)
        ]
        seen = _join([tangents[i] for i in moving], tuple(self.layouts[i] for i in moving))
        outputs, results = accelerated(
            self.runner, self.node.derivative(moving), _join(primals, self.layouts), seen
        )
        outputs, each = self._as_body_does(outputs), iter(results)
        return outputs, [
            _stored(next(each), *how) if _is_inexact(y) else zero_from_primal(y, True)
            for y, how in zip(outputs, self.results, strict=True)
        ]

    def _forward(self, *primals: Any) -> tuple[list[Array], Any]:
        moving = [i for i, p in enumerate(primals) if p.perturbed and _is_inexact(p.value)]
        values = [primal.value for primal in primals]
        self._learn_results(values)
        inputs = _join(values, self.layouts)
        outputs, pullback = accelerated(self.runner, self.node.derivative(moving), inputs, [])
        residuals, tree = jax.tree.flatten(pullback, _is_view)
        arrays, layouts = _split(residuals)
        backward = functools.partial(self._backward, moving, tree, layouts)
        return self._as_body_does(outputs), jax.tree_util.Partial(backward, arrays)

    def _backward(
        self, moving: list[int], tree: Any, layouts: Layouts, residuals: Any, cotangents: Any
    ) -> tuple[Array | None, ...]:
        seen = [
            _join([ad.zeros_like_aval(c.aval) if type(c) is SymbolicZero else c], (how,))[0]
            for c, (how, _), value in zip(cotangents, self.results, self.node.outputs, strict=True)
            if value.has_type(jnp.inexact)
        ]
        pullback = jax.tree.unflatten(tree, _join(residuals, layouts))
        gradients = accelerated(self.runner, lambda pullback, seen: pullback(seen), pullback, seen)
        stored = {
            index: _stored(gradient, self.layouts[index], self.shapes[index])
            for index, gradient in zip(moving, gradients, strict=True)
        }
        return tuple(map(stored.get, range(len(self.layouts))))

    def _learn_results(self, arrays: Sequence[Array]) -> None:
        """Under `disable_jit`, JAX calls a rule without ever calling the body."""
        if not self.results:
            jax.eval_shape(self._body, *arrays)

    def _as_body_does(self, held: Sequence[Any]) -> list[Array]:
        return [_stored(each, *how) for each, how in zip(held, self.results, strict=True)]


def accelerated(runner: Runner, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of arrays on pytrees that hold views too."""
    held, tree = jax.tree.flatten(args, _is_view)
    types = jax.tree.unflatten(tree, map(_type_as_seen, held))
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*types)
    return jax.tree.unflatten(jax.tree.structure(results), runner.run(WALKER.graph(jaxpr), held))


def _is_view(held: Any) -> bool:
    return isinstance(held, View)


def _type_as_seen(held: Any) -> Any:
    if not isinstance(held, View):
        return held
    aval = jax.typeof(held.memory)
    return aval.update(shape=held.shape, sharding=aval.sharding.update(spec=jax.P()))


def _stored(held: Any, seen: Layout | None, shape: tuple[int, ...]) -> Array:
    """The memory, of this shape, that is seen as `held` through that layout."""
    if seen is None:
        return as_array(held)
    view = View.of(held)
    return view.arranged_as(View(view.memory, seen)).array().reshape(shape)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)
