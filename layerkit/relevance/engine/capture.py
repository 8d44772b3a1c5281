"""Finds the modules inside a callable, so that it can run on copies of them.

That names their arrays, and lets a module change its own state without touching the user's.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Model = Callable[..., Any]


class Captured(NamedTuple):
    """A model's arrays and their paths. `call(arrays, x)` runs a copy of it that holds `arrays`."""

    arrays: list[Any]
    paths: list[str]
    call: Callable[[Sequence[Any], Any], Any]


def capture(model: Model, args: tuple[Any, ...]) -> Captured:
    modules: dict[str, Any] = {}
    rebuild_model = _open(model, "model", modules, frozenset())
    rebuild_args = [_open(arg, f"args/{i}", modules, frozenset()) for i, arg in enumerate(args)]
    entries, structure = jax.tree.flatten_with_path(list(modules.values()))
    traced = [index for index, (_, leaf) in enumerate(entries) if _is_array(leaf)]

    def call(arrays: Sequence[Any], x: Any) -> Any:
        given = dict(zip(traced, arrays, strict=True))
        leaves = [given.get(index, leaf) for index, (_, leaf) in enumerate(entries)]
        copies = dict(zip(modules, jax.tree.unflatten(structure, leaves), strict=True))
        return rebuild_model(copies)(x, *(rebuild(copies) for rebuild in rebuild_args))

    def path(keys: Any) -> str:
        owner = [list(modules)[keys[0].idx]] if len(modules) > 1 else []
        # A `Partial` keeps its arguments under indices that mean nothing to its user.
        named = [key for key in keys[1:] if not isinstance(key, jax.tree_util.FlattenedIndexKey)]
        if len(named) < len(keys) - 1 and named and hasattr(named[0], "idx"):
            named = named[1:]
        return "/".join([*owner, *(jax.tree_util.keystr((key,), simple=True) for key in named)])

    return Captured([entries[i][1] for i in traced], [path(entries[i][0]) for i in traced], call)


Rebuild = Callable[[dict[str, Any]], Any]


def _open(target: Any, name: str, modules: dict[str, Any], seen: frozenset[int]) -> Rebuild:
    """Adds the modules inside `target` to `modules`. The result puts copies in their place."""
    if _is_module(target):
        known = (key for key, module in modules.items() if module is target)
        key = next(known, name if name not in modules else f"{name}_{len(modules)}")
        modules[key] = target
        return lambda copies: copies[key]
    if isinstance(target, types.MethodType) and _is_module(target.__self__):
        owner = _open(target.__self__, name, modules, seen)
        return lambda copies: types.MethodType(target.__func__, owner(copies))
    if type(target) is functools.partial:
        function, *parts = (_open(p, name, modules, seen) for p in (target.func, *target.args))
        keywords = {key: _open(part, key, modules, seen) for key, part in target.keywords.items()}
        return lambda copies: functools.partial(
            function(copies),
            *(part(copies) for part in parts),
            **{k: part(copies) for k, part in keywords.items()},
        )
    if isinstance(target, types.FunctionType) and id(target) not in seen:
        return _open_function(target, modules, seen | {id(target)})
    return lambda _: target


def _open_function(function: Any, modules: dict[str, Any], seen: frozenset[int]) -> Rebuild:
    """Opens `lambda x: model(x)[0]`, whether `model` is a local variable or a global one."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    local = {name: cell.cell_contents for name, cell in cells.items() if _is_bound(cell)}
    module_level = {name: function.__globals__.get(name) for name in code.co_names}
    local, module_level = (
        {name: _open(v, name, modules, seen) for name, v in scope.items() if _holds_module(v)}
        for scope in (local, module_level)
    )
    if not local and not module_level:
        return lambda _: function

    def rebuild(copies: dict[str, Any]) -> Model:
        replaced = {name: part(copies) for name, part in module_level.items()}
        closure = tuple(
            types.CellType(local[name](copies)) if name in local else cell
            for name, cell in cells.items()
        )
        scope = function.__globals__ | replaced if replaced else function.__globals__
        copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    return rebuild


def _holds_module(target: Any) -> bool:
    if type(target) is functools.partial:
        return any(map(_holds_module, (target.func, *target.args, *target.keywords.values())))
    return _is_module(target.__self__ if isinstance(target, types.MethodType) else target)


def _is_module(target: Any) -> bool:
    """Whether it is a pytree with methods that holds arrays, as in NNX and Equinox."""
    if isinstance(target, dict | list | tuple) and not callable(target):
        return False
    leaves = jax.tree.leaves(target)
    return any(leaf is not target and _is_array(leaf) for leaf in leaves)


def _is_array(leaf: Any) -> bool:
    # Integer NumPy arrays stay as they are, since models use them for shapes and axes.
    if isinstance(leaf, np.ndarray):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, jax.Array)


def _is_bound(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
