"""What `explain` returns, and how it prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerRelevance:
    """One layer's line in the account.

    Attributes:
      name: its kernel's path in the model, else its name scope, else its kind and index.
      kind: `"conv"`, `"dense"`, `"activation"`, `"sum"` and so on.
      rule: the name of the rule that served it.
      relevance: the relevance at its output, stacked over the steps of a scan.
      absorbed: what it received less what it passed on, a scalar.
    """

    name: str = dataclasses.field(metadata={"static": True})
    kind: str = dataclasses.field(metadata={"static": True})
    rule: str = dataclasses.field(metadata={"static": True})
    relevance: jax.Array
    absorbed: jax.Array


@jax.tree_util.register_pytree_node_class
class Account(tuple[LayerRelevance, ...]):
    """A tuple of `LayerRelevance` that prints as a table."""

    def __str__(self) -> str:
        return _table(_rows(self))

    def tree_flatten(self) -> tuple[tuple[LayerRelevance, ...], None]:
        return tuple(self), None

    @classmethod
    def tree_unflatten(cls, _: None, layers: Sequence[LayerRelevance]) -> "Account":
        return cls(layers)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Explanation:
    """The result of `explain`, a pytree. `print` shows its account as a table.

    The account balances: the sum of `start` is the sum of `relevance` plus all that the layers
    absorbed.

    Attributes:
      relevance: shaped like `x`, which may be a pytree.
      output: `model(x)`.
      start: the relevance that the propagation began with, shaped like `output`.
      layers: a `LayerRelevance` for each layer, from input to output.
    """

    relevance: Any
    output: jax.Array
    start: jax.Array
    layers: tuple[LayerRelevance, ...]

    def __str__(self) -> str:
        absorbed = _total([layer.absorbed for layer in self.layers])
        first = ("(input)", "", "", _total(self.relevance), "")
        return _table(
            [first, *_rows(self.layers), ("(start)", "", "", _total(self.start), absorbed)]
        )


def _rows(layers: Sequence[LayerRelevance]) -> list[tuple[str, ...]]:
    return [
        (layer.name, layer.kind, layer.rule, _total(layer.relevance), _total(layer.absorbed))
        for layer in layers
    ]


def _total(tree: Any) -> str:
    leaves = jax.tree.leaves(tree)
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        return "?"
    return f"{sum(np.asarray(leaf).sum(dtype=np.float64) for leaf in leaves):.5g}"


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    lines = [("layer", "kind", "rule", "relevance", "absorbed"), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<<>>", widths, strict=True)
        ).rstrip()
        for line in lines
    )
