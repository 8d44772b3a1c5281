"""Matches a state dict to a module's variables, and fills them only if all of it fits."""

import collections
import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerkit.interop import remedies, reparametrized
from layerkit.interop.entries import EntriesByKey, as_numpy, complaint
from layerkit.interop.layouts import Source, sources


def load_torch(
    module: nnx.Module,
    state_dict: Mapping[str, Any],
    *,
    prefix: str = "",
    rename: Callable[[str], str] | None = None,
    ignore: str | Iterable[str] = (),
) -> None:
    """Fills an NNX module in place from PyTorch's names and layouts.

    It knows layerkit's modules, and Flax's `Linear`, `LinearGeneral`, `Conv`, `ConvTranspose`,
    `Embed`, `PReLU`, `MultiHeadAttention` and norms. Any other variable is copied as it is, from
    the key of its own name. Attribute names and list indices make up the keys, and `nnx.Sequential`
    counts as a list. A weight under `weight_norm`, `spectral_norm` or pruning loads as the one
    array that PyTorch computes with in eval mode.

    A variable that has several keys, because the module shares it or `rename` merges them, needs
    just one. Those that are given must be equal.

    Args:
      module: keeps its types and shardings. It may be abstract, from `nnx.eval_shape`, if
        `state_dict` fills all of it: dropout's random stream has no key there.
      state_dict: maps keys to arrays or tensors, as `safetensors.numpy.load_file` returns.
      prefix: only the keys under it are read, and it is cut off before the next two apply.
      rename: turns a key of `state_dict` into the module's.
      ignore: glob patterns. A key of `state_dict` that matches is not read, and a variable whose
        key matches keeps its value if nothing else supplies it.

    Raises:
      ValueError: lists every missing, unused and misshapen key, or gives the call to write if
        the weights lie under another prefix. Nothing has been changed.

    Examples:
      >>> model = nnx.Sequential(nnx.relu, nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
      >>> load_torch(model, {"1.weight": np.array([[2.0, 3.0]]), "1.bias": np.array([1.0])})
      >>> model(jnp.ones(2)).tolist()
      [6.0]
    """
    _check_arguments(module, state_dict, prefix, rename, ignore)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if any(str(key).startswith(f"{prefix}.") for key in state_dict):
        prefix += "."
    by_variable = collections.defaultdict(list)
    for source in sources("load_torch", module):
        by_variable[id(source.variable)].append(source)
    known = {key for options in by_variable.values() for source in options for key in source.keys}

    def is_ignored(key: str) -> bool:
        names = key, prefix + key
        return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)

    entries: EntriesByKey = collections.defaultdict(dict)
    for key in state_dict:
        own = str(key).removeprefix(prefix)
        is_read = not is_ignored(own) and (own in known or not _is_step_count(own))
        if str(key).startswith(prefix) and is_read:
            if isinstance(state_dict[key], Mapping):
                better = remedies.better_call(state_dict, known, prefix, rename)
                raise TypeError(
                    f"load_torch: state_dict[{key!r}] is itself a mapping, as in a training "
                    f"checkpoint. {better or 'Pass the entry that holds the weights.'}"
                )
            entries[_renamed(own, rename)][key] = state_dict[key]
    reparametrized.fold(entries, known, module)

    problems = [
        f"unused: {_label(key, entries)}{remedies.for_unused(key)}"
        for key in entries
        if key not in known
    ]
    values = [
        _value(options, entries, lambda key: is_ignored(key) or _is_step_count(key), problems)
        for options in by_variable.values()
    ]
    if problems:
        under = f" under prefix {prefix!r}" if prefix else ""
        remedy = remedies.better_call(state_dict, known, prefix, rename) or "\n  ".join(
            ["Match the names with prefix= or rename=, or skip keys with ignore=.", *problems]
        )
        raise ValueError(
            f"load_torch: state_dict{under} does not fit the {type(module).__name__}, which is "
            f"unchanged. {remedy}"
        )
    pairs = zip(by_variable.values(), values, strict=True)
    updates = [(source.variable, value) for (source, *_), value in pairs if value is not None]
    _check_none_stays_abstract(module, {id(variable) for variable, _ in updates})
    for variable, value in updates:
        variable.set_value(_like(variable.get_value(), value))


