"""Where PyTorch keeps each variable of an NNX module: under which keys, and in which layout."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from layerkit.conv3d.convolution.definition import swap_channels
from layerkit.conv3d.modules import Conv3D, ConvTranspose3D
from layerkit.norm.modules import BatchNorm, GroupNorm
from layerkit.recurrent.modules import GRU, LSTM, RNN

_NORMS = (
    *(BatchNorm, GroupNorm),
    *(nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm),
)
_NORM_KEYS = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


class Source(NamedTuple):
    """`variable` is `convert` of the arrays at `keys`, each of which has `shape`."""

    variable: nnx.Variable
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    convert: Callable[..., Any] = np.asarray


def sources(node: Any, prefix: str = "", parents: tuple[int, ...] = ()) -> Iterator[Source]:
    """Lists a variable once for each path that leads to it, as PyTorch's `state_dict` does."""
    if id(node) in parents:
        return
    for name, child in _children(node):
        if isinstance(node, RNN | LSTM | GRU) and re.fullmatch(r"layer_\d+", name):
            yield from _recurrent(node, name, prefix)
        elif not isinstance(child, nnx.Variable):
            yield from sources(child, f"{prefix}{name}.", (*parents, id(node)))
        elif not isinstance(child, _NOT_WEIGHTS) and hasattr(child.get_value(), "shape"):
            key, *layout = _layout(node, str(name), child.shape)
            yield Source(child, (prefix + key,), *layout)


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, nnx.Module):
        attributes = dict(vars(node))
        layers = attributes.pop("layers") if isinstance(node, nnx.Sequential) else ()
        return [*enumerate(layers), *attributes.items()]
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _layout(module: Any, name: str, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The key of a module's own variable, its shape there, and any conversion that it needs."""
    if isinstance(module, _NORMS):
        return _NORM_KEYS.get(name, name), shape
    if isinstance(module, nnx.Embed) and name == "embedding":
        return "weight", shape
    if isinstance(module, nnx.PReLU) and name == "negative_slope":
        return "weight", (math.prod(shape),), lambda weight: weight.reshape(shape)
    if isinstance(module, nnx.LinearGeneral) and name == "bias":
        return name, (math.prod(shape),), lambda bias: bias.reshape(shape)
    if name != "kernel":
        return name, shape
    if isinstance(module, nnx.LinearGeneral):
        outputs = math.prod(module.out_features)
        return "weight", (outputs, math.prod(shape) // outputs), lambda w: w.T.reshape(shape)
    if isinstance(module, ConvTranspose3D | nnx.ConvTranspose) and not module.transpose_kernel:
        *window, inputs, outputs = shape
        groups = getattr(module, "feature_group_count", 1)
        stored = (inputs * groups, outputs // groups, *window)
        return "weight", stored, functools.partial(_unflipped, groups=groups)
    if isinstance(module, nnx.Linear | nnx.Conv | nnx.ConvTranspose | Conv3D | ConvTranspose3D):
        return "weight", (shape[-1], shape[-2], *shape[:-2]), _channels_last
    return name, shape


def _channels_last(weight: np.ndarray) -> np.ndarray:
    return np.moveaxis(weight, (0, 1), (-1, -2))


def _unflipped(weight: np.ndarray, groups: int) -> Any:
    """PyTorch holds the kernel of the convolution that a transposed one is the adjoint of."""
    kernel: Any = np.flip(_channels_last(weight), tuple(range(weight.ndim - 2)))
    return swap_channels(kernel, groups)


def _recurrent(module: RNN | LSTM | GRU, layer: str, prefix: str) -> Iterator[Source]:
    if isinstance(module, GRU) and not module.reset_after:
        raise ValueError(
            f"load_torch: the GRU at {prefix or 'the root'!r} has reset_after=False, so it would "
            "compute something else with PyTorch's weights. Build it with reset_after=True."
        )
    stems = {"input_kernel": ["weight_ih"], "hidden_kernel": ["weight_hh"]}
    if isinstance(module, GRU):
        stems |= {"bias": ["bias_ih"], "hidden_bias": ["bias_hh"]}
    else:
        stems |= {"bias": ["bias_ih", "bias_hh"]}
    for path, variable in nnx.to_flat_state(nnx.state(getattr(module, layer), nnx.Param)):
        direction, name = map(str, path)
        suffix = layer.replace("layer_", "_l") + "_reverse" * (direction == "backward")
        if name in stems:
            keys = tuple(prefix + stem + suffix for stem in stems[name])
            yield Source(variable, keys, variable.shape[::-1], lambda *each: np.sum(each, 0).T)
        else:
            yield Source(variable, (f"{prefix}{layer}.{direction}.{name}",), variable.shape)
