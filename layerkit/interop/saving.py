"""Gives an NNX module's variables PyTorch's names and layouts."""

import collections
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from layerkit.interop.entries import as_numpy
from layerkit.interop.layouts import sources, walk
from layerkit.norm.modules import BatchNorm


def torch_state_dict(
    module: nnx.Module, *, prefix: str = "", rename: Callable[[str], str] | None = None
) -> dict[str, np.ndarray]:
    """The module's weights as PyTorch's `load_state_dict` takes them, after `torch.tensor`.

    It serves a module that `from_torch` made, and is the inverse of `load_torch` for one written
    by hand. An LSTM's or RNN's one bias becomes `bias_ih`, beside a `bias_hh` of zeros. Half types
    are widened to float32.

    Args:
      module: an NNX module.
      prefix: put before every key, after `rename`. A missing final dot is added.
      rename: turns a key of the module into PyTorch's: the other way than in `load_torch`.

    Examples:
      >>> model = nnx.Sequential(nnx.relu, nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
      >>> {key: array.shape for key, array in sorted(torch_state_dict(model).items())}
      {'1.bias': (3,), '1.weight': (3, 2)}
    """
    _check_arguments(module, prefix, rename)
    if prefix and not prefix.endswith("."):
        prefix += "."
    state: dict[str, np.ndarray] = {}
    for own, array in _arrays(module).items():
        key = rename(own) if rename else own
        if not isinstance(key, str):
            raise TypeError(f"torch_state_dict: rename({own!r}) returned {key!r}. Return a key.")
        if not np.array_equal(state.setdefault(prefix + key, array), array, equal_nan=True):
            raise ValueError(
                f"torch_state_dict: rename gives {own!r} the key {key!r}, which already holds "
                "other values. Give each variable a key of its own."
            )
    return state


def _arrays(module: nnx.Module) -> dict[str, np.ndarray]:
    parts: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for source in sources("torch_state_dict", module):
        if not source.is_written:
            continue
        first, *others = source.keys
        value = source.variable.get_value()
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise ValueError(
                f"torch_state_dict: {first} has no value. Call it outside nnx.jit, on a module "
                "that is not abstract."
            )
        # A copy, since PyTorch wants writable arrays without negative strides.
        array = parts[first][source.part] = np.array(source.restore(as_numpy(value)), order="C")
        parts.update({key: {0: np.zeros_like(array)} for key in others})
    arrays = {
        key: np.concatenate([each[part] for part in sorted(each)]) if len(each) > 1 else each[0]
        for key, each in parts.items()
    }
    norms = (prefix for prefix, node in walk(module) if isinstance(node, BatchNorm | nnx.BatchNorm))
    return arrays | {f"{prefix}num_batches_tracked": np.array(0) for prefix in norms}


def _check_arguments(module: object, prefix: object, rename: object) -> None:
    needs = [
        ("module", module, isinstance(module, nnx.Module), "an NNX module"),
        ("prefix", prefix, isinstance(prefix, str), "a string such as 'module.'"),
        ("rename", rename, rename is None or callable(rename), "a function from key to key"),
    ]
    for name, value, is_fit, remedy in needs:
        if not is_fit:
            raise TypeError(f"torch_state_dict: {name} is a {type(value).__name__}. Pass {remedy}.")
