"""Normalisation as NNX modules."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.dispatch import Implementation
from layerkit.norm import layer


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
        layer.check(self)

        shape = (self.num_features,)

        def parameter(init: initializers.Initializer, used: bool) -> nnx.Param | None:
            return nnx.Param(init(rngs.params(), shape, param_dtype)) if used else nnx.data(None)

        self.mean = nnx.BatchStat(jnp.zeros(shape, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(shape, jnp.float32))
        self.scale = parameter(scale_init, use_scale)
        self.bias = parameter(bias_init, use_bias)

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
        y, running = layer.apply(
            self,
            x,
            (self.mean[...], self.var[...]),
            None if self.scale is None else self.scale[...],
            None if self.bias is None else self.bias[...],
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
