"""`accelerate`, and the forms that its result takes."""

import copy
import copyreg
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import linen, nnx

from layerkit.acceleration import execution, torch_modules, twins

Function = TypeVar("Function", bound=Callable[..., Any])

_NAMES = "__name__", "__qualname__"


def accelerate(function: Function) -> Function:
    """Runs a model, a loss or a training step on layerkit's kernels, unedited.

    On a CPU, its convolutions, pools, norms, resizes and recurrent cells are replaced. It
    means what it meant, to rounding. Other platforms run it as it is.

    Args:
      function: any callable that JAX can trace. Its arguments and results are pytrees, in which
        what is not an array is static. It is traced in every call, so put `jit` outside.

    Returns:
      A callable with the same arguments and results. For an NNX module or a Keras model, that is
      one of the same class and attributes. For a pytree such as an Equinox module, it is a pytree
      of the same leaves.

    Raises:
      TypeError: for a PyTorch module, which needs `layerkit.interop.from_torch`.

    Examples:
      >>> import jax.numpy as jnp
      >>> model = accelerate(nnx.Conv(1, 8, (3, 3, 3), rngs=nnx.Rngs(0)))
      >>> model(jnp.ones((2, 16, 16, 16, 1))).shape, model.kernel.shape
      ((2, 16, 16, 16, 8), (3, 3, 3, 1, 8))
    """
    if not callable(function):
        remedy = (
            "Pass its apply."
            if hasattr(function, "apply")
            else "Pass a model or a function, not its result."
        )
        raise TypeError(
            f"accelerate: function must be callable, got {type(function).__name__}. {remedy}"
        )
    owner = getattr(function, "__self__", function)
    if isinstance(owner, linen.Module) and owner.scope is not None and owner.scope.mutable:
        raise TypeError(
            f"accelerate: function is a bound {type(owner).__name__} that may change its "
            "variables. Accelerate the apply of the outermost module."
        )
    torch_modules.refuse_module("accelerate", function)
    result: Any
    if _is_keras(owner):
        from layerkit.acceleration import keras_models

        make = keras_models.accelerated if owner is function else keras_models.accelerated_method
        result = make(function)
    elif isinstance(function, nnx.Pytree):
        result = twins.with_attributes(_accelerated_class(type(function)), vars(function))
    elif _is_function(function):

        @functools.wraps(function, updated=["__dict__"] if inspect.isfunction(function) else [])
        def result(*args: Any, **kwargs: Any) -> Any:
            return execution.call(function, args, kwargs)

    else:
        result = _Accelerated(function)
    return result


def _is_keras(target: Any) -> bool:
    return isinstance(target, getattr(sys.modules.get("keras"), "Layer", ()))


def _is_function(target: Any) -> bool:
    """A jitted function counts, since its `lower` and `trace` would pass `accelerate` by."""
    is_wrapper = isinstance(target, functools.partial) or (
        hasattr(target, "__wrapped__") and hasattr(target, "lower")
    )
    return (is_wrapper or inspect.isroutine(target)) and jax.tree_util.all_leaves([target])


@functools.cache
def _accelerated_class(original: type) -> type:
    """A subclass, so that the module's state keeps its paths, and its checkpoints still open.

    Pickles refer to this function by its name.
    """
    if twins.is_twin_class(original):
        return original

    def unaccelerated(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original.__call__(self, *args, **kwargs)

    @functools.wraps(original.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return execution.call(unaccelerated, (self, *args), kwargs)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return accelerate, (twins.with_attributes(original, dict(vars(self))),)

    members = twins.names_of(original) | {"__call__": call, "__reduce_ex__": reduce}
    is_pytree = getattr(original, "_pytree__is_pytree", True)
    return _picklable(type(original))(original.__name__, (original,), members, pytree=is_pytree)


@functools.cache
def _picklable(metaclass: type) -> type:
    """A graph definition holds its class, which `pickle` would look up by the original's name."""

    def reduce(kind: type) -> Any:
        is_twin = twins.is_twin_class(kind)
        return (_accelerated_class, kind.__bases__) if is_twin else kind.__qualname__

    own = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(own, reduce)
    return own


@jax.tree_util.register_pytree_node_class
class _Accelerated:
    """A callable object, accelerated. It has the leaves and the attributes of that object."""

    _function: Any

    def __init__(self, function: Any) -> None:
        object.__setattr__(self, "_function", function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return execution.call(self._function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_function" or (name.startswith("__") and name not in _NAMES):
            raise AttributeError(name)
        attribute = getattr(self._function, name)
        # This is the method by which a Linen module runs.
        return accelerate(attribute) if name == "apply" else attribute

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return accelerate, (self._function,)

    def __copy__(self) -> "_Accelerated":
        return _Accelerated(copy.copy(self._function))

    def __repr__(self) -> str:
        return f"accelerate({self._function!r})"

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._function,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> "_Accelerated":
        return cls(*children)
