"""Fourier transforms. PyTorch writes all of `torch.fft`, and `stft`, with these three."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten.slopes import scale_gradient
from layerkit.interop.aten.table import Array, Result, translates

# PyTorch numbers its scalings: none, by the root of the size, and by the size.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = ("forward", "ortho", "backward")


@translates("_fft_r2c")
def real_fft(x: Array, axes: Sequence[int], scaling: int, is_one_sided: bool) -> Array:
    transform = jnp.fft.rfftn if is_one_sided else jnp.fft.fftn
    return transform(x, axes=axes, norm=_FORWARD_NORMS[scaling])


@translates("_fft_c2r")
def inverse_real_fft(
    x: Array, axes: Sequence[int], scaling: int, _: int, *, result: Result
) -> Array:
    sizes = [result.shape[axis] for axis in axes]
    return jnp.fft.irfftn(x, sizes, axes, _INVERSE_NORMS[scaling])


@translates("_fft_c2c")
def complex_fft(x: Array, axes: Sequence[int], scaling: int, is_forward: bool) -> Array:
    if is_forward:
        return jnp.fft.fftn(x, axes=axes, norm=_FORWARD_NORMS[scaling])
    return jnp.fft.ifftn(x, axes=axes, norm=_INVERSE_NORMS[scaling])


translates("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
translates("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))


@translates("polar")
def polar(size: Array, angle: Array) -> Array:
    """PyTorch reads the size's slope from the result's direction, and so has none at zero."""
    size = scale_gradient(size, (size != 0).astype(size.dtype))
    return lax.complex(size * jnp.cos(angle), size * jnp.sin(angle))
