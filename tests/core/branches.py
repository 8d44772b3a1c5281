"""Runs native kernels in parallel branches, and prints a digest of each distinct result."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from layerkit import accelerate
from layerkit.conv3d import conv3d, conv_transpose3d, max_pool3d
from layerkit.norm import batch_norm_train


def branch(x, kernel, bias):
    y, pullback = jax.vjp(conv3d, x, kernel, bias)
    up, up_pullback = jax.vjp(lambda *args: conv_transpose3d(*args, strides=2), x, kernel)
    pooled, pool_pullback = jax.vjp(lambda x: max_pool3d(x, 3, strides=2), up)
    # Winograd's method gives up on a sample with an infinity.
    spoilt, spoilt_pullback = jax.vjp(
        conv3d, jnp.vstack([x, x.at[0, 9, 9, 9, 0].set(np.inf)]), kernel
    )
    again = jax.tree.map(jnp.nan_to_num, (spoilt, spoilt_pullback(jnp.vstack([y, y]))))
    return y, pullback(y), up_pullback(up), pool_pullback(pooled), batch_norm_train(up)[1:], again


def transformer(x, kernel):
    """Attention with a bias and grouped heads, dense layers, and a depthwise convolution."""
    x = conv3d(x, kernel[..., :1, :], feature_group_count=24).reshape(7, 544, 24)
    heads = (jax.nn.standardize(x) @ kernel[0, 0].reshape(72, 24).T).reshape(7, 544, 6, 12)
    bias = x[:1, None, None, :, 0]
    return jax.nn.dot_product_attention(heads, heads[:, :, :2], heads[:, :, 2:4], bias)


@jax.jit
def branches(x, kernels, biases):
    # XLA resumes on its own pool after a stock convolution. This one is exact on any thread count.
    identity = jnp.eye(x.shape[-1])[None, None, None]
    x = conv3d(x, identity, implementation="xla")
    y, pullback = jax.vjp(accelerate(transformer), x, kernels[0] / 8)
    return y, pullback(y), list(map(branch, [x] * len(kernels), kernels, biases))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    shapes = (1, 14, 16, 17, 24), (4, 3, 3, 3, 24, 24), (4, 24)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    results = (jax.tree.leaves(branches(*inputs)) for _ in range(4))
    print(
        *{
            hashlib.sha256(b"".join(map(np.ndarray.tobytes, map(np.asarray, r)))).hexdigest()
            for r in results
        }
    )
