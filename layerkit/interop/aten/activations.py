"""Activations, with PyTorch's slopes at their kinks."""

import jax
import jax.numpy as jnp

from layerkit.interop.aten.table import Array, translates

# Those that `accelerate` fuses with a convolution or a norm keep half types, as the kernels do.
translates("relu", keeps_half=True)(lambda x: jax.nn.relu(x))
translates("sigmoid", promotes=True)(lambda x: jax.nn.sigmoid(x))
translates("silu", keeps_half=True)(lambda x: jax.nn.silu(x))
translates("mish")(lambda x: jax.nn.mish(x))
translates("log_sigmoid")(lambda x: jax.nn.log_sigmoid(x))
translates("selu")(lambda x: jax.nn.selu(x))
translates("glu")(lambda x, axis: jax.nn.glu(x, axis))
translates("threshold")(lambda x, threshold, value: jnp.where(x <= threshold, value, x))
translates("hardshrink")(lambda x, bound: jnp.where(jnp.abs(x) <= bound, 0, x))
translates("softshrink")(
    lambda x, bound: jnp.where(jnp.abs(x) <= bound, 0, x - bound * jnp.sign(x))
)


@translates("leaky_relu _prelu_kernel", keeps_half=True)
def leaky_relu(x: Array, slope: float | Array) -> Array:
    return jnp.where(x > 0, x, slope * x)


@translates("prelu", keeps_half=True)
def prelu(x: Array, slopes: Array) -> Array:
    shape = () if slopes.size == 1 else (1, -1, *[1] * (x.ndim - 2))
    return leaky_relu(x, slopes.reshape(shape))


@translates("elu")
def elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    negative = alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, negative)


@translates("gelu", keeps_half=True)
def gelu(x: Array, *, approximate: str) -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@translates("hardtanh")
def hardtanh(x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@translates("softplus")
def softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@translates("softmax _softmax special_softmax", promotes=True)
def softmax(x: Array, axis: int, _: object = None) -> Array:
    return jax.nn.softmax(x, axis if x.ndim else None)


@translates("_safe_softmax", promotes=True)
def safe_softmax(x: Array, axis: int, _: object = None) -> Array:
    """A row that is all minus infinity gives zeros."""
    is_hidden = (x == -jnp.inf).all(axis if x.ndim else None, keepdims=True)
    return jnp.where(is_hidden, 0, softmax(jnp.where(is_hidden, 0, x), axis))


@translates("log_softmax _log_softmax special_log_softmax", promotes=True)
def log_softmax(x: Array, axis: int, _: object = None) -> Array:
    return jax.nn.log_softmax(x, axis if x.ndim else None)


translates("celu")(lambda x, alpha: elu(x, alpha, 1, 1 / alpha))
translates("relu6")(lambda x: hardtanh(x, 0, 6))
translates("hardsigmoid")(lambda x: hardtanh(x + 3, 0, 6) / 6)
translates("hardswish")(lambda x: x * hardtanh(x + 3, 0, 6) / 6)
