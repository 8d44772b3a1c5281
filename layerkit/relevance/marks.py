"""Marks, which tell `explain` how to treat a function and change nothing else about it.

A mark is an identity primitive on the function's result, with the function's arguments as further
operands. It survives `jit`, `vmap` and `scan`, and compiles to nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from layerkit._core import versions
from layerkit._core.arguments import accumulator_type

# True while `explain` traces a model. It is part of the key under which `jit` keeps a trace.
is_explained = jax.make_user_context(False)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def as_activation(function: Callable[Parameters, jax.Array]) -> Callable[Parameters, jax.Array]:
    """Marks `function` as an activation: relevance passes unchanged to its first argument.

    Its result must have that argument's shape.

    Examples:
      >>> from layerkit.relevance import explain
      >>> running_product = as_activation(jnp.cumprod)
      >>> explain(lambda x: running_product(x).max(), jnp.array([2.0, 3.0])).relevance.tolist()
      [0.0, 6.0]
    """
    _check_callable("as_activation", "function", function)

    @functools.wraps(function, updated=())
    def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> jax.Array:
        output = _one_array("as_activation", function(*args, **kwargs))
        shape = getattr(args[0], "shape", None) if args else None
        if shape != output.shape:
            raise ValueError(
                f"as_activation: the function's result has shape {output.shape}, but its first "
                f"argument has {shape}. For a function that changes the shape, use with_rule."
            )
        return mark_p.bind(output, jnp.asarray(args[0]), role="activation", rule=None)

    return marked


def as_gate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Marks `function`'s results as gates: in a product, the other factor gets all the relevance.

    Sigmoids and softmaxes are gates without a mark (Arras et al. 2017).

    Examples:
      >>> from layerkit.relevance import explain
      >>> gate = as_gate(jax.nn.hard_sigmoid)
      >>> explain(lambda x: gate(x[0]) * x[1], jnp.array([3.0, 5.0])).relevance.tolist()
      [0.0, 5.0]
    """
    return _mark_results("as_gate", function, "gate")


