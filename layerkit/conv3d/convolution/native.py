"""The three convolutions as calls of the C++ kernels in `csrc/conv`."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.native import Library, Options
from layerkit.conv3d.convolution.definition import ConvSpec

_MOST_PLAN_BYTES = 1 << 16
_LINE_FLOATS = 16


def conv(
    library: Library, spec: ConvSpec, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    return _correlate(library, spec, x, kernel, bias, transposed=False)


def transpose(
    library: Library, spec: ConvSpec, y: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    return _correlate(library, spec, y, kernel, bias, transposed=True)


def _correlate(
    library: Library,
    spec: ConvSpec,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    transposed: bool,
) -> jax.Array:
    shape = output_shape(spec, x, kernel, transposed=transposed)
    name, result = "conv_transpose" if transposed else "conv", jax.ShapeDtypeStruct(shape, x.dtype)
    packed, settings = weights(library, spec, x, kernel, transposed=transposed)
    inputs = x, kernel, *([] if bias is None else [bias]), *packed
    settings = {**settings, "has_bias": bias is not None}
    return library.call(name, [result], *inputs, options=settings, sample_inputs=1)[0]


def weights(
    library: Library, spec: ConvSpec, x: jax.Array, kernel: jax.Array, *, transposed: bool
) -> tuple[Sequence[jax.Array], Options]:
    """The packed weights, if a frozen model will keep them, and the options of their reader."""
    if not (library.is_frozen and x.size and kernel.size):
        return [], options(spec)
    of = "conv_transpose" if transposed else "conv"
    described = _described(spec, of, len(x), kernel.shape[3] * spec.groups, kernel.shape[4])
    kept = {"kept_for_samples": len(x)}
    lines = _packed_lines(library, tuple((described | kept).items()))
    result = jax.ShapeDtypeStruct((lines, _LINE_FLOATS), jnp.float32)
    packed = library.call("conv_pack", [result], kernel, options=described | kept)
    return packed, {**options(spec), **kept}


@functools.lru_cache(maxsize=1024)
def _packed_lines(library: Library, settings: tuple[tuple[str, Any], ...]) -> int:
    with jax.core.eval_context():
        result = jax.ShapeDtypeStruct((), jnp.int32)
        return int(library.call("conv_packed_size", [result], options=dict(settings))[0])


def _described(spec: ConvSpec, of: str, batch: int, inputs: int, outputs: int) -> dict[str, Any]:
    """The options that stand for a call's arrays."""
    return {
        **options(spec),
        "of": of,
        "x_shape": (batch, *spec.geometry.size, inputs),
        "kernel_shape": (*spec.geometry.window, inputs // spec.groups, outputs),
        "y_shape": (batch, *spec.geometry.output_size, outputs),
    }


def kernel_grad(
    library: Library,
    spec: ConvSpec,
    x: jax.Array,
    dy: jax.Array,
    affines: tuple[Sequence[jax.Array], Sequence[jax.Array]] = ((), ()),
    fused: Options | None = None,
) -> jax.Array:
    """`affines` and `fused` say what is done to `x` and `dy` as they are read."""
    shape = (*spec.geometry.window, x.shape[-1] // spec.groups, dy.shape[-1])
    # The shares of several devices are added before they are rounded. XLA would copy any result but
    # a flat one to give it the axes of size 1 of a pointwise kernel in PyTorch's layout.
    row = jax.ShapeDtypeStruct([math.prod(shape)], x.dtype if library.devices == 1 else jnp.float32)
    inputs = x, *affines[0], dy, *affines[1]
    settings = {**options(spec), **(fused or {}), "kernel_shape": shape}
    batch_axes = [0] * len(inputs), [None]
    (result,) = library.call(
        "conv_kernel_grad", [row], *inputs, options=settings, batch_axes=batch_axes
    )
    return result.reshape(shape)


def output_shape(
    spec: ConvSpec, x: jax.Array, kernel: jax.Array, *, transposed: bool
) -> tuple[int, ...]:
    if transposed:
        return x.shape[0], *spec.geometry.size, kernel.shape[-2] * spec.groups
    return x.shape[0], *spec.geometry.output_size, kernel.shape[-1]


def bias_grad(library: Library, spec: ConvSpec, dy: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct(dy.shape[-1:], jnp.float32)
    # In any other shape than the convolutions read it in, XLA would compute `dy` a second time.
    return library.call("column_sums", [result], dy, batch_axes=([0], [None]))[0]


def plan(
    library: Library,
    spec: ConvSpec,
    of: Literal["conv", "conv_transpose", "conv_kernel_grad"],
    *,
    batch: int,
    inputs: int,
    outputs: int,
    threads: int,
) -> str:
    """The text of the plan that a kernel would run, for tests and tuning. It takes no arrays.

    `inputs` and `outputs` count all the channels of the convolution's `x` and `y`.
    """
    if min(batch, inputs // spec.groups, outputs // spec.groups, threads) < 1:
        raise ValueError(
            f"plan: got {batch=}, {inputs=}, {outputs=} and {threads=}. Pass at least one sample, "
            f"one thread, and one channel for each of the {spec.groups} groups."
        )
    settings = _described(spec, of, batch, inputs, outputs) | {"threads": threads}
    result = jax.ShapeDtypeStruct((_MOST_PLAN_BYTES,), jnp.uint8)
    (text,) = library.call("conv_plan", [result], options=settings)
    return np.asarray(text).tobytes().rstrip(b"\0").decode()


def options(spec: ConvSpec) -> Options:
    return {
        **spec.geometry.options,
        "groups": spec.groups,
        "exact": spec.is_exact,
        # For whoever works on the kernels (docs/kernels.md). They are read as a call is compiled.
        "print_plan": os.environ.get("LAYERKIT_DEBUG_PRINT_PLANS") == "1",
        "force_plan": os.environ.get("LAYERKIT_DEBUG_FORCE_PLAN", ""),
    }
