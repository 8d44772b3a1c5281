"""The entries of a state dict as NumPy arrays, and what makes one unfit for a variable."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerkit.interop.layouts import Source
from layerkit.interop.modules import Frozen

# For each key of the module, the entries of the state dict that would fill it.
EntriesByKey = dict[str, dict[str, Any]]


def as_numpy(value: Any) -> np.ndarray:
    """Half types become float32: NumPy cannot take PyTorch's bfloat16, and biases are summed."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_narrow else value).numpy()
    array = np.asarray(value)
    is_narrow = array.itemsize < 4 and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(np.float32) if is_narrow else array


def complaint(key: str, value: Any, source: Source) -> str | None:
    """Why the entry at `key` cannot fill the source's variable, if it cannot."""
    quantised = f"quantised: {key} is {{}}, for a float weight. Pass the dequantised weights"
    if getattr(value, "is_quantized", False):
        return quantised.format(value.dtype)
    try:
        array = as_numpy(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind in "OSU":
        return f"not an array of numbers: {key} is a {type(value).__name__}"
    variable = source.variable
    is_float_weight = isinstance(variable, nnx.Param | Frozen) and jnp.issubdtype(
        variable.get_value().dtype, jnp.floating
    )
    # Wider integers are whole numbers that were written without a decimal point.
    if is_float_weight and array.dtype.kind in "iu" and array.itemsize < 4:
        return quantised.format(array.dtype)
    if array.shape == source.shape:
        return None
    misshapen = f"misshapen: {key} is {array.shape}, but must be {source.shape}"
    if array.ndim == 1 and variable.shape == () and source.shape == (1,):
        remedy = f"nnx.PReLU(jnp.zeros({array.size}))"
        return f"{misshapen}. For a slope for each channel, build {remedy}"
    return misshapen
