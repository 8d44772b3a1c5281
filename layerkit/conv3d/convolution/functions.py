"""The public convolutions."""

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.arguments import CHANNELS_LAST, Size
from layerkit._core.dispatch import Implementation
from layerkit._core.sharding import partitioned
from layerkit.conv3d import geometry
from layerkit.conv3d.convolution import checks, gradient
from layerkit.conv3d.convolution.checks import Options
from layerkit.conv3d.geometry import Padding, merge_batch


def conv3d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Size = 1,
    padding: Padding = "SAME",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    flip: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Cross-correlates a volume with a kernel.

    `y[o, c] = bias[c] + Σ x[o·strides + t·kernel_dilation − low, i] · kernel[t, i, c]`, over the
    taps `t` and the input channels `i` of `c`'s group.

    Args:
      x: `(*batch, D, H, W, C_in)`. Integers are promoted to the kernel's type.
      kernel: `(kd, kh, kw, C_in // feature_group_count, C_out)`.
      bias: `(C_out,)`.
      strides: an int, or one for each spatial axis.
      padding: `"SAME"`, `"VALID"`, `"FULL"`, `"CIRCULAR"`, `"REFLECT"`, an int, three ints, or
        three `(low, high)` pairs.
      kernel_dilation: the distance between taps.
      feature_group_count: the number of groups of channels that are convolved apart.
      flip: reverse the kernel's spatial axes, which gives true convolution.
      precision: as in `jax.lax`.
      implementation: `"native"`, `"xla"`, or None for the fastest on the platform.

    Returns:
      `(*batch, D', H', W', C_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> x, kernel = jnp.ones((2, 8, 8, 8, 1)), jnp.ones((3, 3, 3, 1, 4))
      >>> conv3d(x, kernel, strides=2).shape
      (2, 4, 4, 4, 4)
    """
    op = "conv3d"
    options = Options.check(
        op, strides, padding, kernel_dilation, feature_group_count, precision, implementation,
        extra_modes=tuple(checks.PAD_MODES),
    )  # fmt: skip
    return checks.conv(options, *checks.operands(op, x, kernel, bias, options.groups, flip=flip))


def conv_transpose3d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_size: Size | None = None,
    strides: Size = 1,
    padding: Padding = "SAME",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    flip: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The adjoint of `conv3d` with the same kernel and options, plus a bias.

    Args:
      x: `(*batch, D', H', W', C_out)`.
      kernel: `(kd, kh, kw, C_in // feature_group_count, C_out)`, as `conv3d` takes it.
      bias: `(C_in,)`.
      output_size: which of the sizes that `conv3d` maps to `x`'s to return. By default
        `size * strides` for `"SAME"`, and else the smallest.

    The other options are those of `conv3d`, without `"CIRCULAR"` and `"REFLECT"`.

    Returns:
      `(*batch, D, H, W, C_in)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> x, kernel = jnp.ones((4, 4, 4, 8)), jnp.ones((3, 3, 3, 2, 8))
      >>> conv_transpose3d(x, kernel, strides=2, output_size=(7, 8, 7)).shape
      (7, 8, 7, 2)
    """
    op = "conv_transpose3d"
    options = Options.check(
        op, strides, padding, kernel_dilation, feature_group_count, precision, implementation
    )
    x, kernel, bias = checks.operands(op, x, kernel, bias, options.groups, flip=flip)
    return checks.transpose(options, x, kernel, bias, output_size)


def conv3d_kernel_grad(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_size: Size,
    *,
    strides: Size = 1,
    padding: Padding = "SAME",
    kernel_dilation: Size = 1,
    feature_group_count: int = 1,
    flip: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The gradient of `sum(conv3d(x, kernel) * dy)` with respect to the kernel.

    Args:
      x: `(*batch, D, H, W, C_in)`.
      dy: `(*batch, D', H', W', C_out)`, shaped like the output of `conv3d`.
      kernel_size: `(kd, kh, kw)`, or an int for a cube.

    The other options are those of `conv3d`, without `"CIRCULAR"` and `"REFLECT"`.

    Returns:
      `(kd, kh, kw, C_in // feature_group_count, C_out)`, summed over the batch.

    Examples:
      >>> import jax.numpy as jnp
      >>> x, dy = jnp.ones((2, 6, 6, 6, 1)), jnp.ones((2, 4, 4, 4, 5))
      >>> conv3d_kernel_grad(x, dy, 3, padding="VALID").shape
      (3, 3, 3, 1, 5)
    """
    op = "conv3d_kernel_grad"
    options = Options.check(
        op, strides, padding, kernel_dilation, feature_group_count, precision, implementation
    )
    x, dy = geometry.as_volume(op, "x", x), geometry.as_volume(op, "dy", dy)
    dtype = arguments.float_type(x, dy)
    spec = options.spec(x.shape[-4:-1], arguments.triple(op, "kernel_size", kernel_size), dtype)
    expected = (*x.shape[:-4], *spec.geometry.output_size, dy.shape[-1])
    if dy.shape != expected:
        raise ValueError(
            f"{op}: dy has shape {dy.shape}, but conv3d maps x of shape {x.shape} to {expected}. "
            f"Pass the kernel_size and options of that convolution. {CHANNELS_LAST}"
        )
    checks.check_groups(
        op, options.groups, {"x's channels": x.shape[-1], "dy's channels": dy.shape[-1]}
    )
    volumes = (merge_batch(volume.astype(dtype)) for volume in (x, dy))
    kernel = partitioned(gradient.kernel_grad, spec, *volumes, keeps_batch=False)
    return checks.flipped(op, kernel, flip)
