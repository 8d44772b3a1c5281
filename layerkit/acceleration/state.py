"""Traces one call as a pure function of arrays, and afterwards updates its NNX objects."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerkit._core.capture import ModuleFinder, is_nnx
from layerkit._core.ordering import order_of, restore_order
from layerkit.acceleration import torch_modules


class Call:
    """One call of a function, traced. `jaxpr` maps `arrays` to what `finish` takes."""

    def __init__(self, tag: object, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._tag = tag
        finder = ModuleFinder(only=is_nnx)
        rebuild = finder.open(function, "function")
        parts = finder.modules, function, args, kwargs
        (leaves, tree), order = jax.tree.flatten(parts, is_nnx), order_of(parts)
        with nnx.split_context(tag) as context:
            structure, state = context.split(list(filter(is_nnx, leaves)))
        self._before = nnx.to_flat_state(state)
        self.arrays, fill = _take_arrays((state, _without_nnx(leaves)))

        def pure(*arrays: jax.Array) -> list[jax.Array]:
            state, others = fill(arrays)
            with nnx.merge_context(tag, True) as context:
                copies = context.merge(structure, state)
            before = nnx.graphdef(copies)
            parts = jax.tree.unflatten(tree, _with_nnx(others, copies))
            modules, copy, args, kwargs = restore_order(parts, order)
            with torch_modules.advising(function, (args, kwargs)):
                result = (rebuild(modules) if rebuild else copy)(*args, **kwargs)
            torch_modules.refuse_call(function, (args, kwargs), result)

            results, self._result_tree = jax.tree.flatten(result, is_nnx)
            returned = list(filter(is_nnx, results))
            self._is_restructured = bool(returned) or nnx.graphdef(copies) != before
            with nnx.split_context(tag) as context:
                self._structure, state = context.split([*copies, *returned])
            outputs, self._fill = _take_arrays((state, _without_nnx(results)), _is_traced)
            self._returned = len(returned)
            self._orders = order_of([*copies, *returned]), order_of(result)
            return outputs

        self.jaxpr = jax.make_jaxpr(pure)(*self.arrays)

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Updates the NNX objects, and returns the function's result.

        An output that is one of `arrays` itself counts as unchanged. Nothing is written for it, so
        a frozen model may belong to an outer trace.
        """
        state, results = self._fill(outputs)
        pairs = (
            ()
            if self._is_restructured
            else zip(self._before, nnx.to_flat_state(state), strict=True)
        )
        changed = [(old, new) for (_, old), (_, new) in pairs if not _is_same(old, new)]
        returned = []
        if self._is_restructured or not all(isinstance(old, nnx.Variable) for old, _ in changed):
            with nnx.merge_context(self._tag, False) as context:
                objects = restore_order(context.merge(self._structure, state), self._orders[0])
            returned = objects[len(objects) - self._returned :]
        else:
            for variable, new in changed:
                variable.set_raw_value(new.get_raw_value())
        result = jax.tree.unflatten(self._result_tree, _with_nnx(results, returned))
        return restore_order(result, self._orders[1])


@contextlib.contextmanager
def traced(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Call]:
    """Flax knows which copy stands for which object only as long as this context lasts."""
    tag = object()
    with nnx.update_context(tag):
        yield Call(tag, function, args, kwargs)


class _Place:
    """Stands where an NNX object was."""


def _without_nnx(leaves: Sequence[Any]) -> list[Any]:
    return [_Place if is_nnx(leaf) else leaf for leaf in leaves]


def _with_nnx(leaves: Sequence[Any], objects: Sequence[Any]) -> list[Any]:
    each = iter(objects)
    return [next(each) if leaf is _Place else leaf for leaf in leaves]


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _is_array(leaf: Any) -> bool:
    # NumPy's integers and bools stay as they are: a function may use them as shapes or as masks.
    if isinstance(leaf, np.ndarray | np.generic):
        return jax.dtypes.issubdtype(leaf.dtype, np.inexact)
    return isinstance(leaf, jax.Array)


def _take_arrays(
    tree: Any, is_array: Callable[[Any], bool] = _is_array
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A pytree's arrays, and a function that builds it again around others."""
    leaves, structure = jax.tree.flatten(tree)
    places = [index for index, leaf in enumerate(leaves) if is_array(leaf)]
    arrays = [leaves[index] for index in places]
    static = {index: leaf for index, leaf in enumerate(leaves) if not is_array(leaf)}

    def fill(arrays: Sequence[Any]) -> Any:
        known = static | dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [known[index] for index in range(len(known))])

    # Scans are often stored big-endian, which JAX refuses.
    return [
        a.astype(a.dtype.newbyteorder("="))
        if isinstance(a, np.ndarray) and not a.dtype.isnative
        else a
        for a in arrays
    ], fill


def _is_same(old: Any, new: Any) -> bool:
    before, after = jax.tree.leaves(old), jax.tree.leaves(new)
    return len(before) == len(after) and all(a is b for a, b in zip(before, after, strict=True))
