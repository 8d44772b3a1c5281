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
from layerkit.norm import batch_layer, functions, group_layer


class _Norm(nn.Module):
    _: dataclasses.KW_ONLY
    epsilon: float = 1e-6
    use_bias: bool = True
    use_scale: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    bias_init: initializers.Initializer = initializers.zeros
    scale_init: initializers.Initializer = initializers.ones
    implementation: Implementation = None

    @nn.nowrap
    def _features(self, found: int) -> int:
        """The stored number if there is one, so that a wrong `x` gets our error and not Flax's."""
        for name in ("scale", "bias"):
            if self.has_variable("params", name):
                return nn.unbox(self.get_variable("params", name)).shape[0]
        return found

    @nn.nowrap
    def _weights(self, features: int) -> tuple[jax.Array | None, jax.Array | None]:
        def parameter(name: str, init: initializers.Initializer, used: bool) -> jax.Array | None:
            return self.param(name, init, (features,), self.param_dtype) if used else None

        scale = parameter("scale", self.scale_init, self.use_scale)
        return scale, parameter("bias", self.bias_init, self.use_bias)

    @nn.nowrap
    def _in_groups(
        self, op: str, x: ArrayLike, num_groups: int | None, group_size: int | None
    ) -> jax.Array:
        x = functions.as_samples(op, x)
        features = self._features(x.shape[-1])
        groups = group_layer.count_groups(op, self, features, num_groups, group_size)
        return group_layer.apply(op, self, x, features, groups, *self._weights(features))


class BatchNorm(_Norm):
    """`layerkit.BatchNorm` for Linen, with the variables of `nn.BatchNorm`.

    `use_running_average` goes to either the constructor or the call.
    """

    use_running_average: bool | None = None
    _: dataclasses.KW_ONLY
    axis: int = -1
    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: Hashable | None = None
    unbiased_running_var: bool = False

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        batch_layer.check(self)
        frozen = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        x = as_array("BatchNorm", "x", x)
        shape = (x.shape[batch_layer.feature_axis(self, x)],)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        y, running = batch_layer.apply(
            self,
            x,
            (mean.value, var.value),
            *self._weights(self._features(shape[0])),
            use_running_average=frozen,
            mask=mask,
            axis_name=None if self.is_initializing() else self.axis_name,
        )
        if not frozen and not self.is_initializing():
            mean.value, var.value = running
        return y


class GroupNorm(_Norm):
    """`layerkit.GroupNorm` for Linen, with the parameters of `nn.GroupNorm`."""

    num_groups: int | None = 32
    group_size: int | None = None

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._in_groups("GroupNorm", x, self.num_groups, self.group_size)


class InstanceNorm(_Norm):
    """`layerkit.InstanceNorm` for Linen, with the parameters of `nn.InstanceNorm`."""

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._in_groups("InstanceNorm", x, None, 1)