def _is_step_count(key: str) -> bool:
    """PyTorch's batch norm counts its steps, and Flax's does not."""
    return key.endswith("num_batches_tracked")


def _check_none_stays_abstract(module: nnx.Module, filled: set[int]) -> None:
    paths = [
        ".".join(map(str, path))
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable)
        and isinstance(node.get_value(), jax.ShapeDtypeStruct)
        and id(node) not in filled
    ]
    if paths:
        raise ValueError(
            f"load_torch: the {type(module).__name__} is abstract, and state_dict gives no value "
            f"for {', '.join(paths)}. It is unchanged. Build it without nnx.eval_shape."
        )


def _check_arguments(module: Any, state_dict: Any, prefix: Any, rename: Any, ignore: Any) -> None:
    needs = [
        ("module", module, nnx.Module, "an NNX module. For Linen, load its NNX twin first"),
        ("state_dict", state_dict, Mapping, "model.state_dict(), or safetensors' load_file(path)"),
        ("prefix", prefix, str, "a string such as 'module.'"),
        ("rename", rename or str, Callable, "a function from one key to another"),
        ("ignore", ignore, Iterable, "glob patterns such as ['fc.*'], or () for none"),
    ]
    for name, value, kind, remedy in needs:
        if not isinstance(value, kind):  # type: ignore[arg-type]
            raise TypeError(f"load_torch: {name} is a {type(value).__name__}. Pass {remedy}.")


def _renamed(key: str, rename: Callable[[str], str] | None) -> str:
    new = rename(key) if rename else key
    if not isinstance(new, str):
        raise TypeError(
            f"load_torch: rename({key!r}) returned {new!r}. Return a key, or skip it with ignore=."
        )
    return new


def _label(key: str, entries: EntriesByKey) -> str:
    stored = ", ".join(map(str, entries[key]))
    return key if stored == key else f"{key} (from {stored})"


def _value(
    options: list[Source],
    entries: EntriesByKey,
    is_ignored: Callable[[str], bool],
    problems: list[str],
) -> np.ndarray | None:
    """One variable's new value. What stands in the way goes to `problems`."""
    given = [source for source in options if all(key in entries for key in source.keys)]
    if not given:
        absent = [key for key in options[0].keys if key not in entries]
        excused = any(is_ignored(key) for source in options for key in source.keys)
        problems += [] if excused else [f"missing: {key}, {options[0].shape}" for key in absent]
        return None
    unfit = [
        problem
        for source in given
        for key in source.keys
        for stored, value in entries[key].items()
        if (problem := complaint(stored, value, source))
    ]
    if unfit:
        problems += [problem for problem in unfit if problem not in problems]
        return None
    keys = [key for source in given for key in source.keys]
    arrays = {key: [as_numpy(value) for value in entries[key].values()] for key in keys}
    values = [source.convert(*(arrays[key][0] for key in source.keys)) for source in given]
    if not all(map(_are_equal, [values, *arrays.values()])):
        labels = " and ".join(_label(key, entries) for key in keys)
        problems.append(f"different values for one variable: {labels}")
    return values[0]


def _are_equal(arrays: list[np.ndarray]) -> bool:
    return all(np.array_equal(arrays[0], other, equal_nan=True) for other in arrays[1:])


def _like(old: Any, value: np.ndarray) -> jax.Array:
    """A copy of `value`, so that it does not follow a tensor that PyTorch goes on training."""
    new = jnp.array(value, old.dtype)
    sharding: Any = getattr(old, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        # Only `jax.set_mesh` knows the devices of an abstract module's mesh.
        has_devices = not mesh.empty and mesh == jax.sharding.get_abstract_mesh()
        return jax.device_put(new, sharding.spec) if has_devices else new
    return jax.device_put(new, sharding) if mesh or getattr(old, "committed", False) else new
