"""Lets XLA run a native kernel on each device's own samples.

XLA can partition a foreign call along leading axes that all its operands and results share, and
the handler loops over such axes anyway, for `vmap`. So the batch is cut into parts along a new
leading axis. Unlike `custom_partitioning`, this puts no Python callback in the program, so the
persistent compilation cache finds it again.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

# The axis that counts samples, in each input and in each result. An input with None is shared
# by all samples, and a result with None is a sum over them.
BatchAxes = tuple[Sequence[int | None], Sequence[int | None]]


def call_in_parts(
    target: str,
    results: Sequence[jax.ShapeDtypeStruct],
    inputs: Sequence[jax.Array],
    attributes: Mapping[str, Any],
    batch_axes: BatchAxes,
    devices: int,
) -> list[jax.Array]:
    """Calls the foreign function `target` on equal parts of the batch, and joins the results."""
    input_axes, result_axes = batch_axes
    pairs = list(zip(inputs, input_axes, strict=True))
    samples = next(array.shape[axis] for array, axis in pairs if axis is not None)
    # However the mesh splits the batch evenly, each device gets whole parts.
    parts = math.gcd(samples, devices)

    def of_part(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
        return tuple(size // parts if index == axis else size for index, size in enumerate(shape))

    def split(array: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return jnp.broadcast_to(array, (parts, *array.shape))
        shape = of_part(array.shape, axis)
        return jnp.moveaxis(array.reshape(*shape[:axis], parts, *shape[axis:]), axis, 0)

    outputs = _call_p.bind(
        *(split(array, axis) for array, axis in pairs),
        results=tuple(
            ((parts, *of_part(result.shape, axis)), result.dtype)
            for result, axis in zip(results, result_axes, strict=True)
        ),
        shared_axes=1,
        lowering=functools.partial(_lower_call, target, attributes),
    )
    return [
        output.sum(0) if axis is None else jnp.moveaxis(output, 0, axis).reshape(result.shape)
        for output, result, axis in zip(outputs, results, result_axes, strict=True)
    ]


def _result_types(first: Any, *_: Any, results: Any, **__: Any) -> list[Any]:
    # Under `shard_map`, the results vary over the mesh as the first input does.
    layout = first.sharding.update(spec=jax.P())
    return [first.update(shape=shape, dtype=dtype, sharding=layout) for shape, dtype in results]


def _batch(args: Any, axes: Any, *, results: Any, shared_axes: int, lowering: Any) -> Any:
    """A mapped axis may be the one that the mesh splits, so every operand gets it."""
    pairs = list(zip(args, axes, strict=True))
    size = next(arg.shape[axis] for arg, axis in pairs if axis is not None)
    outputs = _call_p.bind(
        *(batching.bdim_at_front(arg, axis, size) for arg, axis in pairs),
        results=tuple(((size, *shape), dtype) for shape, dtype in results),
        shared_axes=shared_axes + 1,
        lowering=lowering,
    )
    return outputs, [0] * len(outputs)


def _lower_call(
    target: str, attributes: Mapping[str, Any], ctx: Any, args: Any, shared_axes: int
) -> Any:
    advice = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(shared_axes)}),
        "sdy.sharding_rule": _sharding_rule(ctx.avals_in, ctx.avals_out, shared_axes),
    }
    return jax.ffi.ffi_lowering(target, extra_attributes=advice)(ctx, *args, **attributes)


def _sharding_rule(inputs: Sequence[Any], results: Sequence[Any], shared_axes: int) -> Any:
    """Tells Shardy that the leading axes of all arrays are split alike, and no others are tied."""
    sizes = list(inputs[0].shape[:shared_axes])

    def factors(array: Any) -> str:
        first = len(sizes)
        sizes.extend(array.shape[shared_axes:])
        return f"[{', '.join(map(_factor, [*range(shared_axes), *range(first, len(sizes))]))}]"

    left, right = (", ".join(map(factors, arrays)) for arrays in (inputs, results))
    listed = ", ".join(f"{_factor(index)}={size}" for index, size in enumerate(sizes))
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<({left})->({right}) {{{listed}}}, custom>")


def _factor(index: int) -> str:
    """Shardy names its factors `i` to `z`, and then `z_1`, `z_2` and so on."""
    past_z = ord("i") + index - ord("z")
    return f"z_{past_z}" if past_z > 0 else chr(ord("i") + index)


_call_p = core.Primitive("layerkit_call_in_parts")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_call_p] = _batch
mlir.register_lowering(
    _call_p, lambda ctx, *args, shared_axes, lowering, **_: lowering(ctx, args, shared_axes)
)
