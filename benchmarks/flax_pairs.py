"""Each of layerkit's layers beside the Flax layer that computes the same."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

import layerkit


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two layers with equal weights, and the shape of their input."""

    name: str
    ours: Callable[..., Any]
    flax: Callable[..., Any]
    shape: tuple[int, ...]
    # Lists our weights, or their gradients, as the leaves of Flax's are listed.
    in_flax_order: Callable[[Any], list[jax.Array]] = jax.tree.leaves


# Makes a pair, whose name is its first argument. Drawing weights is slow, so it waits until needed.
Recipe = functools.partial


def all_pairs(pattern: str = "", *, small: bool = False) -> Iterator[Pair]:
    """The pairs whose name matches `pattern`."""
    volume = (2, 6, 6, 6, 8) if small else (2, 64, 64, 64, 32)
    sequences = (2, 5, 8) if small else (64, 128, 256)
    recipes = _convolutions(volume), _pools(volume), _norms(volume), _recurrent_layers(sequences)
    return (make() for make in itertools.chain(*recipes) if re.search(pattern, make.args[0]))


def as_function(layer: Callable[..., Any]) -> tuple[Callable[..., Any], Any]:
    """A pure function `(weights, x) -> y`, and the weights."""
    graph, weights, others = nnx.split(nnx.Sequential(layer), nnx.Param, ...)

    def forward(weights: Any, x: jax.Array) -> jax.Array:
        # layerkit's recurrent layers also return their last state.
        return jax.tree.leaves(nnx.merge(graph, weights, others, copy=True)(x))[0]

    return forward, weights


def with_gradients(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A function `(weights, x, dy) -> (y, dweights, dx)`."""

    def run(weights: Any, x: jax.Array, dy: jax.Array) -> tuple[Any, ...]:
        y, pullback = jax.vjp(forward, weights, x)
        return y, *pullback(dy)

    return run


def _alike(
    name: str, ours: type, flax: type, shape: tuple[int, ...], *args: Any, **options: Any
) -> Pair:
    """The two constructors take the same arguments, and draw the same weights."""
    layers = (module(shape[-1], *args, **options, rngs=nnx.Rngs(0)) for module in (ours, flax))
    return Pair(name, *layers, shape)


def _convolutions(shape: tuple[int, ...]) -> Iterator[Recipe]:
    channels = shape[-1]
    conv = {
        "Conv 3³": (3, {}),
        "Conv 1³": (1, {}),
        "Conv 3³, stride 2": (3, {"strides": 2}),
        "Conv 3³, stride 2, padding 1": (3, {"strides": 2, "padding": 1}),
        "Conv 3³, dilation 2": (3, {"kernel_dilation": 2}),
        "Conv 3³, 4 groups": (3, {"feature_group_count": 4}),
        "Conv 3³, 4 groups, stride 2": (3, {"feature_group_count": 4, "strides": 2}),
        "Conv 3³, depthwise": (3, {"feature_group_count": channels}),
    }
    for name, (taps, options) in conv.items():
        yield Recipe(
            _alike, name, layerkit.Conv3D, nnx.Conv, shape, channels, (taps,) * 3, **options
        )
    modules = layerkit.ConvTranspose3D, nnx.ConvTranspose
    for taps in (2, 3):
        for transposed in (False, True):
            name = f"Transposed {taps}³, stride 2" + ", `transpose_kernel`" * transposed
            sizes = channels // 2, (taps,) * 3, (2, 2, 2)
            yield Recipe(_alike, name, *modules, shape, *sizes, transpose_kernel=transposed)


def _pools(shape: tuple[int, ...]) -> Iterator[Recipe]:
    kinds = {"Max": (layerkit.MaxPool3D, nnx.max_pool), "Mean": (layerkit.AvgPool3D, nnx.avg_pool)}
    for kind, (ours, flax) in kinds.items():
        for taps, stride, pad in ((2, 2, 0), (3, 2, 1), (3, 1, 1)):
            options = {"strides": (stride,) * 3, "padding": ((pad, pad),) * 3}
            theirs = functools.partial(flax, window_shape=(taps,) * 3, **options)
            yield Recipe(
                Pair, f"{kind} pool {taps}³, stride {stride}", ours(taps, **options), theirs, shape
            )


def _norms(shape: tuple[int, ...]) -> Iterator[Recipe]:
    batch_norms = layerkit.BatchNorm, nnx.BatchNorm
    yield Recipe(_alike, "Batch norm, training", *batch_norms, shape)
    yield Recipe(_alike, "Batch norm, inference", *batch_norms, shape, use_running_average=True)
    yield Recipe(_alike, "Group norm", layerkit.GroupNorm, nnx.GroupNorm, shape, 4)
    yield Recipe(_alike, "Instance norm", layerkit.InstanceNorm, nnx.InstanceNorm, shape)


def _recurrent_layers(shape: tuple[int, ...]) -> Iterator[Recipe]:
    cells = {
        "LSTM": (nnx.OptimizedLSTMCell, ["bias", "hidden_kernel", "input_kernel"]),
        "GRU": (nnx.GRUCell, ["hidden_kernel", "bias", "input_kernel"]),
        "RNN": (nnx.SimpleCell, ["hidden_kernel", "bias", "input_kernel"]),
    }
    for name, (make_cell, order) in cells.items():
        yield Recipe(_recurrent, name, make_cell, order, shape)


def _recurrent(name: str, make_cell: type, order: list[str], shape: tuple[int, ...]) -> Pair:
    features = shape[-1]
    ours = getattr(layerkit, name)(features, features, rngs=nnx.Rngs(0))
    cell = make_cell(features, features, rngs=nnx.Rngs(0))
    for key, weight in zip(order, jax.tree.leaves(nnx.state(cell, nnx.Param)), strict=True):
        getattr(ours.layer_0.forward, key)[...] = weight
    return Pair(name, ours, nnx.RNN(cell), shape, functools.partial(_by_name, order))


def _by_name(names: list[str], weights: nnx.State) -> list[jax.Array]:
    found = {path[-1]: weight[...] for path, weight in nnx.to_flat_state(weights)}
    return [found[name] for name in names]
