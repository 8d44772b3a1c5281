"""Finds the modules inside a callable, so that it can run on copies of them.

That names their arrays, and lets a module change its own state without touching the user's.
"""

import contextlib
import dis
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerkit._core.ordering import order_of, restore_order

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
    parts = {"model": model} | {f"args/{index}": arg for index, arg in enumerate(args)}
    finder = ModuleFinder()
    opened, modules = finder.open_all(parts), finder.modules
    splits = [_split(module) for module in modules.values()]
    entries, structure = jax.tree.flatten_with_path([state for state, _ in splits])
    traced = [index for index, (_, leaf) in enumerate(entries) if _is_array(leaf)]
    order = order_of(modules)

    def step(arrays: Sequence[Any], x: Any) -> tuple[Any, list[Any]]:
        given = dict(zip(traced, arrays, strict=True))
        leaves = [given.get(index, leaf) for index, (_, leaf) in enumerate(entries)]
        states = zip(modules, splits, jax.tree.unflatten(structure, leaves), strict=True)
        copies = restore_order({name: merge(state) for name, (_, merge), state in states}, order)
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


def _split(module: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A pytree of its arrays, and the way back. An NNX module may be a graph with cycles."""
    if isinstance(module, nnx.Module):
        structure, state = nnx.split(module, graph=True)
        return state, functools.partial(nnx.merge, structure)
    return module, lambda copy: copy


Rebuild = Callable[[dict[str, Any]], Any]


class ModuleFinder:
    """Collects in `modules` the models that a callable refers to.

    With `only`, those are all objects that pass that test, callable or not, and nothing else.
    """

    def __init__(self, *, only: Callable[[Any], bool] | None = None) -> None:
        self.modules: dict[str, Any] = {}
        self._takes_any = only is not None
        self._is_module = only or _holds_arrays
        self._functions: dict[types.FunctionType, Rebuild | None] = {}

    def open(self, target: Any, name: str) -> Rebuild | None:
        """Finds the modules inside `target`. The result puts copies in their place."""
        if isinstance(target, types.MethodType) and self._is_module(target.__self__):
            owner = self._register(target.__self__, name)
            return lambda copies: types.MethodType(target.__func__, copies[owner])
        if (self._takes_any or callable(target)) and self._is_module(target):
            return operator.itemgetter(self._register(target, name))
        if type(target) is functools.partial:
            return self._open_partial(target, name)
        if not isinstance(target, types.FunctionType):
            return None
        if target not in self._functions:
            # A function that refers to itself finds this entry, and the search ends.
            self._functions[target] = None
            self._functions[target] = self._open_function(target)
        return self._functions[target]

    def open_all(self, targets: Mapping[str, Any]) -> dict[str, Rebuild]:
        opened = {name: self.open(target, name) for name, target in targets.items()}
        return {name: rebuild for name, rebuild in opened.items() if rebuild}

    def _register(self, module: Any, name: str) -> str:
        known = (key for key, other in self.modules.items() if other is module)
        key = next(known, name if name not in self.modules else f"{name}_{len(self.modules)}")
        self.modules[key] = module
        return key

    def _open_partial(self, partial: functools.partial[Any], name: str) -> Rebuild | None:
        leading = {name: partial.func} | {f"args/{i}": arg for i, arg in enumerate(partial.args)}
        parts, keywords = self.open_all(leading), self.open_all(partial.keywords)

        def rebuild(copies: dict[str, Any]) -> Model:
            function, *args = (leading | _rebuilt(parts, copies)).values()
            named = partial.keywords | _rebuilt(keywords, copies)
            return functools.partial(function, *args, **named)

        return rebuild if parts or keywords else None

    def _open_function(self, function: Any) -> Rebuild | None:
        """Opens `jax.vmap(model)`, and `lambda x: model(x)[0]` for a local or a global `model`."""
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        local = self.open_all(
            {n: cell.cell_contents for n, cell in cells.items() if is_bound(cell)}
        )
        named = {name: scope.get(name) for name in global_names(code, "LOAD_GLOBAL")}
        module_level = self.open_all(
            {n: v for n, v in named.items() if not _is_foreign_function(v, scope)}
        )

        def rebuild(copies: dict[str, Any]) -> Model:
            replaced = {n: types.CellType(part) for n, part in _rebuilt(local, copies).items()}
            closure = tuple((cells | replaced).values())

            def in_scope(scope: dict[str, Any]) -> Model:
                name, defaults = function.__name__, function.__defaults__
                copy = types.FunctionType(code, scope, name, defaults, closure)
                copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
                return copy

            parts = _rebuilt(module_level, copies)
            if not (parts and _writes_globals(code)):
                return in_scope(Overlay(scope, parts) if parts else scope)

            # Other functions must see its writes at once, so it runs in the real globals.
            return _standing_in(scope, parts)(in_scope(scope))

        return rebuild if local or module_level else None


@contextlib.contextmanager
def _standing_in(scope: dict[str, Any], copies: dict[str, Any]) -> Iterator[None]:
    """Puts copies in the place of some globals. One that is assigned meanwhile stays so."""
    originals = {name: scope[name] for name in copies if name in scope}
    scope.update(copies)
    try:
        yield
    finally:
        scope.update({n: each for n, each in originals.items() if scope.get(n) is copies[n]})


def _writes_globals(code: types.CodeType) -> bool:
    written = global_names(code, "STORE_GLOBAL") + global_names(code, "DELETE_GLOBAL")
    return bool(written) or "globals" in global_names(code, "LOAD_GLOBAL")


class Overlay(dict[str, Any]):
    """Globals in which some names stand for copies. The others are read from the real ones.

    Unlike a change of the real globals, it is hidden from other threads.
    """

    def __init__(self, scope: dict[str, Any], copies: dict[str, Any]) -> None:
        # Python itself reads the special names without asking `__missing__`.
        super().__init__({k: v for k, v in scope.items() if k.startswith("__")} | copies)
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name]


def _rebuilt(parts: Mapping[str, Rebuild], copies: dict[str, Any]) -> dict[str, Any]:
    return {name: rebuild(copies) for name, rebuild in parts.items()}


def _is_foreign_function(target: Any, scope: dict[str, Any]) -> bool:
    """A plain function of another file is a library's. One that wraps something may be a model."""
    plain = isinstance(target, types.FunctionType) and not target.__closure__
    return plain and target.__globals__ is not scope


@functools.lru_cache(maxsize=256)
def global_names(code: types.CodeType, access: str) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == access]
    nested = [global_names(c, access) for c in code.co_consts if isinstance(c, types.CodeType)]
    return tuple(dict.fromkeys(itertools.chain(own, *nested)))


def is_nnx(target: Any) -> bool:
    """Whether it is a module, an optimizer, a set of random streams or a variable of NNX."""
    return isinstance(target, nnx.Pytree | nnx.Variable)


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


def is_bound(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
