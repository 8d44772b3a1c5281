"""Finds the modules inside a callable, so that it can run on copies of them.

That names their arrays, and lets a module change its own state without touching the user's.
"""

import dis
import functools
import itertools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerkit._core import versions

Model = Callable[..., Any]


class Captured(NamedTuple):
    """A model's arrays and their paths.

    `step(arrays, x)` runs a copy of it that holds `arrays`. It returns the output, and what the
    copy holds in their places afterwards.
    """

    arrays: list[Any]
    paths: list[str]
    step: Callable[[Sequence[Any], Any], tuple[Any, list[Any]]]

    def call(self, arrays: Sequence[Any], x: Any) -> Any:
        return self.step(arrays, x)[0]


def capture(model: Model, args: tuple[Any, ...]) -> Captured:
    modules: dict[str, Any] = {}
    parts = {"model": model} | {f"args/{index}": arg for index, arg in enumerate(args)}
    opened = _open_all(parts, modules, set())
    splits = [_split(module) for module in modules.values()]
    entries, structure = jax.tree.flatten_with_path([state for state, _ in splits])
    traced = [index for index, (_, leaf) in enumerate(entries) if _is_array(leaf)]

    def step(arrays: Sequence[Any], x: Any) -> tuple[Any, list[Any]]:
        given = dict(zip(traced, arrays, strict=True))
        leaves = [given.get(index, leaf) for index, (_, leaf) in enumerate(entries)]
        states = zip(modules, splits, jax.tree.unflatten(structure, leaves), strict=True)
        copies = {name: merge(state) for name, (_, merge), state in states}
        function, *others = (parts | _rebuilt(opened, copies)).values()
        output = function(x, *others)
        after = dict(jax.tree.leaves_with_path([_split(copy)[0] for copy in copies.values()]))
        return output, [after.get(entries[index][0], given[index]) for index in traced]

    weights = (keys for keys, leaf in entries if _is_array(leaf) and _is_float(leaf))
    several = len({keys[0] for keys in weights}) > 1

    def path(keys: Any) -> str:
        owner = [list(modules)[keys[0].idx]] if several else []
        # A `Partial` keeps its arguments under indices that mean nothing to its user.
        named = [key for key in keys[1:] if not isinstance(key, jax.tree_util.FlattenedIndexKey)]
        if len(named) < len(keys) - 1 and named and hasattr(named[0], "idx"):
            named = named[1:]
        return "/".join([*owner, *(jax.tree_util.keystr((key,), simple=True) for key in named)])

    return Captured([entries[i][1] for i in traced], [path(entries[i][0]) for i in traced], step)


def call_stateless(captured: Captured, arrays: Sequence[Any], x: Any, complaint: str) -> Any:
    """As `captured.call`, but raises `complaint` if the model changes one of its arrays."""
    step = jax.jit(captured.step)
    jaxpr, _ = versions.open_jaxpr(step.trace(arrays, x).jaxpr)
    if None in _origins(jaxpr)[len(jaxpr.outvars) - len(arrays) :]:
        raise ValueError(complaint)
    return step(arrays, x)[0]


