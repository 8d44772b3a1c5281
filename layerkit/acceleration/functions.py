"""`accelerate`, and the three forms that its result takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import linen, nnx

from layerkit.acceleration import execution, state

Function = TypeVar("Function", bound=Callable[..., Any])

# The methods by which a Linen or a Keras model runs as a pure function.
_PURE_METHODS = ("apply", "stateless_call")


def accelerate(function: Function) -> Function:
    """Runs a model, a loss or a training step on layerkit's kernels, unedited.

    On a CPU, its convolutions, pools, norms and resizes are replaced, in its gradients too. It
    means what it meant, to rounding. Other platforms run it as it is.

    Args:
      function: any callable that JAX can trace. Its arguments and results are pytrees, in which
        what is not an array is static. It is traced in every call, so put `jit` outside.

    Returns:
      A callable with the same arguments and results. For an NNX module that is a module of the same
      class and attributes, and for a pytree such as an Equinox module, a pytree of the same leaves.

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
    result: Any
    if isinstance(function, nnx.Pytree):
        # Whatever is done to either object later, such as `eval()`, is done to both.
        result = _with_attributes(_accelerated_class(type(function)), vars(function))
    elif _is_function(function):

        @functools.wraps(function, updated=["__dict__"] if inspect.isfunction(function) else [])
        def result(*args: Any, **kwargs: Any) -> Any:
            return _call(function, args, kwargs)

    else:
        result = _Accelerated(function)
    return result


def _is_function(target: Any) -> bool:
    """A jitted function counts, since its `lower` and `trace` would pass `accelerate` by."""
    is_wrapper = isinstance(target, functools.partial) or hasattr(target, "__wrapped__")
    return (is_wrapper or inspect.isroutine(target)) and jax.tree_util.all_leaves([target])


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if jax.default_backend() != "cpu" and not execution.is_staged():
        return function(*args, **kwargs)
    with state.traced(function, args, kwargs) as call:
        return call.finish(execution.run(call.jaxpr, call.arrays))


@functools.cache
def _accelerated_class(original: type) -> type:
    """A subclass, so that the module's state keeps its paths, and its checkpoints still open."""
    if "_unaccelerated" in vars(original):
        return original

    @functools.wraps(original.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(lambda self, *a, **k: original.__call__(self, *a, **k), (self, *args), kwargs)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return accelerate, (_with_attributes(original, dict(vars(self))),)

    members = {"__call__": call, "__reduce_ex__": reduce, "_unaccelerated": None}
    members |= {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    is_pytree = getattr(original, "_pytree__is_pytree", True)
    return type(original)(original.__name__, (original,), members, pytree=is_pytree)


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    module: Any = object.__new__(kind)
    object.__setattr__(module, "__dict__", attributes)
    return module


def _call_keras(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keras keeps its state in variables of its own, where a trace must leave nothing behind."""
    if not model.built:
        return model(*args, **kwargs)
    variables = model.non_trainable_variables
    weights, before = ([v.value for v in each] for each in (model.trainable_variables, variables))
    result, after = _call(model.stateless_call, (weights, before, *args), kwargs)
    for variable, old, new in zip(variables, before, after, strict=True):
        if new is not old:
            variable.assign(new)
    return result


@jax.tree_util.register_pytree_node_class
class _Accelerated:
    """A callable object, accelerated. It has the leaves and the attributes of that object."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_keras = hasattr(self._function, "stateless_call")
        return (_call_keras if is_keras else _call)(self._function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._function, name)
        return accelerate(attribute) if name in _PURE_METHODS else attribute

    def __repr__(self) -> str:
        return f"accelerate({self._function!r})"

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self._function,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> "_Accelerated":
        return cls(*children)
