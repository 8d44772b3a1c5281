"""Copies a callable with all the weights that it can reach, so that later changes pass it by.

A model is traced anew for each shape, perhaps long after it was frozen. By then its variables may
have been trained, its mode switched, or its arrays donated.
"""

import copy
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerkit._core.capture import Overlay, global_names, is_bound, is_nnx

_LIBRARIES = {"jax", "flax", "equinox", "haiku", "keras", "numpy", "torch", "layerkit"}
_LIBRARIES |= sys.stdlib_module_names


class Snapshot:
    """`model` is the copy. Keras's objects are not copied: their variables' values are kept."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.keras_variables: list[tuple[Any, jax.Array]] = []
        objects, holders = self._reach(model)
        # `deepcopy` leaves alone what it finds here: all that leads to no weight.
        memo = {key: each for key, each in objects.items() if key not in holders}
        held = [objects[key] for key in holders]
        functions = [each for each in held if isinstance(each, types.FunctionType)]
        memo |= {id(function): _emptied(function) for function in functions}
        # Flax's own `deepcopy` would not pass the memo on.
        modules = [each for each in held if isinstance(each, nnx.Pytree)]
        memo |= {id(module): object.__new__(type(module)) for module in modules}
        with jax.core.eval_context():
            # A variable passes `deepcopy` on to its array.
            variables = (each for each in held if isinstance(each, nnx.Variable))
            memo |= {id(each): jax.tree.map(copy.deepcopy, each) for each in variables}
            for each in filter(_is_jitted, held):
                memo[id(each)] = copy.deepcopy(each.__wrapped__, memo)
            for module in modules:
                vars(memo[id(module)]).update(copy.deepcopy(dict(vars(module)), memo))
            for function in functions:
                _fill(memo[id(function)], function, memo)
            self.model = copy.deepcopy(model, memo)

    def _reach(self, model: Any) -> tuple[dict[int, Any], set[int]]:
        """All objects that the model refers to, and which of them lead to a weight or a mode."""
        objects, owners, pending = {id(model): model}, dict[int, list[int]](), [model]
        keras, holders = sys.modules.get("keras"), []
        for each in pending:
            if isinstance(each, jax.core.Tracer):
                raise TypeError(
                    "freeze: the model's weights are being traced. Freeze it outside jit and grad."
                )
            if keras and isinstance(each, keras.Layer | keras.Variable):
                variables = each.variables if isinstance(each, keras.Layer) else [each]
                self.keras_variables += [(v, jnp.copy(v.value)) for v in variables]
                continue
            if isinstance(each, jax.Array | np.ndarray) or is_nnx(each):
                holders.append(id(each))
            for part in _parts(each):
                owners.setdefault(id(part), []).append(id(each))
                if id(part) not in objects:
                    objects[id(part)] = part
                    pending.append(part)
        found = set(holders) & objects.keys()
        for key in (holders := list(found)):
            holders += (new := [owner for owner in set(owners.get(key, ())) if owner not in found])
            found.update(new)
        return objects, found


def _is_jitted(target: Any) -> bool:
    return hasattr(type(target), "lower") and hasattr(target, "__wrapped__")


def _parts(target: Any) -> Iterator[Any]:
    torch_module = getattr(sys.modules.get("torch.nn"), "Module", ())
    if isinstance(target, types.FunctionType):
        yield from (cell.cell_contents for cell in target.__closure__ or () if is_bound(cell))
        yield from (target.__defaults__, target.__kwdefaults__, *_globals(target).values())
    elif _is_jitted(target):
        yield target.__wrapped__
    elif isinstance(target, types.MethodType):
        yield target.__self__
    elif isinstance(target, jax.Array | np.ndarray | type | types.ModuleType | torch_module):
        return
    elif is_nnx(target) or not hasattr(type(target), "__deepcopy__"):
        opaque = types.CodeType | types.FrameType | types.GeneratorType | types.BuiltinFunctionType
        yield from () if isinstance(target, opaque) else gc.get_referents(target)


def _globals(function: types.FunctionType) -> dict[str, Any]:
    """Those that it names. The functions of these libraries name no weights."""
    scope, code = function.__globals__, function.__code__
    if str(scope.get("__name__")).partition(".")[0] in _LIBRARIES:
        return {}
    return {name: scope[name] for name in global_names(code, "LOAD_GLOBAL") if name in scope}


def _emptied(function: types.FunctionType) -> types.FunctionType:
    """A copy whose cells and globals are still to be filled, since they may lead back to it."""
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    scope = Overlay(function.__globals__, {})
    own = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    own.__dict__.update(function.__dict__)
    return own


def _fill(own: Any, function: types.FunctionType, memo: dict[int, Any]) -> None:
    for cell, original in zip(own.__closure__ or (), function.__closure__ or (), strict=True):
        if is_bound(original):
            cell.cell_contents = copy.deepcopy(original.cell_contents, memo)
    own.__globals__.update({n: copy.deepcopy(x, memo) for n, x in _globals(function).items()})
    own.__defaults__ = copy.deepcopy(function.__defaults__, memo)
    own.__kwdefaults__ = copy.deepcopy(function.__kwdefaults__, memo)
