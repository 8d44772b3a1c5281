"""Compiles a model once for all patches, and carries its random streams from batch to batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import errors, nnx
from jax.extend import core

from layerkit._core import versions
from layerkit._core.capture import Captured, ModuleFinder, capture

_IN_TRAINING = (
    "sliding_window: the model changes its own state, as batch norm does in training mode. "
    "Call model.eval() first, and then train() on any dropout that should stay on."
)

Model = Callable[[jax.Array], jax.Array]
# The keys and counts of a model's random streams, or None if it draws nothing.
Streams = list[jax.Array] | None
Step = Callable[[tuple[jax.Array, Streams]], tuple[jax.Array, Streams]]


def prepare(model: Model, patches: jax.ShapeDtypeStruct) -> tuple[Step, Streams, Any]:
    """Returns the model as a pure step, the streams to start from, and the type of its outputs."""
    step = _compiled(model)
    try:
        return step, None, _trace(step, patches, None)
    except ValueError as error:
        if str(error) != _IN_TRAINING:
            raise
    # Its state changes. That is allowed, if the random streams are all that changes.
    streams = _get_streams(model)
    return step, streams, _trace(step, patches, streams)


def _get_streams(model: Model) -> list[jax.Array]:
    return [variable.get_value() for variable in _stream_variables(model)]


def set_streams(model: Model, streams: Streams) -> None:
    if streams is not None:
        for variable, value in zip(_stream_variables(model), streams, strict=True):
            variable.set_value(value)


def _stream_variables(model: Model) -> list[nnx.RngState]:
    finder = ModuleFinder()
    finder.open(model, "model")
    nodes = (
        node for module in finder.modules.values() for _, node in nnx.iter_graph(module, graph=True)
    )
    return [node for node in nodes if isinstance(node, nnx.RngState)]


def _trace(step: Step, patches: jax.ShapeDtypeStruct, streams: Streams) -> Any:
    try:
        return jax.eval_shape(step, (patches, streams))[0]
    except errors.TraceContextError as error:
        # Flax's refusal to change a module that `capture` did not find.
        raise ValueError(f"{_IN_TRAINING} If you have, pass the module itself.") from error


def _step_of(model: Model) -> Step:
    """A step that leaves the model's streams as it found them. `capture` copies `model` in it."""

    def step(inputs: tuple[jax.Array, Streams]) -> tuple[jax.Array, Streams]:
        patches, streams = inputs
        if streams is None:
            return model(patches), None
        before = _get_streams(model)
        set_streams(model, streams)
        outputs = model(patches)
        after = _get_streams(model)
        set_streams(model, before)
        return outputs, after

    return step


def _compiled(model: Model) -> Step:
    if isinstance(model, jax.stages.Wrapped) or getattr(model, "compiles_itself", False) is True:
        return _step_of(model)
    leaves, tree = jax.tree.flatten(model)
    arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
    if all(array is None for array in arrays):
        # It runs on copies: under `jit`, an NNX transformation would empty the user's own module.
        captured = capture(_step_of(model), ())
        call = jax.jit(functools.partial(_call_stateless, captured))
        return functools.partial(call, captured.arrays)
    settings = tuple(leaf if a is None else None for leaf, a in zip(leaves, arrays, strict=True))
    return functools.partial(_call_module, tree, settings, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_module(tree: Any, settings: Any, arrays: Any, inputs: Any) -> Any:
    leaves = [s if array is None else array for s, array in zip(settings, arrays, strict=True)]
    captured = capture(_step_of(jax.tree.unflatten(tree, leaves)), ())
    return _call_stateless(captured, captured.arrays, inputs)


def _call_stateless(captured: Captured, arrays: Any, inputs: Any) -> Any:
    """As `captured.call`, but raises if the model changes one of its arrays."""
    step = jax.jit(captured.step)
    origins = _origins(step.trace(arrays, inputs).jaxpr)
    if None in origins[len(origins) - len(arrays) :]:
        raise ValueError(_IN_TRAINING)
    return step(arrays, inputs)[0]


def _origins(closed: Any) -> list[int | None]:
    """For each output of a jaxpr, the input that it merely hands on, if there is one.

    NNX's transformations pass all of a module's arrays through a call, changed or not.
    """
    jaxpr, _ = versions.open_jaxpr(closed)
    origins: dict[Any, int | None] = {variable: i for i, variable in enumerate(jaxpr.invars)}

    def origin(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else origins.get(atom)

    for equation in jaxpr.eqns:
        body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        if equation.primitive.name in ("transpose", "reshard", "pvary"):
            origins[equation.outvars[0]] = origin(equation.invars[0])
        elif body is not None:
            for variable, index in zip(equation.outvars, _origins(body), strict=False):
                origins[variable] = None if index is None else origin(equation.invars[index])
    return list(map(origin, jaxpr.outvars))
