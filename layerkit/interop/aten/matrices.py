"""Inverses, determinants and factorisations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from layerkit.interop.aten import checks
from layerkit.interop.aten.table import Array, translates

translates("linalg_matrix_exp matrix_exp")(lambda x: jax.scipy.linalg.expm(x))
translates("linalg_det det")(lambda x: jnp.linalg.det(x) if x.size else jnp.ones(x.shape[:-2]))
translates("linalg_slogdet slogdet")(lambda x: jnp.linalg.slogdet(x))


@translates("logdet")
def log_determinant(x: Array) -> Array:
    sign, logarithm = jnp.linalg.slogdet(x)
    return logarithm + jnp.log(sign if jnp.iscomplexobj(x) else lax.stop_gradient(sign))


def _unless_singular(solution: Array, *operands: Array) -> Array:
    """JAX divides by a zero pivot, where PyTorch raises."""
    is_excused = ~jnp.stack([jnp.isfinite(x).all() for x in operands]).all()
    complaint = "a matrix is singular, so it has no inverse. Add a multiple of the identity to it."
    return checks.provided(jnp.isfinite(solution) | is_excused, solution, complaint)


translates("linalg_inv inverse")(lambda x: _unless_singular(jnp.linalg.inv(x), x))


@translates("linalg_solve")
def solve(matrix: Array, x: Array, *, left: bool) -> Array:
    if x.ndim == 1 or x.shape == matrix.shape[:-1]:
        solution = jnp.linalg.solve(matrix, x[..., None])[..., 0]
    else:
        solution = jnp.linalg.solve(matrix, x) if left else jnp.linalg.solve(matrix.mT, x.mT).mT
    return _unless_singular(solution, matrix, x)


@jax.custom_jvp
def _hermitian(x: Array) -> Array:
    """PyTorch reads the lower triangle alone, but its gradient is that of a symmetric matrix."""
    return jnp.tril(x) + jnp.tril(x, -1).mT.conj()


_hermitian.defjvp(lambda x, tangent: (_hermitian(*x), tangent[0]))


@translates("linalg_cholesky")
def cholesky(x: Array, *, upper: bool) -> Array:
    factor = jnp.linalg.cholesky(_hermitian(x.mT.conj() if upper else x))
    complaint = (
        "a matrix is not positive definite, so it has no Cholesky factor. Add a multiple of the "
        "identity to it."
    )
    factor = checks.provided(~jnp.isnan(factor), factor, complaint)
    return factor.mT.conj() if upper else factor


@translates("linalg_householder_product")
def householder_product(reflectors: Array, scales: Array) -> Array:
    """`H₁ H₂ …` with `Hᵢ = I − τᵢ vᵢ vᵢᴴ`. JAX's own has no derivative."""
    identity = jnp.eye(reflectors.shape[-2], reflectors.shape[-1], dtype=reflectors.dtype)
    vectors = (jnp.tril(reflectors, -1) + identity)[..., : scales.shape[-1]]

    def reflect(product: Array, reflection: Any) -> tuple[Array, None]:
        vector, scale = reflection
        row = scale[..., None, None] * (vector[..., None, :].conj() @ product)
        return product - vector[..., None] * row, None

    reflections = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(scales, -1, 0)
    start = jnp.broadcast_to(identity, reflectors.shape)
    return lax.scan(reflect, start, reflections, reverse=True)[0]
