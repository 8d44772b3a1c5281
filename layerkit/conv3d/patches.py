"""Runs a model over a large volume in overlapping patches, and blends the results."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.arguments import Size, Triple
from layerkit._core.autodiff import vary_together
from layerkit._core.capture import call_stateless, capture
from layerkit._core.sharding import partitioned
from layerkit.conv3d.geometry import as_volume, merge_batch, split_batch

_OP = "sliding_window"
_IN_TRAINING = (
    f"{_OP}: the model changes its own state, as batch norm and dropout do in training mode. "
    "Call model.eval() first."
)

Model = Callable[[jax.Array], jax.Array]
# Each patch's sample and first voxel, and its weights along D, H and W.
Batch = tuple[Any, Any]


def sliding_window(
    model: Model,
    x: ArrayLike,
    window: Size,
    *,
    overlap: float = 0.5,
    batch_size: int = 1,
    blending: Literal["gaussian", "constant"] = "gaussian",
) -> jax.Array:
    """Applies `model` to overlapping patches of `x`, and takes each voxel's weighted mean.

    The model sees one shape, so it is compiled once, and holds memory for one batch of patches.
    An NNX or Equinox module, or a jitted function, keeps that compilation for later volumes of any
    size. Any other function is compiled in each call, since it may refer to weights that change.

    Args:
      model: maps `(batch_size, *window, C)` to real scores `(batch_size, *window, K)`.
      x: `(*batch, D, H, W, C)`. An axis shorter than the window is padded with zeros on both sides.
      window: the size of a patch.
      overlap: the least share of a patch that its neighbour covers too. Patches are spread evenly
        from one face of the volume to the other.
      batch_size: how many patches the model gets at once.
      blending: `"gaussian"` trusts the centre of a patch most, with a deviation of an eighth of the
        window, as nnU-Net does (Isensee et al. 2021). `"constant"` takes the plain mean.

    Returns:
      `(*batch, D, H, W, K)`.

    Examples:
      >>> sliding_window(lambda patches: 2 * patches, jnp.ones((20, 9, 5, 1)), 8).shape
      (20, 9, 5, 1)
    """
    x = as_volume(_OP, "x", x)
    window = arguments.triple(_OP, "window", window)
    batch_size = arguments.integer(_OP, "batch_size", batch_size)
    _check_options(model, overlap, blending)
    if any(map(jax.export.is_symbolic_dim, x.shape)):
        raise ValueError(
            f"{_OP}: x has the symbolic shape {x.shape}, but the patches are planned while "
            "tracing. Export it for fixed sizes, or export the model alone."
        )

    run = _compiled(model)
    patches = jax.ShapeDtypeStruct((batch_size, *window, x.shape[-1]), x.dtype)
    output = _check_output(_trace(run, patches), patches.shape)
    shape = (*x.shape[:-1], output.shape[-1])
    if 0 in shape:
        return jnp.zeros(shape, output.dtype)
    batches = _plan(shape, window, float(overlap), blending, batch_size)

    def step(total: jax.Array, batch: Batch) -> jax.Array:
        return _add(total, run(_cut(x, batch[0], window)), batch)

    first, *others = zip(batches[0], zip(*batches[1], strict=True), strict=True)
    outputs = run(_cut(x, first[0], window))
    total = _zeros(shape, outputs)
    is_traced = bool(isinstance(outputs, jax.core.Tracer))
    if is_traced:
        total, _ = lax.scan(lambda total, batch: (step(total, batch), None), total, batches)
    else:
        # A compiled loop would compile the model again for every size of volume.
        total = _add(total, outputs, first)
        for batch in others:
            total = jax.block_until_ready(step(total, batch))
    return total.astype(output.dtype)


def _check_options(model: Any, overlap: Any, blending: Any) -> None:
    if not callable(model):
        raise TypeError(
            f"{_OP}: model must be callable, got {type(model).__name__}. "
            "Call sliding_window(model, x, window)."
        )
    if arguments.real(_OP, "overlap", overlap, minimum=0.0, maximum=1.0) == 1:
        raise ValueError(f"{_OP}: overlap is 1, so the window would not move. Pass less, as 0.5.")
    if blending not in ("gaussian", "constant"):
        raise ValueError(f"{_OP}: unknown blending {blending!r}. Pass 'gaussian' or 'constant'.")


def _trace(run: Model, patches: jax.ShapeDtypeStruct) -> Any:
    try:
        return jax.eval_shape(run, patches)
    except Exception as error:
        # Flax's refusal to change a module that `capture` did not find. Ops do not import Flax.
        if type(error).__name__ == "TraceContextError":
            raise ValueError(f"{_IN_TRAINING} If you have, pass the module itself.") from error
        raise


def _check_output(output: Any, patches: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    if not (
        isinstance(output, jax.ShapeDtypeStruct) and jnp.issubdtype(output.dtype, jnp.floating)
    ):
        raise TypeError(
            f"{_OP}: the model must return one array of real scores, got {output}. Choose one with "
            "a lambda, and take the argmax after blending."
        )
    if output.shape[:-1] != patches[:-1]:
        raise ValueError(
            f"{_OP}: the model maps patches of shape {patches} to {output.shape}. It must keep all "
            "but the channels: use 'SAME' padding, and a window that its strides divide."
        )
    return output


def _along(size: int, window: int, overlap: float, blending: str) -> tuple[np.ndarray, np.ndarray]:
    """Where the patches start on one axis, and their weights, which sum to one at every voxel."""
    stride = max(math.floor(window * (1 - overlap) + 1e-9), 1)
    starts = np.rint(np.linspace(0, size - window, -((window - size) // stride) + 1)).astype(int)
    offsets = np.arange(window)
    deviations = (offsets - (window - 1) / 2) / (window / 8)
    profile = np.exp(-(deviations**2) / 2) if blending == "gaussian" else np.ones(window)
    voxels = starts[:, None] + offsets
    return starts, profile / np.bincount(voxels.ravel(), np.tile(profile, len(starts)))[voxels]


def _plan(
    shape: tuple[int, ...], window: tuple[int, ...], overlap: float, blending: str, batch_size: int
) -> Batch:
    """All batches, stacked. The last is filled with repeats that weigh nothing."""
    pairs = zip(shape[-4:-1], window, strict=True)
    axes = [_along(size, min(size, length), overlap, blending) for size, length in pairs]
    counts = math.prod(shape[:-4]), *(len(starts) for starts, _ in axes)
    slots = np.arange(-(-math.prod(counts) // batch_size) * batch_size).reshape(-1, batch_size)
    grid = np.array(list(itertools.product(*map(range, counts))), int).reshape(-1, 4)
    samples, *indices = np.moveaxis(grid[np.minimum(slots, len(grid) - 1)], -1, 0)
    corners = [starts[index] for (starts, _), index in zip(axes, indices, strict=True)]
    real = (slots < len(grid))[..., None]
    weights = tuple(table[index] * real for (_, table), index in zip(axes, indices, strict=True))
    return np.stack([samples, *corners, 0 * samples], -1), weights


# These three reshape, pad and crop inside their own compilation, so that no volume is copied.
@functools.partial(jax.jit, static_argnums=2)
def _cut(x: jax.Array, corners: jax.Array, window: Triple) -> jax.Array:
    def cut(extent: tuple[int, ...], x: jax.Array, corners: jax.Array) -> jax.Array:
        shape = (1, *extent, x.shape[-1])
        return lax.map(lambda corner: lax.dynamic_slice(merge_batch(x), corner, shape)[0], corners)

    extent = tuple(map(min, window, x.shape[-4:-1]))
    patches = partitioned(cut, extent, x, corners, keeps_batch=False)
    return jnp.pad(patches, [(0, 0), *_margins(window, extent), (0, 0)])


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _zeros(shape: tuple[int, ...], outputs: jax.Array) -> jax.Array:
    """A sum to add `outputs` to, which lies on the same devices."""

    def zeros(shape: tuple[int, ...], outputs: jax.Array) -> jax.Array:
        wide = arguments.accumulator_type(outputs.dtype)
        return vary_together((jnp.zeros(shape, wide), outputs))[0]

    return partitioned(zeros, shape, outputs, keeps_batch=False)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: jax.Array, outputs: jax.Array, batch: Batch) -> jax.Array:
    extent = tuple(weights.shape[1] for weights in batch[1])
    margins = _margins(outputs.shape[1:4], extent)
    inside = [slice(low, low + size) for (low, _), size in zip(margins, extent, strict=True)]

    def add_one(total: jax.Array, patch: Any) -> tuple[jax.Array, None]:
        output, (corner, (depth, height, width)) = patch
        weight = (
            depth[:, None, None, None] * height[None, :, None, None] * width[None, None, :, None]
        )
        share = jnp.where(weight > 0, weight.astype(total.dtype) * output[*inside], 0)[None]
        so_far = lax.dynamic_slice(total, corner, share.shape)
        return lax.dynamic_update_slice(total, so_far + share, corner), None

    def add(_: None, total: jax.Array, outputs: jax.Array, corners: Any, *weights: Any) -> Any:
        patches = outputs, (corners, weights)
        return split_batch(lax.scan(add_one, merge_batch(total), patches)[0], total)

    return partitioned(add, None, total, outputs, batch[0], *batch[1], keeps_batch=False)


def _margins(window: Sequence[int], extent: Sequence[int]) -> list[tuple[int, int]]:
    """The padding that centres `extent` voxels in the window."""
    lacking = (length - have for length, have in zip(window, extent, strict=True))
    return [(count // 2, count - count // 2) for count in lacking]


def _compiled(model: Model) -> Model:
    if isinstance(model, jax.stages.Wrapped):
        return model
    leaves, tree = jax.tree.flatten(model)
    arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
    if all(array is None for array in arrays):
        # It runs on copies: under `jit`, an NNX transformation would empty the user's own module.
        captured = capture(model, ())
        call = jax.jit(lambda arrays, x: call_stateless(captured, arrays, x, _IN_TRAINING))
        return functools.partial(call, captured.arrays)
    settings = tuple(leaf if a is None else None for leaf, a in zip(leaves, arrays, strict=True))
    return functools.partial(_call_module, tree, settings, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_module(tree: Any, settings: Any, arrays: Any, patches: jax.Array) -> jax.Array:
    leaves = [s if array is None else array for s, array in zip(settings, arrays, strict=True)]
    captured = capture(jax.tree.unflatten(tree, leaves), ())
    return call_stateless(captured, captured.arrays, patches, _IN_TRAINING)
