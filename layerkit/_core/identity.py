"""Gives each call of an op an identity in a jaxpr.

The call is one primitive that carries the op, its description and its jaxpr. So code that reads a
jaxpr knows layerkit's ops for what they are, and never by a name that a user's function may share.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]


def call(
    op: Callable[..., Any],
    function: Callable[..., Any],
    spec: Any,
    *args: Any,
    takes_any_batch: bool = False,
) -> Any:
    """Computes `function(spec, *args)`, which a jaxpr shows as the op with the definition `op`.

    `takes_any_batch` promises that the first of `args` holds the weights, and that every other leaf
    and every result leads with any number of batch axes. A `vmap` that shares the weights then adds
    one of those, so that their gradient is one sum, and not one for each sample.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat(*leaves: jax.Array) -> Any:
        return function(spec, *jax.tree.unflatten(tree, leaves))

    jaxpr, results = jax.make_jaxpr(flat, return_shape=True)(*leaves)
    outputs = op_p.bind(
        *leaves,
        op=op,
        spec=spec,
        tree=tree,
        mapped=False,
        body=jaxpr,
        on_any_batch=function if takes_any_batch else None,
    )
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def jvp_skipping_zeros(function: Callable[..., Arrays], primals: Arrays, tangents: Any) -> Any:
    """`jax.jvp` with the conventions of a primitive's rule, in which zeros are symbolic."""
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    outputs, output_tangents = jax.jvp(
        of_some(function, primals, moving),
        [primals[index] for index in moving],
        [tangents[index] for index in moving],
    )
    return outputs, [
        tangent if is_float(output) else ad.Zero(jax.typeof(output).to_tangent_aval())
        for output, tangent in zip(outputs, output_tangents, strict=True)
    ]


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def of_some(function: Callable[..., Any], args: Arrays, indices: list[int]) -> Callable[..., Any]:
    """`function` of the arguments at `indices`, with the others fixed."""

    def partial(*some: jax.Array) -> Any:
        given = dict(zip(indices, some, strict=True))
        return function(*(given.get(index, arg) for index, arg in enumerate(args)))

    return partial


def _evaluate(*args: jax.Array, body: Any, **_: Any) -> Arrays:
    return core.jaxpr_as_fun(body)(*args)


def _jvp(primals: Arrays, tangents: Any, *, body: Any, **_: Any) -> Any:
    return jvp_skipping_zeros(core.jaxpr_as_fun(body), primals, tangents)


def _transpose(cotangents: Any, *args: Any, body: Any, **_: Any) -> Any:
    """JAX transposes only what is linear, and that has the same pullback at every point."""
    linear = [index for index, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    zeros = [ad.zeros_like_aval(args[index].aval) for index in linear]
    _, pullback = jax.vjp(of_some(core.jaxpr_as_fun(body), args, linear), *zeros)
    gradients = pullback([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    return list(map(dict(zip(linear, gradients, strict=True)).get, range(len(args))))


def _batch(args: Any, axes: Any, *, body: Any, **params: Any) -> Any:
    weights = params["tree"].children()[0].num_leaves
    if params["on_any_batch"] and not params["mapped"] and set(axes[:weights]) <= {None}:
        return _add_batch_axis(args, axes, weights, **params)
    output_axes: list[int | None] = []

    def mapped(*args: jax.Array) -> Arrays:
        # An output that depends on no mapped argument must stay unmapped, as a state's carry does.
        outputs, found = _vmap_finding_axes(core.jaxpr_as_fun(body), args, tuple(axes))
        output_axes[:] = found
        return outputs

    body = jax.make_jaxpr(mapped)(*args)
    return op_p.bind(*args, **params | {"mapped": True, "body": body}), output_axes


def _add_batch_axis(
    args: Any,
    axes: Any,
    weights: int,
    *,
    op: Any,
    on_any_batch: Any,
    spec: Any,
    tree: Any,
    **_: Any,
) -> Any:
    along = mapped_axis(args, axes)
    pairs = zip(args[weights:], axes[weights:], strict=True)
    leaves = [*args[:weights], *(batching.bdim_at_front(*pair, *along) for pair in pairs)]
    results = call(op, on_any_batch, spec, *tree.unflatten(leaves), takes_any_batch=True)
    outputs = jax.tree.leaves(results)
    return outputs, [0] * len(outputs)


def mapped_axis(args: Arrays, axes: Any) -> tuple[int, Any]:
    """The length of the axis that `vmap` maps, and the explicit mesh axis that may split it."""
    mapped, along = next(pair for pair in zip(args, axes, strict=True) if pair[1] is not None)
    return mapped.shape[along], jax.typeof(mapped).sharding.spec[along]


def _vmap_finding_axes(function: Callable[..., Arrays], args: Arrays, axes: Any) -> Any:
    """`vmap`, which maps just those outputs that depend on a mapped argument."""
    found: list[int | None] = []

    def sorted_outputs(*args: jax.Array) -> tuple[Arrays, Arrays]:
        outputs = function(*args)
        is_mapped = _are_mapped(*args, *outputs)[len(args) :]
        found[:] = [0 if each else None for each in is_mapped]
        pairs = list(zip(outputs, is_mapped, strict=True))
        return [y for y, each in pairs if each], [y for y, each in pairs if not each]

    mapped, shared = map(iter, jax.vmap(sorted_outputs, axes, (0, None))(*args))
    return [next(shared if axis is None else mapped) for axis in found], found


def _are_mapped(*arrays: jax.Array) -> list[bool]:
    """For each array, whether the innermost `vmap` maps it. It must map at least one."""
    answer = [False] * len(arrays)
    _probe_p.bind(*arrays, answer=functools.partial(answer.__setitem__, slice(None)))
    return answer


def _answer_probe(args: Any, axes: Any, *, answer: Callable[[Any], None]) -> Any:
    answer([axis is not None for axis in axes])
    return [], []


op_p = core.Primitive("layerkit_op")
op_p.multiple_results = True
op_p.def_impl(_evaluate)
op_p.def_abstract_eval(lambda *_, body, **__: body.out_avals)
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
batching.primitive_batchers[op_p] = _batch
mlir.register_lowering(op_p, mlir.lower_fun(_evaluate))

_probe_p = core.Primitive("layerkit_probe")
_probe_p.multiple_results = True
_probe_p.def_abstract_eval(lambda *_, **__: [])
batching.primitive_batchers[_probe_p] = _answer_probe