def _origins(jaxpr: Any) -> list[int | None]:
    """For each output, the input that it merely hands on, if there is one.

    NNX's transformations pass all of a module's arrays through a call, changed or not.
    """
    origins: dict[int, int | None] = {id(variable): i for i, variable in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        operands = [origins.get(id(atom)) for atom in equation.invars]
        if equation.primitive.name in ("transpose", "reshard", "pvary"):
            origins[id(equation.outvars[0])] = operands[0]
        elif equation.primitive.name in ("jit", "remat2", "checkpoint", "scan", "shard_map"):
            inner = _origins(versions.open_jaxpr(equation.params["jaxpr"])[0])
            for variable, index in zip(equation.outvars, inner, strict=True):
                origins[id(variable)] = None if index is None else operands[index]
    return [origins.get(id(atom)) for atom in jaxpr.outvars]


def _split(module: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A pytree of its arrays, and the way back. An NNX module may be a graph with cycles."""
    if isinstance(module, nnx.Module):
        structure, state = nnx.split(module, graph=True)
        return state, functools.partial(nnx.merge, structure)
    return module, lambda copy: copy


Rebuild = Callable[[dict[str, Any]], Any]


def _open(target: Any, name: str, modules: dict[str, Any], seen: set[int]) -> Rebuild | None:
    """Adds the modules inside `target` to `modules`. The result puts copies in their place."""
    if isinstance(target, types.MethodType) and _holds_arrays(target.__self__):
        owner = _register(target.__self__, name, modules)
        return lambda copies: types.MethodType(target.__func__, copies[owner])
    if callable(target) and _holds_arrays(target):
        return operator.itemgetter(_register(target, name, modules))
    if type(target) is functools.partial:
        return _open_partial(target, name, modules, seen)
    if isinstance(target, types.FunctionType) and id(target) not in seen:
        seen.add(id(target))
        return _open_function(target, modules, seen)
    return None


def _register(module: Any, name: str, modules: dict[str, Any]) -> str:
    known = (key for key, other in modules.items() if other is module)
    key = next(known, name if name not in modules else f"{name}_{len(modules)}")
    modules[key] = module
    return key


def _open_all(
    targets: Mapping[str, Any], modules: dict[str, Any], seen: set[int]
) -> dict[str, Rebuild]:
    opened = {name: _open(target, name, modules, seen) for name, target in targets.items()}
    return {name: rebuild for name, rebuild in opened.items() if rebuild}


def _rebuilt(parts: Mapping[str, Rebuild], copies: dict[str, Any]) -> dict[str, Any]:
    return {name: rebuild(copies) for name, rebuild in parts.items()}


def _open_partial(
    partial: functools.partial[Any], name: str, modules: dict[str, Any], seen: set[int]
) -> Rebuild | None:
    leading = {name: partial.func} | {f"args/{i}": arg for i, arg in enumerate(partial.args)}
    parts, keywords = (_open_all(group, modules, seen) for group in (leading, partial.keywords))

    def rebuild(copies: dict[str, Any]) -> Model:
        function, *args = (leading | _rebuilt(parts, copies)).values()
        return functools.partial(function, *args, **partial.keywords | _rebuilt(keywords, copies))

    return rebuild if parts or keywords else None


def _open_function(function: Any, modules: dict[str, Any], seen: set[int]) -> Rebuild | None:
    """Opens `jax.vmap(model)`, and `lambda x: model(x)[0]` for a local or a global `model`."""
    code, scope = function.__code__, function.__globals__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    enclosed = {name: cell.cell_contents for name, cell in cells.items() if _is_bound(cell)}
    local = _open_all(enclosed, modules, seen)
    named = {name: scope.get(name) for name in _global_names(code)}
    named = {name: v for name, v in named.items() if not _is_foreign_function(v, scope)}
    module_level = _open_all(named, modules, seen)

    def rebuild(copies: dict[str, Any]) -> Model:
        replaced = {name: types.CellType(part) for name, part in _rebuilt(local, copies).items()}
        copy = types.FunctionType(
            code,
            scope | _rebuilt(module_level, copies) if module_level else scope,
            function.__name__,
            function.__defaults__,
            tuple((cells | replaced).values()),
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    return rebuild if local or module_level else None


def _is_foreign_function(target: Any, scope: dict[str, Any]) -> bool:
    """A plain function of another file is a library's. One that wraps something may be a model."""
    plain = isinstance(target, types.FunctionType) and not target.__closure__
    return plain and target.__globals__ is not scope


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = [_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return tuple(dict.fromkeys(itertools.chain(own, *nested)))


def _holds_arrays(target: Any) -> bool:
    """Whether it is an NNX module, or a pytree of arrays as an Equinox module is."""
    if isinstance(target, nnx.Module):
        return True
    return any(leaf is not target and _is_array(leaf) for leaf in jax.tree.leaves(target))


def _is_array(leaf: Any) -> bool:
    # Integer NumPy arrays stay as they are, since models use them for shapes and axes.
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and _is_float(leaf))


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _is_bound(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
