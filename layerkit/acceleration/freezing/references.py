"""Follows what an object refers to: its attributes, and a function's closure and globals."""

import gc
import hashlib
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from layerkit._core.capture import global_names, is_bound, is_nnx
from layerkit.acceleration.execution import Identical

# Their functions and classes hold no weights of their own.
_LIBRARIES = {"jax", "jaxlib", "flax", "equinox", "haiku", "keras", "numpy", "torch", "layerkit"}
_LIBRARIES |= sys.stdlib_module_names
_OPAQUE = (
    *(jax.Array, jax.Ref, np.ndarray, type, types.ModuleType, types.CodeType, types.FrameType),
    *(types.GeneratorType, types.BuiltinFunctionType),
)


def is_weight(target: Any) -> bool:
    return isinstance(target, jax.Array | np.ndarray | np.generic | float)


def is_jitted(target: Any) -> bool:
    return hasattr(type(target), "lower") and hasattr(target, "__wrapped__")


def is_from(package: str, kind: str, target: Any) -> bool:
    """Whether it is an instance of a class in a package that layerkit does not import."""
    return isinstance(target, getattr(sys.modules.get(package), kind, ()))


def reach(root: Any) -> tuple[dict[int, Any], dict[int, list[int]]]:
    """All objects that `root` leads to, by their ids, and the owners of each."""
    objects, owners, pending = {id(root): root}, dict[int, list[int]](), [root]
    for each in pending:
        for part in _parts(each):
            owners.setdefault(id(part), []).append(id(each))
            if id(part) not in objects:
                objects[id(part)] = part
                pending.append(part)
    return objects, owners


def contents(root: Any, counts: Callable[[Any], bool]) -> Hashable:
    """Differs once any of the things that count, and that `root` leads to, has changed."""
    objects, owners = reach(root)
    # Equal numbers may be one object, so each counts once for each place that it is in.
    return tuple(
        (_content(objects[key]), len(owners[key])) for key in owners if counts(objects[key])
    )


def _content(target: Any) -> Hashable:
    if isinstance(target, np.ndarray):
        return target.shape, target.dtype, hashlib.sha256(target.tobytes()).digest()
    return Identical(target) if isinstance(target, jax.Array) else repr(target)


def _parts(target: Any) -> Iterator[Any]:
    is_foreign = any(
        is_from(*kind, target)
        for kind in (("torch.nn", "Module"), ("keras", "Layer"), ("keras", "Variable"))
    )
    if isinstance(target, types.FunctionType):
        yield from (cell.cell_contents for cell in target.__closure__ or () if is_bound(cell))
        yield from named_globals(target).values()
        yield from (target.__defaults__, target.__kwdefaults__) if _is_users(target) else ()
    elif is_jitted(target):
        yield target.__wrapped__
    elif isinstance(target, types.MethodType):
        yield target.__self__
    elif isinstance(target, _OPAQUE) or is_foreign:
        return
    elif is_nnx(target) or not hasattr(type(target), "__deepcopy__"):
        yield from gc.get_referents(target)


def _is_users(target: types.FunctionType | type) -> bool:
    is_class = isinstance(target, type)
    module = target.__module__ if is_class else target.__globals__.get("__name__")  # type: ignore[union-attr]
    return str(module).partition(".")[0] not in _LIBRARIES


def named_globals(function: types.FunctionType) -> dict[str, Any]:
    names = global_names(function.__code__, "LOAD_GLOBAL") if _is_users(function) else ()
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def class_members(kind: type, methods: Iterable[str]) -> list[Any]:
    """Those methods of a user's class, and its other attributes that they name."""
    members = {
        n: x for base in filter(_is_users, kind.__mro__[::-1]) for n, x in vars(base).items()
    }
    names = [name for name in methods if name in members]
    for name in names:
        method = getattr(members[name], "__wrapped__", members[name])
        named = method.__code__.co_names if isinstance(method, types.FunctionType) else ()
        names += [each for each in named if each in members and each not in names]
    return [members[name] for name in names]
