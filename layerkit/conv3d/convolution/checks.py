"""Checks the arguments of a convolution, and hands a `ConvSpec` to its rule."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.arguments import CHANNELS_LAST, Size, Triple
from layerkit._core.dispatch import Implementation, check_implementation, choose_backend
from layerkit._core.sharding import partitioned
from layerkit.conv3d import geometry
from layerkit.conv3d.convolution import gradient
from layerkit.conv3d.convolution.definition import ConvSpec
from layerkit.conv3d.geometry import Padding, Pads, merge_batch, split_batch

PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that the three convolutions share, checked."""

    op: str
    strides: Triple
    padding: str | Pads
    dilation: Triple
    groups: int
    precision: Any
    implementation: Implementation

    @classmethod
    def check(
        cls,
        op: str,
        strides: Size,
        padding: Padding,
        kernel_dilation: Size,
        feature_group_count: int,
        precision: PrecisionLike,
        implementation: Implementation,
        *,
        extra_modes: tuple[str, ...] = (),
    ) -> "Options":
        check_implementation(op, implementation)
        return cls(
            op,
            arguments.triple(op, "strides", strides),
            geometry.check_padding(op, padding, extra_modes=extra_modes),
            arguments.triple(op, "kernel_dilation", kernel_dilation),
            arguments.integer(op, "feature_group_count", feature_group_count),
            arguments.matmul_precision(op, precision),
            implementation,
        )

    def spec(self, size: Sequence[int], window: Sequence[int], dtype: DTypeLike) -> ConvSpec:
        """Describes the convolution of a volume of spatial shape `size`."""
        return ConvSpec(
            geometry.slide(self.op, size, window, self.strides, self.dilation, self.padding),
            self.groups,
            self.precision,
            choose_backend(self.op, self.implementation, dtype),
        )


def conv(options: Options, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`conv3d` for checked options and operands."""
    op = options.op
    inputs = kernel.shape[3] * options.groups
    if x.shape[-1] != inputs:
        groups = f" in {options.groups} groups" if options.groups > 1 else ""
        raise ValueError(
            f"{op}: kernel has {inputs} input channels{groups} but x has {x.shape[-1]}, "
            f"shape {x.shape}. {_layout_remedy(x, kernel, options.groups)}"
        )
    _check_bias(op, bias, kernel.shape[4])
    volume = merge_batch(x)
    if isinstance(options.padding, str) and options.padding in PAD_MODES:
        spans = map(geometry.extent, kernel.shape[:3], options.dilation)
        pads = [(0, 0), *(((span - 1) // 2, span // 2) for span in spans), (0, 0)]
        volume = jnp.pad(volume, pads, PAD_MODES[options.padding])
        options = dataclasses.replace(options, padding="VALID")
    spec = options.spec(volume.shape[1:4], kernel.shape[:3], x.dtype)
    return split_batch(partitioned(gradient.conv, spec, volume, kernel, bias), x)


def _layout_remedy(x: jax.Array, kernel: jax.Array, groups: int) -> str:
    """The likeliest reason for channels that disagree."""
    inputs = kernel.shape[3] * groups
    if inputs == 1 and x.shape[-4] > 1:
        return f"If x has no axis for its one channel, use x[..., None]. {CHANNELS_LAST}"
    if kernel.shape[1] * groups == x.shape[-1] and inputs != x.shape[-4]:
        return (
            f"If the kernel, of shape {kernel.shape}, is PyTorch's (out, in, kd, kh, kw), use "
            f"kernel.transpose(2, 3, 4, 1, 0). {CHANNELS_LAST}"
        )
    return CHANNELS_LAST


def transpose(
    options: Options,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    output_size: Size | None,
) -> jax.Array:
    """`conv_transpose3d` for checked options and operands."""
    op, size, window = options.op, x.shape[-4:-1], kernel.shape[:3]
    if x.shape[-1] != kernel.shape[4]:
        raise ValueError(
            f"{op}: kernel maps {kernel.shape[4]} channels to {kernel.shape[3] * options.groups} "
            f"but x has {x.shape[-1]}, shape {x.shape}. {CHANNELS_LAST}"
        )
    _check_bias(op, bias, kernel.shape[3] * options.groups)
    possible = geometry.sizes_that_map_to(
        size, window, options.strides, options.dilation, options.padding
    )
    if 0 in size or not all(possible):
        raise ValueError(
            f"{op}: x of size {size} leaves no output, with the kernel size {window} and "
            f"padding {options.padding}. Use a larger x or less padding."
        )
    if output_size is None:
        output_size = [sizes[-1 if options.padding == "SAME" else 0] for sizes in possible]
    chosen = arguments.triple(op, "output_size", output_size)
    if not all(length in sizes for length, sizes in zip(chosen, possible, strict=True)):
        listed = ", ".join(f"{a} in {list(s)}" for a, s in zip("DHW", possible, strict=True))
        raise ValueError(
            f"{op}: conv3d does not map output_size {chosen} to x's size {size}. Choose {listed}."
        )
    spec = options.spec(chosen, window, x.dtype)
    return split_batch(partitioned(gradient.transpose, spec, merge_batch(x), kernel, bias), x)


def operands(
    op: str,
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    groups: int,
    *,
    flip: bool = False,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the three as arrays of one floating type, the kernel ready to cross-correlate."""
    x = geometry.as_volume(op, "x", x)
    kernel = arguments.as_array(op, "kernel", kernel)
    bias = None if bias is None else arguments.as_array(op, "bias", bias)
    if kernel.ndim != 5 or 0 in kernel.shape:
        raise ValueError(
            f"{op}: kernel must be (kd, kh, kw, C_in // groups, C_out) with no empty axis, got "
            f"shape {kernel.shape}. For a 2D kernel, use kernel[None]."
        )
    check_groups(op, groups, {"the kernel's last axis": kernel.shape[4]})
    if dtype is None:
        dtype = arguments.float_type(x, kernel, bias)
    elif not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{op}: dtype is {dtype}. Pass a floating type, or None.")
    bias = None if bias is None else bias.astype(dtype)
    return x.astype(dtype), flipped(op, kernel.astype(dtype), flip), bias


def check_groups(op: str, groups: int, channels: dict[str, int]) -> None:
    for name, count in channels.items():
        if count == 0 or count % groups:
            raise ValueError(
                f"{op}: {name}, {count}, must be a positive multiple of feature_group_count, "
                f"{groups}. Change one of the two."
            )


def _check_bias(op: str, bias: jax.Array | None, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(
            f"{op}: bias has shape {bias.shape}. Pass one value for each output channel, "
            f"shape {(channels,)}."
        )


def flipped(op: str, kernel: jax.Array, flip: bool) -> jax.Array:
    return jnp.flip(kernel, (0, 1, 2)) if arguments.flag(op, "flip", flip) else kernel
