"""Normalisation as NNX modules."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.dispatch import Implementation
from layerkit.norm import batch_layer, group_layer


def _parameter(
    used: bool, init: initializers.Initializer, shape: tuple[int], dtype: DTypeLike, rngs: nnx.Rngs
) -> nnx.Param | None:
    return nnx.Param(init(arguments.parameter_key(rngs), shape, dtype)) if used else nnx.data(None)


def _values(scale: nnx.Param | None, bias: nnx.Param | None) -> tuple[Any, Any]:
    return None if scale is None else scale[...], None if bias is None else bias[...]


class BatchNorm(nnx.Module):
    """Batch normalisation with running statistics. It has the variables of `nnx.BatchNorm`.

    Args:
      num_features: the size of `x` along `axis`.
      use_running_average: normalise by the running statistics, as `eval()` arranges.
      axis: the axis of the features. All others are reduced.
      momentum: the share of a running statistic that each step keeps. PyTorch's 0.1 is 0.9 here.
      axis_name: an axis of `vmap` or `shard_map` to take the statistics over too.
      unbiased_running_var: track the unbiased variance, as PyTorch does.
      dtype: the output's type; by default that to which `x` and the parameters promote.

    Examples:
      >>> norm = BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
      >>> y = norm(jnp.array([[1.0], [5.0]]))
      >>> norm.mean[...].tolist()
      [1.5]
    """

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        use_bias: bool = True,
        use_scale: bool = True,
        axis_name: Hashable | None = None,
        unbiased_running_var: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        bias_init: initializers.Initializer = initializers.zeros,
        scale_init: initializers.Initializer = initializers.ones,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = arguments.integer("BatchNorm", "num_features", num_features)
        self.use_running_average = use_running_average
        self.axis = axis
        self.momentum = momentum
        self.epsilon = epsilon
        self.axis_name = axis_name
        self.unbiased_running_var = unbiased_running_var
        self.dtype = dtype
        self.implementation = implementation
        batch_layer.check(self)

        shape = (self.num_features,)
        self.mean = nnx.BatchStat(jnp.zeros(shape, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(shape, jnp.float32))
        self.scale = _parameter(use_scale, scale_init, shape, param_dtype, rngs)
        self.bias = _parameter(use_bias, bias_init, shape, param_dtype, rngs)

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalises `x`. Where `mask` is false, `x` does not reach the statistics."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                "BatchNorm: use_running_average is None. Pass it to the constructor or the call, "
                "or call train() or eval() on the model."
            )
        y, running = batch_layer.apply(
            self,
            x,
            (self.mean[...], self.var[...]),
            *_values(self.scale, self.bias),
            use_running_average=use_running_average,
            mask=mask,
            axis_name=self.axis_name,
        )
        if not use_running_average:
            self.mean[...], self.var[...] = running
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Sets the mode for `nnx.view`.

        Args:
          use_running_average: normalise by the running statistics, and leave them unchanged.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


class GroupNorm(nnx.Module):
    """`layerkit.norm.group_norm`, with the parameters of `nnx.GroupNorm`. It has no mode.

    Args:
      num_features: the size of the last axis of `x`, which is `(N, ..., C)`.
      num_groups: how many groups the channels form.
      group_size: how many channels a group has. To use it, pass `num_groups=None`.
      epsilon: added to the variance. PyTorch's default is 1e-5.
      dtype: the output's type; by default that to which `x` and the parameters promote.

    Examples:
      >>> GroupNorm(8, num_groups=2, rngs=nnx.Rngs(0))(jnp.ones((1, 4, 4, 4, 8))).shape
      (1, 4, 4, 4, 8)
    """

    _op = "GroupNorm"

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        epsilon: float = 1e-6,
        use_bias: bool = True,
        use_scale: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        bias_init: initializers.Initializer = initializers.zeros,
        scale_init: initializers.Initializer = initializers.ones,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = arguments.integer(self._op, "num_features", num_features)
        self.epsilon = epsilon
        self.dtype = dtype
        self.implementation = implementation
        self.num_groups = group_layer.count_groups(
            self._op, self, self.num_features, num_groups, group_size
        )
        shape = (self.num_features,)
        self.scale = _parameter(use_scale, scale_init, shape, param_dtype, rngs)
        self.bias = _parameter(use_bias, bias_init, shape, param_dtype, rngs)

    def __call__(self, x: ArrayLike) -> jax.Array:
        weights = _values(self.scale, self.bias)
        return group_layer.apply(self._op, self, x, self.num_features, self.num_groups, *weights)


class InstanceNorm(GroupNorm):
    """A `GroupNorm` with a group for each channel, and the parameters of `nnx.InstanceNorm`.

    It takes the keyword options of `GroupNorm`. PyTorch's default, `affine=False`, is
    `use_scale=False, use_bias=False` here.

    Examples:
      >>> norm = InstanceNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))
      >>> norm(jnp.array([[[1.0], [5.0]]])).tolist()
      [[[-1.0], [1.0]]]
    """

    _op = "InstanceNorm"

    def __init__(self, num_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(num_features, None, 1, rngs=rngs, **options)
