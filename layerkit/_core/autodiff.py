"""Gives a hand-written `custom_vjp` rule forward mode too.

A bare `custom_vjp` refuses `jvp`. `differentiable` wraps it in a `custom_jvp` whose tangent is
one linear primitive. Reverse mode transposes that primitive, which calls the rule's pullback.
Forward mode evaluates it, which differentiates the op's definition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from layerkit._core import identity
from layerkit._core.identity import is_float, jvp_skipping_zeros, of_some

Arrays = Sequence[jax.Array]


def differentiable(
    rule: Callable[..., Any],
    definition: Callable[..., Any],
    *,
    tangent: Callable[..., Any] | None = None,
    takes_any_batch: bool = False,
) -> Callable[..., Any]:
    """Returns `rule` as a jitted function that works under every transformation.

    Args:
      rule: a `custom_vjp` function `rule(spec, *args)` with `nondiff_argnums=(0,)`. `spec` is
        hashable, and `args` are pytrees of arrays. Its forward and backward functions must be
        differentiable: they call plain JAX, `dispatch.run` or other `differentiable` ops.
      definition: the same function in a form that `jax.jvp` accepts. It identifies the op in a
        jaxpr.
      tangent: a faster way to the output's tangent than `jax.jvp` of the definition. It is called
        as `tangent(spec, args, tangents)`, with None for each tangent that is zero.
      takes_any_batch: as in `identity.call`.
    """

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def op(spec: Any, *args: Any) -> Any:
        return rule(spec, *args)

    op.defjvp(functools.partial(_jvp_rule, rule, definition, tangent), symbolic_zeros=True)

    def call(spec: Any, *args: Any) -> Any:
        return identity.call(
            definition, op, spec, *vary_together(args), takes_any_batch=takes_any_batch
        )

    call.__name__ = definition.__name__
    return jax.jit(call, static_argnums=0)


def vary_together(tree: Any) -> Any:
    """Under `shard_map`, marks every leaf as varying over each mesh axis that any leaf does.

    A rule's gradient must have its argument's type. For replicated weights, the transpose of
    this cast is the sum over devices.
    """

    def varying(leaf: jax.Array) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(leaf), key=str))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def _jvp_rule(
    rule: Callable[..., Any],
    definition: Callable[..., Any],
    tangent: Callable[..., Any] | None,
    spec: Any,
    args: Any,
    arg_tangents: Any,
) -> Any:
    primals, tree = jax.tree.flatten(args)
    tangents = jax.tree.leaves(arg_tangents)
    count = len(primals)
    moving = [
        index
        for index in range(count)
        if type(tangents[index]) is not SymbolicZero and is_float(primals[index])
    ]

    def linearized(function: Callable[..., Any], primals: Arrays) -> Any:
        """`function` from the moving leaves to its float results, and where to evaluate it."""

        def flat(*leaves: jax.Array) -> Any:
            output = function(spec, *jax.tree.unflatten(tree, leaves))
            return list(filter(is_float, jax.tree.leaves(output))), output

        return of_some(flat, primals, moving), [primals[index] for index in moving]

    function, point = linearized(rule, primals)
    floats, vjp, output = jax.vjp(function, *point, has_aux=True)
    residuals, vjp_tree = jax.tree.flatten(vjp)
    types = tuple(jax.typeof(leaf).to_tangent_aval() for leaf in floats)

    # These two outlive the trace, so they take every array as an argument.
    def pushforward(constants: Arrays, tangents: Arrays) -> Arrays:
        if tangent is None:
            function, point = linearized(definition, constants[:count])
            return jax.jvp(function, point, list(tangents), has_aux=True)[1]
        sparse = jax.tree.unflatten(
            tree, map(dict(zip(moving, tangents, strict=True)).get, range(count))
        )
        return jax.tree.leaves(tangent(spec, jax.tree.unflatten(tree, constants[:count]), sparse))

    def pullback(constants: Arrays, cotangents: Arrays) -> Arrays:
        return list(jax.tree.unflatten(vjp_tree, constants[count : -len(types)])(list(cotangents)))

    results = iter(
        _tangent_p.bind(
            *primals,
            *residuals,
            *floats,
            *(tangents[index] for index in moving),
            pushforward=pushforward,
            pullback=pullback,
            constant_count=count + len(residuals) + len(floats),
            moving=tuple(moving),
            types=types,
        )
    )
    return output, jax.tree.map(
        lambda leaf: next(results) if is_float(leaf) else zero_from_primal(leaf, True), output
    )


def _evaluate(*args: jax.Array, pushforward: Any, constant_count: int, **_: Any) -> Arrays:
    return pushforward(args[:constant_count], args[constant_count:])


def _jvp(primals: Arrays, tangents: Any, **params: Any) -> Any:
    return jvp_skipping_zeros(functools.partial(_evaluate, **params), primals, tangents)


def _transpose(cotangents: Any, *args: Any, pullback: Any, constant_count: int, **_: Any) -> Any:
    gradients = pullback(args[:constant_count], [ad.instantiate_zeros(c) for c in cotangents])
    return [None] * constant_count + [
        gradient if ad.is_undefined_primal(arg) else None
        for arg, gradient in zip(args[constant_count:], gradients, strict=True)
    ]


def _batch(
    args: Any,
    axes: Any,
    *,
    pushforward: Any,
    pullback: Any,
    constant_count: int,
    moving: Any,
    types: Any,
) -> Any:
    # An explicit mesh axis may split the mapped axis, and then it does so in every array.
    size, mesh_axis = identity.mapped_axis(args, axes)
    constants, constant_axes = args[:constant_count], tuple(axes[:constant_count])
    # A shared tangent is broadcast, so that transposing sums its gradient over the batch.
    tangents = [
        batching.bdim_at_front(arg, axis, size, mesh_axis)
        for arg, axis in zip(args[constant_count:], axes[constant_count:], strict=True)
    ]
    outputs = _tangent_p.bind(
        *constants,
        *tangents,
        pushforward=jax.vmap(pushforward, (constant_axes, 0)),
        pullback=jax.vmap(pullback, (constant_axes, 0)),
        constant_count=constant_count,
        moving=moving,
        types=tuple(core.unmapped_aval(size, 0, aval, mesh_axis) for aval in types),
    )
    # An output that depends on no mapped argument is unmapped, and JAX needs its tangent to agree.
    # That is why the outputs are the last constants. Under `jacfwd` the tangents alone are mapped.
    pairs = zip(moving, axes[constant_count:], strict=True)
    if size == 0 or any(axes[index] is None and axis is not None for index, axis in pairs):
        return outputs, [0] * len(outputs)
    output_axes = [None if axis is None else 0 for axis in constant_axes[-len(types) :]]
    return [
        jax.lax.index_in_dim(output, 0, keepdims=False) if axis is None else output
        for output, axis in zip(outputs, output_axes, strict=True)
    ], output_axes


_tangent_p = core.Primitive("layerkit_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *_, types, **__: types)
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate))
