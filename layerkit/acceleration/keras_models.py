"""An accelerated Keras model. This is the one file that touches what Keras does not document.

Keras's `__call__`, `stateless_call`, `fit` and `predict` all end in `call`. Only that is replaced,
so the casts, checks and scopes around it stay Keras's own. This file is imported with the first
Keras model, since layerkit does not depend on Keras.
"""

# mypy: disable-error-code="import-untyped"

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from layerkit.acceleration import execution, twins

_STEPS = "train_step", "test_step", "predict_step"
_COMPILED_STEPS = "train_function", "test_function", "predict_function"


def accelerated(layer: Any) -> Any:
    """A twin of a model or a layer."""
    if keras.backend.backend() != "jax":
        raise TypeError(
            f"accelerate: function is a Keras model on {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=jax before Keras is imported."
        )
    original: Any = type(layer)
    return twins.with_attributes(_twin_class(original), vars(layer))


def accelerated_method(method: Any) -> Callable[..., Any]:
    """Keras's own methods, such as `predict`, are the twin's. Any other is traced as `call` is."""
    layer, name = method.__self__, method.__name__
    if name == "stateless_call":
        return functools.wraps(method)(lambda *a, **k: execution.call(_InPlace(method), a, k))
    if hasattr(keras.Model, name):
        return getattr(accelerated(layer), name)
    return functools.wraps(method)(lambda *a, **k: _call(layer, method, a, k))


def layers_in(layer: Any) -> list[Any]:
    """Itself, and all those inside it."""
    return list(layer._flatten_layers())


@functools.cache
def _twin_class(original: Any) -> type:
    if twins.is_twin_class(original):
        return original

    @functools.wraps(original.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(self, functools.partial(original.call, self), args, kwargs)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        from layerkit import accelerate

        return accelerate, (twins.with_attributes(original, vars(self)),)

    members = twins.names_of(original) | {
        "call": call,
        "__reduce_ex__": reduce,
        # A saved model names this class, and so is the file that the original would write.
        "__class__": property(lambda _: original),
    }
    if issubclass(original, keras.Model):
        members |= {name: _CompiledStep(name) for name in _COMPILED_STEPS}
        steps = {name: getattr(original, name) for name in _STEPS}
        members |= {n: _whole(s) for n, s in steps.items() if s is not getattr(keras.Model, n)}
    return type(original)(original.__name__, (original,), members)


def _whole(step: Callable[..., Any]) -> Callable[..., Any]:
    """A model's own step may run its parts without its `call`, as that of a GAN does."""

    @functools.wraps(step)
    def accelerated_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not execution.is_staged():
            return step(self, *args, **kwargs)
        return execution.call(_InPlace(functools.partial(step, self)), args, kwargs)

    return accelerated_step


@dataclasses.dataclass(frozen=True)
class _InPlace:
    """Keeps a function's model from being copied, where Keras is set to make NNX modules."""

    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _CompiledStep:
    """The only attributes that a twin does not share: each would run the other's `call`."""

    def __init__(self, name: str) -> None:
        # Keras looks for state to save in every attribute whose name is not of this form.
        self._name, self._own_name = name, f"__accelerated_{name}__"

    def __get__(self, twin: Any, _: Any = None) -> Any:
        if twin is None:
            return self
        function, settings = vars(twin).get(self._own_name, (None, None))
        # A `compile` of the original makes new settings, and outdates the twin's steps too.
        return function if settings is vars(twin).get("_compile_config") else None

    def __set__(self, twin: Any, function: Any) -> None:
        vars(twin)[self._own_name] = function, vars(twin).get("_compile_config")
        if function is None:
            vars(twin)[self._name] = None


class _Scope(keras.StatelessScope):
    """Reads variables as they are outside it, and keeps their updates and new losses inside."""

    def __init__(self) -> None:
        self.outer = get_stateless_scope()
        collects = self.outer.collect_losses if self.outer else True
        super().__init__(collect_losses=collects, initialize_variables=False)
        self.losses = list(self.outer.losses) if self.outer else []
        self.updated: dict[int, Any] = {}
        self.added: list[Any] = []

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.updated[id(update[0])] = update[0]

    def add_loss(self, loss: Any) -> None:
        super().add_loss(loss)
        self.added.append(loss)

    def get_current_value(self, variable: Any) -> Any:
        if id(variable) in self.state_mapping:
            return self.state_mapping[id(variable)]
        return self.outer.get_current_value(variable) if self.outer else variable._value


class _NotCarriedError(Exception):
    """The call did something that cannot be carried out of a trace."""


def _call(model: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `method` accelerated, and carries out of the trace all that Keras keeps on the side.

    That is the masks of arrays, the updates of variables, the losses, and the arrays that a layer
    stores in an attribute.
    """
    leaves = keras.tree.flatten((args, kwargs))
    is_symbolic = in_symbolic_scope() or any(isinstance(x, keras.KerasTensor) for x in leaves)
    if is_symbolic or getattr(model, "run_eagerly", False):
        return method(*args, **kwargs)
    scope = _Scope()
    layers, count = model._flatten_layers(), len(model.variables)
    before = _stored_tracers(layers)
    owners: list[Any] = []

    def pure(inputs: Any, masks: Any) -> Any:
        args, kwargs = _with_masks(inputs, masks)
        with scope:
            result = method(*args, **kwargs)
        owners.extend(_take_owners(layers, scope.added))
        if None in owners or len(model.variables) != count:
            raise _NotCarriedError
        stored = {k: v for k, v in _stored_tracers(layers).items() if v is not before.get(k)}
        values = list(map(scope.get_current_value, scope.updated.values()))
        return result, _masks(result), values, scope.added, stored

    inputs = args, kwargs
    try:
        outcome = execution.call(_InPlace(pure), (inputs, _masks(inputs)), {})
    except _NotCarriedError:
        # It made variables, as a first call may, or gave a loss to a layer of some other model.
        # Leaving an outermost scope gives the new variables their values.
        with keras.StatelessScope():
            pass
        return method(*args, **kwargs)
    result, masks, values, losses, stored = outcome
    for variable, value in zip(scope.updated.values(), values, strict=True):
        variable.assign(value)
    for owner, loss in zip(owners, losses, strict=True):
        owner.add_loss(loss)
    for (index, name), array in stored.items():
        vars(layers[index])[name] = array
    return _with_masks(result, masks)


def _masks(tree: Any) -> list[Any]:
    return list(map(get_keras_mask, jax.tree.leaves(tree)))


def _with_masks(tree: Any, masks: list[Any]) -> Any:
    for leaf, mask in zip(jax.tree.leaves(tree), masks, strict=True):
        if mask is not None:
            set_keras_mask(leaf, mask)
    return tree


def _take_owners(layers: list[Any], losses: list[Any]) -> list[Any]:
    """The layer that added each loss. It forgets the loss's id, which another array may get."""
    owners = [next((x for x in layers if id(loss) in x._loss_ids), None) for loss in losses]
    for layer in layers:
        layer._loss_ids.difference_update(map(id, losses))
    return owners


def _stored_tracers(layers: list[Any]) -> dict[tuple[int, str], Any]:
    return {
        (index, name): attribute
        for index, layer in enumerate(layers)
        for name, attribute in vars(layer).items()
        if isinstance(attribute, jax.core.Tracer)
    }
