"""Gives a copy's dicts and attributes the order that they have in the original.

JAX and Flax sort them by name as they copy. A model that loops over a dict of layers, or joins a
dict of inputs, would then compute something else.
"""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

# The keys of a container, each with the order inside its entry.
Order = dict[Any, "Order"]


def order_of(target: Any, seen: set[int] | None = None) -> Order:
    seen = set() if seen is None else seen
    entries = _entries(target)
    if not entries or id(target) in seen:
        return {}
    seen.add(id(target))
    return {key: order_of(entry, seen) for key, entry in entries.items()}


def restore_order(copy: Any, order: Order) -> Any:
    """Reorders `copy` in place, and returns it. Keys that `order` lacks come first."""
    entries = _entries(copy) if order else {}
    keys = [key for key in order if key in entries]
    if isinstance(entries, dict) and keys != [key for key in entries if key in order]:
        for key in keys:
            entries[key] = entries.pop(key)
    for key in keys:
        restore_order(entries[key], order[key])
    return copy


def _entries(target: Any) -> Mapping[Any, Any]:
    if isinstance(target, dict):
        return target
    if isinstance(target, list | tuple):
        return dict(enumerate(target))
    if isinstance(target, nnx.Variable | jax.Array) or not hasattr(target, "__dict__"):
        return {}
    is_container = isinstance(target, nnx.Pytree) or jax.tree_util.is_tree_node(type(target))
    return vars(target) if is_container else {}
