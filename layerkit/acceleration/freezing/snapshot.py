"""Copies a callable with all the weights that it can reach, so that later changes pass it by.

A model is traced anew for each shape, perhaps long after it was frozen. By then its variables may
have been trained, its mode switched, or its arrays donated.
"""

import copy
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerkit._core.capture import Overlay, is_bound, is_nnx
from layerkit.acceleration.freezing import references
from layerkit.acceleration.freezing.references import is_from, is_weight


class Snapshot:
    """`model` is the copy.

    Classes and Keras's objects cannot be copied. The values of Keras's variables are kept, and any
    other weights that those hold are watched.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        objects, owners = references.reach(model)
        for each in objects.values():
            _check(each)
        models = [each for each in objects.values() if is_from("keras", "Layer", each)]
        self._layers = [layer for each in models for layer in _keras_layers(each)]
        variables = [each for each in objects.values() if is_from("keras", "Variable", each)]
        variables += [v for each in models for v in each.variables]
        self._kinds = dict.fromkeys(map(type, [*objects.values(), *self._layers]))
        bound = (each for each in objects.values() if isinstance(each, types.MethodType))
        self._methods = {"__call__", "call", *(each.__name__ for each in bound)}
        self._watched = self._uncopied()

        holders = [key for key, each in objects.items() if is_weight(each) or is_nnx(each)]
        found = set(holders)
        for key in holders:
            holders += (new := set(owners.get(key, ())) - found)
            found |= new
        # `deepcopy` leaves alone what it finds here: all that leads to no weight.
        memo = {key: each for key, each in objects.items() if key not in found}
        with jax.core.eval_context():
            self.keras_variables = [(each, jnp.copy(each.value)) for each in variables]
            self.model = _copy(model, [objects[key] for key in holders], memo)

    def _uncopied(self) -> Hashable:
        members = [references.class_members(kind, self._methods) for kind in self._kinds]
        settings = [
            [x for name, x in vars(layer).items() if is_weight(x) and not name.startswith("_")]
            for layer in self._layers
        ]
        return references.contents([members, settings], is_weight)

    def check_unchanged(self) -> None:
        if self._uncopied() != self._watched:
            raise ValueError(
                "freeze: this shape is new, but a weight that could not be copied has changed "
                "since the model was frozen: a class's attribute, a global that a method names, "
                "or a setting of a Keras layer. Freeze the model again."
            )

    def holds_tracer(self) -> bool:
        """Whether a trace has written to the copy."""
        objects = references.reach(self.model)[0].values()
        return any(isinstance(each, jax.core.Tracer) for each in objects)


def _check(target: Any) -> None:
    if isinstance(target, jax.Ref):
        raise TypeError("freeze: the model holds a mutable array. Give it the value, as ref[...].")
    if isinstance(target, jax.core.Tracer):
        raise TypeError(
            "freeze: the model's weights are being traced. Freeze it outside jit and grad."
        )
    if is_from("keras", "Layer", target) and not target.built:
        raise ValueError(
            f"freeze: the Keras layer {target.name} has no weights yet. Build it, or call it once."
        )


def _keras_layers(target: Any) -> list[Any]:
    from layerkit.acceleration import keras_models

    return keras_models.layers_in(target)


def _copy(model: Any, holders: list[Any], memo: dict[int, Any]) -> Any:
    """`deepcopy`, which is helped with the holders that it would not copy, or not by `memo`."""
    functions = [each for each in holders if isinstance(each, types.FunctionType)]
    shells = [each for each in holders if isinstance(each, nnx.Pytree | jax.custom_vjp)]
    # They are filled later, since what they hold may lead back to them.
    memo |= {id(function): _emptied(function) for function in functions}
    memo |= {id(each): object.__new__(type(each)) for each in shells}
    variables = (each for each in holders if isinstance(each, nnx.Variable))
    memo |= {id(each): jax.tree.map(copy.deepcopy, each) for each in variables}
    # A `jit` would keep the constants of its earlier traces.
    for each in filter(references.is_jitted, holders):
        memo[id(each)] = copy.deepcopy(each.__wrapped__, memo)
    for each in shells:
        vars(memo[id(each)]).update(copy.deepcopy(dict(vars(each)), memo))
    for function in functions:
        _fill(memo[id(function)], function, memo)
    return copy.deepcopy(model, memo)


def _emptied(function: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    scope = Overlay(function.__globals__, {})
    own = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
    own.__dict__.update(function.__dict__)
    return own


def _fill(own: Any, function: types.FunctionType, memo: dict[int, Any]) -> None:
    for cell, original in zip(own.__closure__ or (), function.__closure__ or (), strict=True):
        if is_bound(original):
            cell.cell_contents = copy.deepcopy(original.cell_contents, memo)
    own.__globals__.update(copy.deepcopy(references.named_globals(function), memo))
    own.__defaults__ = copy.deepcopy(function.__defaults__, memo)
    own.__kwdefaults__ = copy.deepcopy(function.__kwdefaults__, memo)
