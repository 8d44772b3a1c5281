"""`sliding_window`: it checks its arguments, and loops over the batches of patches."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.arguments import Size
from layerkit._patches import blending as blend
from layerkit._patches import models, planning
from layerkit._patches.models import Model, Streams
from layerkit._patches.planning import Batch, Tiling

_OP = "sliding_window"


def sliding_window(
    model: Model,
    x: ArrayLike,
    window: Size,
    *,
    overlap: float | Sequence[float] = 0.5,
    batch_size: int = 1,
    blending: Literal["gaussian", "constant"] = "gaussian",
    convention: Literal["layerkit", "monai"] = "layerkit",
    channels_first: bool = False,
) -> jax.Array:
    """Applies `model` to overlapping patches of `x`, and takes each voxel's weighted mean.

    The model sees one shape, so it is compiled once, and holds memory for one batch of patches.
    An NNX or Equinox module, or a jitted function, keeps that compilation for later volumes of any
    size. Any other function is compiled in each call, since it may refer to weights that change.

    Dropout may stay on: each patch gets its own mask, and the model's NNX random streams advance.
    A model that changes any other state, as batch norm does in training, is refused.

    Args:
      model: maps `(batch_size, *window, C)` to real scores `(batch_size, *window, K)`.
      x: `(*batch, D, H, W, C)`. An axis shorter than the window is padded with zeros on both sides.
      window: the size of a patch. An int or three entries are for a volume, two for an image
        `(*batch, H, W, C)`, and one for a signal `(*batch, T, C)`.
      overlap: the least share of a patch that its neighbour covers too, or one for each axis.
      batch_size: how many patches the model gets at once.
      blending: `"gaussian"` trusts the centre of a patch most, with a deviation of an eighth of the
        window, as nnU-Net does (Isensee et al. 2021). `"constant"` takes the plain mean.
      convention: `"layerkit"` spreads the patches evenly from one face of the volume to the other.
        `"monai"` gives the results of MONAI's `sliding_window_inference`, which steps by a fixed
        stride, moves the last patch back to fit, and raises the Gaussian to at least 0.001.
      channels_first: `x`, the patches, the scores and the result have their channels before the
        spatial axes, as in PyTorch.

    Returns:
      An array like `x`, with `K` channels.

    Examples:
      >>> sliding_window(lambda patches: 2 * patches, jnp.ones((20, 9, 5, 1)), 8).shape
      (20, 9, 5, 1)
    """
    if not callable(model):
        raise TypeError(
            f"{_OP}: model must be callable, got {type(model).__name__}. "
            "Call sliding_window(model, x, window)."
        )
    tiling = _tiling(window, overlap, blending, convention, channels_first)
    x = _check_input(x, tiling)
    batch_size = arguments.integer(_OP, "batch_size", batch_size)
    leading, sample = x.shape[: -len(tiling.window)], x.shape[-len(tiling.window) :]
    starts = tiling.starts(math.prod(leading), sample)

    patches = jax.ShapeDtypeStruct((batch_size, *tiling.patch_shape(sample)), x.dtype)
    run, streams, output = models.prepare(model, patches)
    _check_output(output, patches.shape, tiling)
    sizes = zip(tiling.window, sample, output.shape[1:], strict=True)
    shape = (*leading, *(size if length else classes for length, size, classes in sizes))
    if 0 in shape:
        return jnp.zeros(shape, output.dtype)
    batches = planning.batches(starts, batch_size)
    weights = jax.tree.map(jnp.asarray, tiling.weights(sample, starts[1:]))

    def scores(batch: Batch, streams: Streams) -> tuple[jax.Array, Streams]:
        return run((blend.cut(x, batch.corners, patches.shape[1:]), streams))

    def step(carry: tuple[jax.Array, Streams], batch: Batch) -> tuple[Any, None]:
        outputs, streams = scores(batch, carry[1])
        return (blend.add(carry[0], outputs, batch, weights), streams), None

    each_batch = map(Batch, *batches)
    first = next(each_batch)
    outputs, advanced = scores(first, streams)
    total = blend.zeros(shape, outputs)
    is_traced = bool(isinstance(outputs, jax.core.Tracer))
    if is_traced:
        (total, streams), _ = lax.scan(step, (total, streams), batches)
    else:
        # A compiled loop would compile the model again for every size of volume.
        total, streams = blend.add(total, outputs, first, weights), advanced
        for batch in each_batch:
            (total, streams), _ = jax.block_until_ready(step((total, streams), batch))
    models.set_streams(model, streams)
    if tiling.clamps:
        corners = planning.batches(starts[1:], 1).corners[:, 0]
        total = blend.divide_by_weights(total, corners, weights)
    return total.astype(output.dtype)


def _tiling(window: Any, overlap: Any, blending: Any, convention: Any, first: Any) -> Tiling:
    lengths = list(window) if arguments.is_sequence(window) else [window] * 3
    if len(lengths) not in (1, 2, 3):
        raise ValueError(
            f"{_OP}: window has {len(lengths)} entries, {window!r}. Pass one int or three for a "
            "volume, two for an image, or a tuple of one for a signal."
        )
    shares = list(overlap) if arguments.is_sequence(overlap) else [overlap] * len(lengths)
    if len(shares) != len(lengths):
        raise ValueError(
            f"{_OP}: overlap has {len(shares)} entries, {overlap!r}, but the window {len(lengths)} "
            "axes. Pass one number, or one for each."
        )
    lengths = [arguments.integer(_OP, "window", length) for length in lengths]
    shares = [arguments.real(_OP, "overlap", share, minimum=0.0, maximum=1.0) for share in shares]
    if 1 in shares:
        raise ValueError(f"{_OP}: overlap is 1, so the window would not move. Pass less, as 0.5.")
    if blending not in ("gaussian", "constant"):
        raise ValueError(f"{_OP}: unknown blending {blending!r}. Pass 'gaussian' or 'constant'.")
    if convention not in ("layerkit", "monai"):
        raise ValueError(f"{_OP}: unknown convention {convention!r}. Pass 'layerkit' or 'monai'.")
    channels = 0 if arguments.flag(_OP, "channels_first", first) else len(lengths)
    lengths.insert(channels, None)
    shares.insert(channels, 0.0)
    return Tiling(tuple(lengths), tuple(shares), blending == "gaussian", convention == "monai")


def _check_input(value: Any, tiling: Tiling) -> jax.Array:
    x = arguments.as_array(_OP, "x", value)
    if x.ndim < len(tiling.window):
        axes = {2: "T", 3: "H, W", 4: "D, H, W"}[len(tiling.window)]
        last = tiling.window[-1] is None
        layout, index = (f"{axes}, C", "..., None") if last else (f"C, {axes}", "None")
        raise ValueError(
            f"{_OP}: x must be (*batch, {layout}), got shape {x.shape}. For one channel, use "
            f"x[{index}]. For an image or a signal, give window an entry for each of its axes."
        )
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        raise ValueError(
            f"{_OP}: x has the symbolic shape {x.shape}, but the patches are planned while "
            "tracing. Export it for fixed sizes, or export the model alone."
        )
    return x


def _check_output(output: Any, patches: tuple[int, ...], tiling: Tiling) -> None:
    if not (
        isinstance(output, jax.ShapeDtypeStruct) and jnp.issubdtype(output.dtype, jnp.floating)
    ):
        raise TypeError(
            f"{_OP}: the model must return one array of real scores, got {output}. Choose one with "
            "a lambda, and take the argmax after blending."
        )
    same_rank = output.ndim == len(patches)
    if not (same_rank and output.shape == (patches[0], *tiling.patch_shape(output.shape[1:]))):
        raise ValueError(
            f"{_OP}: the model maps patches of shape {patches} to {output.shape}. It must keep all "
            "but the channels: use 'SAME' padding, and a window that its strides divide. "
            "channels_first says where the channels are."
        )
