"""Normalisation as Linen modules."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from layerkit._core.arguments import as_array
from layerkit._core.dispatch import Implementation
from layerkit.norm import layer


class BatchNorm(nn.Module):
    """`layerkit.BatchNorm` for Linen, with the variables of `nn.BatchNorm`.

    `use_running_average` goes to either the constructor or the call.
    """

    use_running_average: bool | None = None
    _: dataclasses.KW_ONLY
    axis: int = -1
    momentum: float = 0.99
    epsilon: float = 1e-5
    use_bias: bool = True
    use_scale: bool = True
    axis_name: Hashable | None = None
    unbiased_running_var: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    bias_init: initializers.Initializer = initializers.zeros
    scale_init: initializers.Initializer = initializers.ones
    implementation: Implementation = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        layer.check(self)
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        x = as_array("BatchNorm", "x", x)
        shape = (x.shape[layer.feature_axis(self, x)],)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)

        def parameter(name: str, init: initializers.Initializer, used: bool) -> jax.Array | None:
            # The stored shape, so that a wrong `x` gets our error and not Flax's.
            return self.param(name, init, mean.value.shape, self.param_dtype) if used else None

        y, running = layer.apply(
            self,
            x,
            (mean.value, var.value),
            parameter("scale", self.scale_init, self.use_scale),
            parameter("bias", self.bias_init, self.use_bias),
            use_running_average=frozen,
            mask=mask,
            axis_name=None if self.is_initializing() else self.axis_name,
        )
        if not frozen and not self.is_initializing():
            mean.value, var.value = running
        return y
