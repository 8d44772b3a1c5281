"""Powers, logarithms, angles and special functions, with PyTorch's values and slopes at poles."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from layerkit.interop.aten.elementwise import binary, fitted, unary
from layerkit.interop.aten.slopes import nonzero, with_slopes
from layerkit.interop.aten.table import Array, is_integer, translates


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


def _trigamma(x: Array) -> Array:
    """JAX's holds for positive numbers only, so the others are reflected."""
    is_reflected = x < 0.5
    y = special.polygamma(1, jnp.where(is_reflected, 1 - x, x))
    return jnp.where(is_reflected, jnp.square(jnp.pi / jnp.sin(jnp.pi * (x - x.round()))) - y, y)


_AS_IN_NUMPY = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p sin sinc sinh sqrt"
for _name, _function in {
    **{name: getattr(jnp, name) for name in (*_AS_IN_NUMPY.split(), "tan", "tanh")},
    # JAX's own goes through the natural logarithm, and misses the powers of two.
    "exp2": functools.partial(jnp.power, 2.0),
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": with_slopes(_digamma, lambda x, _: [_trigamma(x)]),
    "i0": with_slopes(special.i0, lambda x, _: [special.i1(x)]),
}.items():
    translates(_name, promotes=True)(unary(_function))


def _snapped(logarithm: Callable[[Array], Array], base: float, x: Array) -> Array:
    """JAX scales the natural logarithm, which makes `log2(8192)` a bit or two less than 13."""
    y = logarithm(x)
    whole = jnp.round(y)
    return jnp.where(jnp.abs(y - whole) <= 1.5 * jnp.finfo(x.dtype).eps * jnp.abs(whole), whole, y)


def _from_nearest_power(logarithm: Callable[[Array], Array], base: float, x: Array) -> Array:
    """It is ten times as slow, and right for the neighbours of a power too."""
    most = math.floor(-math.log(jnp.finfo(x.dtype).tiny, base))
    whole = jnp.round(logarithm(x))
    whole = jnp.where(jnp.abs(whole) < most, whole, 0)
    return whole + logarithm(x / jnp.power(base, whole))


def _logarithm(method: Callable[..., Array], plain: Any, base: float) -> Callable[[Array], Array]:
    of_real = with_slopes(
        functools.partial(method, plain, base), lambda x, _: [1 / (x * math.log(base))]
    )
    return lambda x: plain(x) if jnp.iscomplexobj(x) else of_real(x)


for _base, _function in ((2, jnp.log2), (10, jnp.log10)):
    _exactly = _logarithm(_from_nearest_power, _function, float(_base))
    translates(f"log{_base}", promotes=True, exactly=_exactly)(
        _logarithm(_snapped, _function, float(_base))
    )


def _angle_slopes(y: Array, x: Array, _: Array) -> tuple[Array, Array]:
    """Both are zero at the origin."""
    square = nonzero(x * x + y * y)
    return x / square, -y / square


_atan2 = with_slopes(jnp.atan2, _angle_slopes)


@translates("angle")
def angle(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return _atan2(x.imag, x.real)
    return lax.stop_gradient(jnp.where(jnp.isnan(x), x, jnp.pi * (x < 0)))


def _times_logarithm(logarithm: Callable[[Array], Array], pole: float) -> Callable[..., Array]:
    """`x · logarithm(y)`, which is zero where `x` is."""
    return with_slopes(
        lambda x, y: jnp.where((x == 0) & ~jnp.isnan(y), 0, x * logarithm(y)),
        lambda x, y, _: (jnp.where((x == 0) & (y <= pole), 0, logarithm(y)), x / (y - pole)),
    )


# Slopes from the operands' difference stay accurate where the operands are large.
log_add_exp = with_slopes(
    jnp.logaddexp,
    lambda x, y, _: [jax.nn.sigmoid(jnp.where(x == y, 0, d)) for d in (x - y, y - x)],
)

for _name, _function in {
    "atan2": _atan2,
    "hypot": jnp.hypot,
    "xlogy": _times_logarithm(jnp.log, 0),
    "special_xlog1py": _times_logarithm(jnp.log1p, -1),
}.items():
    translates(_name, promotes=True)(binary(_function))

# For complex numbers, JAX takes another branch of the logarithm than PyTorch.
translates("logaddexp", promotes=True, unless=lambda x, y: x.is_complex() or y.is_complex())(
    binary(log_add_exp)
)


def _power_slopes(x: Array, exponent: Array, y: Array) -> tuple[Array, Array]:
    by_base = jnp.where(exponent == 0, 0, exponent * jnp.power(x, exponent - 1))
    return by_base, jnp.where((x == 0) & (exponent.real >= 0), 0, y * jnp.log(x))


def _float_power(x: Array, exponent: Array) -> Array:
    y = jnp.power(x, exponent)
    if not jnp.iscomplexobj(x):
        return y
    return jnp.where(x == 0, jnp.where(exponent.real > 0, 0, jnp.nan), y)


def _integer_power(x: Any, exponent: Array) -> Array:
    """By squaring. JAX's own reads six bits of the exponent, and takes none for negative."""
    x, exponent = jnp.broadcast_arrays(jnp.asarray(x, exponent.dtype), exponent)
    y, square = jnp.ones_like(x), x
    for bit in range(8 * exponent.dtype.itemsize):
        y, square = jnp.where((exponent >> bit) & 1, y * square, y), square * square
    return jnp.where((exponent < 0) & (jnp.abs(x) != 1), 0, y)


@translates("pow", promotes=True)
def power(x: Any, exponent: Any) -> Array:
    """A square is written as one, so that `explain` knows a variance when it sees it."""
    if is_integer(exponent):
        return _integer_power(fitted(x, exponent), exponent)
    if isinstance(exponent, Array):
        return with_slopes(_float_power, _power_slopes)(fitted(x, exponent), exponent)
    if isinstance(exponent, float) and exponent.is_integer():
        exponent = int(exponent)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return jnp.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    if is_integer(x) and exponent < 0:
        raise ValueError(
            f"from_torch: an integer is raised to the power {exponent}, which PyTorch refuses too. "
            "Make it a float first."
        )
    return jnp.power(x, exponent)
