"""Checks that turn what users pass into arrays and plain Python values."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision
from jax.typing import DTypeLike

Size = int | np.integer | Sequence[int] | np.ndarray
Triple = tuple[int, int, int]

CHANNELS_LAST = "layerkit is channels-last: if x is (N, C, ...), use jnp.moveaxis(x, 1, -1)."

_PRESET_LEVELS = {
    **dict.fromkeys(("TF32_TF32_F32", "BF16_BF16_F32_X3"), Precision.HIGH),
    **dict.fromkeys(
        ("F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"),
        Precision.HIGHEST,
    ),
}


def as_array(op: str, name: str, value: Any) -> jax.Array:
    """Returns `value` as a JAX array of real numbers or booleans."""
    # Scans are often stored big-endian, which JAX refuses.
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{op}: {name} must be an array of numbers, got {type(value).__name__}. "
            "Pass a JAX or NumPy array."
        ) from error
    if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise TypeError(
            f"{op}: {name} must be real, got dtype {array.dtype}. "
            "Pass the real and imaginary parts as separate channels."
        )
    # Without jax_enable_x64, JAX keeps the low half of a NumPy array's 64-bit integers.
    is_integer = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    if is_integer and value.size and value.dtype != array.dtype:
        limits = np.iinfo(array.dtype)
        for extreme in (int(value.min()), int(value.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"{op}: {name} holds {extreme}, which {array.dtype} cannot. "
                    "Pass smaller values, or set jax_enable_x64."
                )
    return array


def as_flags(op: str, name: str, array: jax.Array) -> jax.Array:
    """Returns booleans, from booleans or integers.

    Floats have two conventions, in which all zeros means all false and all true.
    """
    if jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{op}: {name} must be booleans or integers, got dtype {array.dtype}. Pass "
            f"`{name} != 0` if zero means false, or `{name} >= 0` if it is additive, as in "
            "attention, where zero means true and a negative entry false."
        )
    return array.astype(bool)


def float_type(*arrays: jax.Array | None) -> np.dtype:
    """The type that the arrays promote to, or the default float if none is floating."""
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    # Strict promotion may refuse to mix the arrays, but not to take the mean of integers.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(dtype, float)


def accumulator_type(dtype: DTypeLike) -> np.dtype:
    """The type in which sums of `dtype` are kept: float32 at least."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, jnp.float32)


def _refuse_traced(op: str, name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be static, got the traced value {value}. "
            "Pass a Python value, or list the argument in jax.jit's static_argnames."
        )


def integer(op: str, name: str, value: Any, *, minimum: int | None = 1) -> int:
    """Returns a static integer of at least `minimum`."""
    _refuse_traced(op, name, value)
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}. Pass an int.")
    if minimum is not None and number < minimum:
        raise ValueError(f"{op}: {name} must be at least {minimum}, got {number}.")
    return number


def real(op: str, name: str, value: Any, *, minimum: float, maximum: float = np.inf) -> float:
    """Returns a static float from `minimum` to `maximum`."""
    _refuse_traced(op, name, value)
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}. Pass a float.")
    if not minimum <= float(number) <= maximum:
        raise ValueError(f"{op}: {name} must be from {minimum} to {maximum}, got {value!r}.")
    return float(number)


def flag(op: str, name: str, value: Any) -> bool:
    """Returns a static boolean."""
    _refuse_traced(op, name, value)
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{op}: {name} must be True or False, got {value!r}.")
    return bool(value)


def parameter_key(rngs: Any) -> jax.Array:
    """The next key for a parameter of an NNX module."""
    if not hasattr(rngs, "params"):
        raise TypeError(
            f"rngs must be an nnx.Rngs with a params or a default stream, got {rngs!r}. "
            "Pass rngs=nnx.Rngs(seed)."
        )
    return rngs.params()


def is_sequence(value: Any) -> bool:
    """Whether `value` holds several entries, as opposed to being one."""
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def triple(op: str, name: str, value: Any, *, minimum: int = 1) -> Triple:
    """Returns one static integer for each spatial axis, from one or three."""
    _refuse_traced(op, name, value)
    entries = tuple(value) if is_sequence(value) else (value,) * 3
    if len(entries) != 3:
        raise ValueError(
            f"{op}: {name} has {len(entries)} entries, {value!r}. "
            "Pass one int, or three for (D, H, W)."
        )
    depth, height, width = (integer(op, name, entry, minimum=minimum) for entry in entries)
    return depth, height, width


def matmul_precision(op: str, precision: Any) -> Any:
    """Returns `precision` as None, or as a hashable pair of `jax.lax.Precision`.

    None stands for `jax.default_matmul_precision`. That is read now, so that it becomes part of
    the call's description, and holds for a gradient that is traced after the context has ended.
    """
    if precision is None:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if precision is None:
        return None
    if isinstance(precision, str):
        precision = DotAlgorithmPreset.__members__.get(precision, precision)
    if isinstance(precision, DotAlgorithm | DotAlgorithmPreset):
        precision = _precision_of(precision)
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    try:
        left, right = (Precision(entry) for entry in pair)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{op}: unknown precision {precision!r}. Pass None, 'default', 'high', 'highest', "
            "a jax.lax.Precision, or a dot algorithm such as 'F32_F32_F32'."
        ) from error
    return left, right


def _precision_of(algorithm: DotAlgorithm | DotAlgorithmPreset) -> Precision:
    """The level that is as exact as a dot algorithm. XLA's convolutions know only the levels."""
    if isinstance(algorithm, DotAlgorithmPreset):
        return _PRESET_LEVELS.get(algorithm.name, Precision.DEFAULT)
    types = algorithm.lhs_precision_type, algorithm.rhs_precision_type
    is_wide = max(np.dtype(dtype).itemsize for dtype in types) >= 4
    is_in_parts = algorithm.num_primitive_operations > 1
    return Precision.HIGHEST if is_wide or is_in_parts else Precision.DEFAULT
