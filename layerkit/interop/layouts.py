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
from layerkit.interop.modules import TorchModule, Unsaved, aliases
from layerkit.norm.modules import BatchNorm, GroupNorm
from layerkit.recurrent.modules import GRU, LSTM, RNN

_NORMS = (
    *(BatchNorm, GroupNorm),
    *(nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm),
)
_NORM_KEYS = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)
_PROJECTIONS = ("query", "key", "value")


class Source(NamedTuple):
    """One place where PyTorch keeps a variable.

    Attributes:
      keys: the arrays that it is made from. Each has `shape`.
      convert: from those arrays to the variable's value.
      restore: from the value to the first array. Any other is then zero.
      part: which of several variables it is that one array stacks along its first axis.
      is_written: False for a spelling that is only read.
    """

    variable: nnx.Variable
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    convert: Callable[..., Any] = np.asarray
    restore: Callable[..., Any] = np.asarray
    part: int = 0
    is_written: bool = True


def sources(op: str, module: nnx.Module) -> Iterator[Source]:
    """Lists a variable once for each path that leads to it, as PyTorch's `state_dict` does."""
    for prefix, node in walk(module):
        for name, child in _children(node):
            if _is_recurrent_layer(node, name):
                yield from _recurrent(op, node, name, prefix)
            elif _is_attention_projection(node, name):
                yield from _attention(node, name, prefix)
            elif _is_weight(child):
                key, *layout = _layout(node, str(name), child.shape)
                yield Source(child, (prefix + key,), *layout)
        for key, variable in aliases(node) if isinstance(node, TorchModule) else ():
            if _is_weight(variable):
                yield Source(variable, (prefix + key,), variable.shape)


def walk(node: Any, prefix: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each node that PyTorch has a module for, after the start that its keys have in common."""
    if id(node) in parents:
        return
    yield prefix, node
    for name, child in _children(node):
        is_merged = _is_recurrent_layer(node, name) or _is_attention_projection(node, name)
        if not is_merged and not isinstance(child, nnx.Variable):
            yield from walk(child, f"{prefix}{name}.", (*parents, id(node)))


def _is_weight(node: Any) -> bool:
    is_saved = isinstance(node, nnx.Variable) and not isinstance(node, (*_NOT_WEIGHTS, Unsaved))
    return is_saved and hasattr(node.get_value(), "shape")


def _is_recurrent_layer(node: Any, name: Any) -> bool:
    return isinstance(node, RNN | LSTM | GRU) and bool(re.fullmatch(r"layer_\d+", name))


def _is_attention_projection(node: Any, name: Any) -> bool:
    is_attention = isinstance(node, nnx.MultiHeadAttention) and name in (*_PROJECTIONS, "out")
    return is_attention and isinstance(getattr(node, name), nnx.LinearGeneral)


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, nnx.Module):
        attributes = dict(vars(node))
        layers = attributes.pop("layers") if isinstance(node, nnx.Sequential) else ()
        return [*enumerate(layers), *attributes.items()]
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _layout(module: Any, name: str, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The key of a module's own variable, its shape there, and any conversions from and to it."""
    if isinstance(module, _NORMS):
        return _NORM_KEYS.get(name, name), shape
    if isinstance(module, nnx.Embed) and name == "embedding":
        return "weight", shape
    if isinstance(module, nnx.PReLU) and name == "negative_slope":
        return "weight", (math.prod(shape),), lambda weight: weight.reshape(shape), np.ravel
    if isinstance(module, nnx.LinearGeneral) and name == "bias":
        return name, (math.prod(shape),), lambda bias: bias.reshape(shape), np.ravel
    if name != "kernel":
        return name, shape
    if isinstance(module, nnx.LinearGeneral):
        outputs = math.prod(module.out_features)
        matrix = (outputs, math.prod(shape) // outputs)
        return "weight", matrix, lambda w: w.T.reshape(shape), lambda k: k.reshape(-1, outputs).T
    if isinstance(module, ConvTranspose3D | nnx.ConvTranspose) and not module.transpose_kernel:
        *window, inputs, outputs = shape
        groups = getattr(module, "feature_group_count", 1)
        stored = (inputs * groups, outputs // groups, *window)
        conversions = (functools.partial(way, groups=groups) for way in (_unflipped, _flipped))
        return "weight", stored, *conversions
    if isinstance(module, nnx.Linear | nnx.Conv | nnx.ConvTranspose | Conv3D | ConvTranspose3D):
        return "weight", (shape[-1], shape[-2], *shape[:-2]), _channels_last, _channels_first
    return name, shape


def _channels_last(weight: np.ndarray) -> np.ndarray:
    return np.moveaxis(weight, (0, 1), (-1, -2))


def _channels_first(kernel: np.ndarray) -> np.ndarray:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _unflipped(weight: np.ndarray, groups: int) -> Any:
    """PyTorch holds the kernel of the convolution that a transposed one is the adjoint of."""
    kernel: Any = np.flip(_channels_last(weight), tuple(range(weight.ndim - 2)))
    return swap_channels(kernel, groups)


def _flipped(kernel: Any, groups: int) -> np.ndarray:
    return _channels_first(np.flip(swap_channels(kernel, groups), tuple(range(kernel.ndim - 2))))


def _attention(module: Any, projection: str, prefix: str) -> Iterator[Source]:
    """`nn.MultiheadAttention` stacks the three projections, unless their inputs differ in size."""
    layer = getattr(module, projection)
    is_stacked = len({getattr(module, name).kernel.shape for name in _PROJECTIONS}) == 1
    for name, variable in _children(layer):
        if not _is_weight(variable):
            continue
        key, *layout = _layout(layer, name, variable.shape)
        own = Source(variable, (f"{prefix}{projection}.{key}",), *layout)
        if projection == "out":
            yield own._replace(keys=(f"{prefix}out_proj.{key}",))
        elif key == "weight" and not is_stacked:
            yield own._replace(keys=(f"{prefix}{projection[0]}_proj_weight",))
        else:
            yield _third(own, f"{prefix}in_proj_{key}", _PROJECTIONS.index(projection))
        yield own._replace(is_written=False)


def _third(source: Source, key: str, part: int) -> Source:
    return source._replace(
        keys=(key,),
        shape=(3 * source.shape[0], *source.shape[1:]),
        convert=lambda stacked: source.convert(np.split(stacked, 3)[part]),
        part=part,
    )


def _recurrent(op: str, module: RNN | LSTM | GRU, layer: str, prefix: str) -> Iterator[Source]:
    if isinstance(module, GRU) and not module.reset_after:
        raise ValueError(
            f"{op}: the GRU at {prefix or 'the root'!r} has reset_after=False, so it would "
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
            shape = variable.shape[::-1]
            yield Source(variable, keys, shape, lambda *each: np.sum(each, 0).T, np.transpose)
        else:
            yield Source(variable, (f"{prefix}{layer}.{direction}.{name}",), variable.shape)
