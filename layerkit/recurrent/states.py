"""Checks of the states that a loop starts from and carries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from layerkit._core import autodiff


def starting_states(
    caller: str, default: Any, state: Any, initial_state: Any, batch: tuple[int, ...]
) -> tuple[Any, Any]:
    """Returns `(state, initial_state)`, each with the structure, shapes and types of `default`."""
    if initial_state is None:
        initial_state = default
    else:
        initial_state = _conform(caller, "initial_state", initial_state, default, len(batch))
    if state is None:
        return initial_state, initial_state
    return _conform(caller, "state", state, default, 0), initial_state


def check_step_keeps_state(caller: str, state: Any, result: Any) -> tuple[Any, Any]:
    """Returns a step's `(state, y_t)`, once sure that the state kept its structure and shapes."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{caller}: step must return a pair (state, y_t), but returned {_shapes(result)}."
        )
    new_state, y_t = result
    if not _same_structure(new_state, state) or _shapes(new_state) != _shapes(state):
        raise ValueError(
            f"{caller}: step was given a state of shape {_shapes(state)}, but returned one of "
            f"shape {_shapes(new_state)}. It must return (state, y_t), in that order."
        )
    return jax.tree.map(jnp.asarray, new_state), y_t


def laid_out_like(carry: Any, inputs: Any, batch_rank: int) -> Any:
    """Spreads `carry` over the devices as `inputs` are, since a loop must keep its type."""
    carry, inputs = autodiff.vary_together((carry, inputs))
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(inputs)]
    model = next((each for each in types if any(tuple(each.sharding.spec)[:batch_rank])), None)
    if model is None:
        return carry

    def split_batch(leaf: Array) -> Array:
        if leaf.shape[:batch_rank] != model.shape[:batch_rank]:
            return leaf
        own = tuple(jax.typeof(leaf).sharding.spec)[batch_rank:]
        spec = jax.P(*tuple(model.sharding.spec)[:batch_rank], *own)
        return jax.sharding.reshard(leaf, model.sharding.update(spec=spec))

    return jax.tree.map(split_batch, carry)


def _conform(caller: str, name: str, given: Any, default: Any, optional_axes: int) -> Any:
    """Gives `given` the form of `default`. Its leaves may lack the first `optional_axes`."""
    given = _restore_named_tuples(given, default)
    if not _same_structure(given, default):
        raise ValueError(
            f"{caller}: {name} has shape {_shapes(given)}, but {_shapes(default)} is needed: "
            "the structure of the state that the call returns."
        )

    def conform_leaf(path: Any, leaf: Any, like: Array) -> Array:
        shape, unbatched = jnp.shape(leaf), like.shape[optional_axes:]
        if shape not in (like.shape, unbatched):
            alternative = f", or {unbatched} for the whole batch" if optional_axes else ""
            raise ValueError(
                f"{caller}: {name}{keystr(path)} has shape {shape}, but {like.shape} is "
                f"needed{alternative}. A state leads with the batch axes of x."
            )
        if jnp.issubdtype(like.dtype, jnp.inexact) and not like.weak_type:
            leaf = jnp.asarray(leaf, like.dtype)
        return jnp.broadcast_to(leaf, like.shape)

    return jax.tree.map_with_path(conform_leaf, given, default)


def _restore_named_tuples(given: Any, default: Any) -> Any:
    """Lets a plain tuple, such as Flax's `(cell, hidden)`, stand for a named one."""
    if hasattr(default, "_fields") and type(given) in (tuple, list) and len(given) == len(default):
        return type(default)(*map(_restore_named_tuples, given, default))
    return given


def _same_structure(a: Any, b: Any) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)