def as_constant(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Marks `function`'s results as constants: no relevance passes through it.

    Examples:
      >>> from layerkit.relevance import explain
      >>> peak = as_constant(jnp.max)
      >>> explain(lambda x: x[0] / peak(x), jnp.array([1.0, 4.0])).relevance.tolist()
      [0.25, 0.0]
    """
    return _mark_results("as_constant", function, "constant")


def with_rule(
    function: Callable[Parameters, jax.Array], rule: Callable[..., Any]
) -> Callable[Parameters, jax.Array]:
    """Gives `function` a rule of your own.

    Args:
      function: returns one array. Its inputs are those of its positional arguments that are arrays.
      rule: `rule(*inputs, output, relevance)` returns the relevance at the one input, or a tuple
        with an array or None for each. It may read other arrays, such as its module's parameters.
        Those count as constants.

    Examples:
      >>> from layerkit.relevance import explain
      >>> product = with_rule(jnp.prod, lambda x, output, r: jnp.full_like(x, r / x.size))
      >>> explain(product, jnp.array([2.0, 3.0])).relevance.tolist()
      [3.0, 3.0]
    """
    _check_callable("with_rule", "function", function)
    _check_callable("with_rule", "rule", rule)

    @functools.wraps(rule, updated=())
    def checked_rule(*arrays: jax.Array) -> list[jax.Array]:
        *inputs, _, relevance = arrays
        result = rule(*arrays)
        results = result if isinstance(result, tuple | list) else [result]
        shapes = [getattr(entry, "shape", entry) for entry in results]
        if len(results) != len(inputs) or any(
            shape is not None and shape != x.shape for shape, x in zip(shapes, inputs, strict=True)
        ):
            raise ValueError(
                f"with_rule: the rule returned {shapes}, but the inputs have shapes "
                f"{[x.shape for x in inputs]}. Return one array, or None, for each input."
            )
        return [
            jnp.zeros_like(x, relevance.dtype) if entry is None else entry.astype(relevance.dtype)
            for entry, x in zip(results, inputs, strict=True)
        ]

    @functools.wraps(function, updated=())
    def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> jax.Array:
        output = _one_array("with_rule", function(*args, **kwargs))
        inputs = [jnp.asarray(arg) for arg in args if isinstance(arg, jax.Array | np.ndarray)]
        closed, held = _without_closure(checked_rule, inputs, output)
        return mark_p.bind(output, *inputs, *held, role="custom", rule=closed, held=len(held))

    return marked


def _without_closure(
    rule: Callable[..., list[jax.Array]], inputs: list[jax.Array], output: jax.Array
) -> tuple[Callable[..., Any], list[jax.Array]]:
    """The traced arrays that a rule reads, and the rule with those as further inputs.

    It runs after the model's trace has ended, when they can no longer be read.
    """
    if not is_explained.value:
        return rule, []
    relevance = jnp.zeros_like(output, accumulator_type(output.dtype))
    try:
        traced = jax.make_jaxpr(lambda *arrays: rule(*arrays))(*inputs, output, relevance)
    except Exception as error:
        # Relevance may never reach it, or it may need the concrete arrays that it gets later.
        return _tried_later(rule, error), []
    jaxpr, constants = versions.open_jaxpr(traced)
    if not any(isinstance(each, jax.core.Tracer) for each in constants):
        return rule, []
    count, dtype = len(inputs), relevance.dtype

    @functools.wraps(rule, updated=())
    def closed(*arrays: jax.Array) -> list[jax.Array | None]:
        *held, output, relevance = arrays[count:]
        parts = jax.core.eval_jaxpr(jaxpr, held, *arrays[:count], output, relevance.astype(dtype))
        return [*(part.astype(relevance.dtype) for part in parts), *[None] * len(held)]

    return closed, [mark_p.bind(each, role="constant", rule=None) for each in constants]


def _tried_later(rule: Callable[..., Any], error: Exception) -> Callable[..., Any]:
    @functools.wraps(rule, updated=())
    def tried(*arrays: jax.Array) -> Any:
        try:
            return rule(*arrays)
        except jax.errors.UnexpectedTracerError:
            raise error from None

    return tried


def _mark_results(
    op: str, function: Callable[Parameters, Result], role: str
) -> Callable[Parameters, Result]:
    _check_callable(op, "function", function)

    def mark(leaf: Any) -> Any:
        return mark_p.bind(leaf, role=role, rule=None) if isinstance(leaf, jax.Array) else leaf

    @functools.wraps(function, updated=())
    def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return jax.tree.map(mark, function(*args, **kwargs))

    return marked


def _check_callable(op: str, name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            f"{op}: {name} must be callable, got {type(value).__name__}. "
            f"Mark the function, not its result: {op}(f)(x)."
        )


def _one_array(op: str, output: Any) -> jax.Array:
    if not isinstance(output, jax.Array | np.ndarray):
        raise TypeError(
            f"{op}: the function must return one array, got {type(output).__name__}. "
            "Mark one function for each result."
        )
    return jnp.asarray(output)


def _batch(args: Any, axes: Any, *, role: str, rule: Any, held: int = 0) -> tuple[jax.Array, int]:
    """The last `held` operands are what the rule reads. The samples may share those."""
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    count = len(args) - held
    pairs = zip(args[:count], axes, strict=False)
    fronted = [batching.bdim_at_front(arg, axis, size) for arg, axis in pairs]
    mapped = rule and jax.vmap(rule, (*[0] * (count - 1), *axes[count:], 0, 0))
    return mark_p.bind(*fronted, *args[count:], role=role, rule=mapped, held=held), 0


mark_p = core.Primitive("layerkit_mark")
mark_p.def_impl(lambda output, *_, **__: output)
mark_p.def_abstract_eval(lambda output, *_, **__: output)
ad.primitive_jvps[mark_p] = lambda args, tangents, **p: (mark_p.bind(*args, **p), tangents[0])
batching.primitive_batchers[mark_p] = _batch
mlir.register_lowering(mark_p, lambda _, output, *__, **___: [output])
