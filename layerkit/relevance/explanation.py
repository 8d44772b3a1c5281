"""What `explain` returns, and how it prints."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from layerkit._core.tables import table

# A sound explanation's absolute sum grows too, where large contributions cancel: 40 times in a
# pretrained ResNet-18 under `Epsilon`.
_MOST_GROWTH = 1000
# The kind of a line that stands for no layer, but for what `through` or `stop_at` leaves out.
DROPPED = "dropped"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerRelevance:
    """One layer's line in the account.

    Attributes:
      name: its kernel's path in the model, else its name scope, else its kind and index.
      kind: `"conv"`, `"dense"`, `"activation"`, `"sum"` and so on.
      rule: the name of the rule that served it.
      relevance: the relevance at its output, stacked over the steps of a scan. Under
        `account="sums"`, two numbers: the sums of its positive and of its negative entries.
      absorbed: what it received less what it passed on, a scalar.
      passed: the absolute sum of what it passed on, a scalar.
    """

    name: str = dataclasses.field(metadata={"static": True})
    kind: str = dataclasses.field(metadata={"static": True})
    rule: str = dataclasses.field(metadata={"static": True})
    relevance: jax.Array
    absorbed: jax.Array
    passed: jax.Array | float = 0.0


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
      relevance: shaped like `x`, which may be a pytree, or like the output of `stop_at`.
      output: `model(x)`, or the output of `start_at`.
      start: the relevance that the propagation began with, shaped like `output`.
      layers: a `LayerRelevance` for each layer, from input to output.
      no_target: if `target` was given, true for each sample whose target is out of range.
      through_deviation: if the treatment of the norms' deviations was measured, true for each
        sample in which they got relevance, and false where they counted as constants.
    """

    relevance: Any
    output: jax.Array
    start: jax.Array
    layers: tuple[LayerRelevance, ...]
    no_target: jax.Array | None = None
    through_deviation: jax.Array | None = None

    def __str__(self) -> str:
        absorbed = _shown(_sum([layer.absorbed for layer in self.layers]))
        first = ("(input)", "", "", *_sums(self.relevance), "")
        last = ("(start)", "", "", *_sums(self.start), absorbed)
        text = _table([first, *_rows(self.layers), last])
        if _sum(self) is None:
            return text
        notes = *_treatments(self.through_deviation), *_missing_targets(self.no_target)
        return "\n".join([text, *notes, *_blow_up(self)])


def _treatments(through: jax.Array | None) -> list[str]:
    if through is None:
        return []
    groups = {"gradient": np.asarray(through), "constant": ~np.asarray(through)}
    listed = [f"{name}{_for_samples(group)}" for name, group in groups.items() if group.any()]
    return [f"The norms' deviation, as measured: {'; '.join(listed)}."] if listed else []


def _missing_targets(no_target: jax.Array | None) -> list[str]:
    if no_target is None or not np.any(no_target):
        return []
    return [
        f"No target{_for_samples(no_target)}: it is out of range, so the relevance there is zero."
    ]


def _for_samples(marked: jax.Array | np.ndarray) -> str:
    samples = [str(at[0] if len(at) == 1 else tuple(at)) for at in np.argwhere(marked).tolist()]
    listed = ", ".join(samples[:10]) + (f" and {len(samples) - 10} more" * (len(samples) > 10))
    return f" for sample{'s' * (len(samples) > 1)} {listed}" if np.ndim(marked) else ""


def _blow_up(explanation: Explanation) -> list[str]:
    """Names the layer in which the relevance grew most, if it has grown beyond reason."""
    layers = [layer for layer in explanation.layers if layer.kind != DROPPED]
    if not layers:
        return []
    sizes = [(_size(layer.relevance), _size(layer.passed), layer) for layer in layers]
    if not np.isfinite([_size(explanation.start), _size(explanation.relevance)]).all():
        broken = [
            layer.name
            for received, passed, layer in sizes
            if np.isfinite(received) > np.isfinite(passed)
        ]
        where = f"layer {broken[-1]} on" if broken else "the start"
        return [f"The relevance is not finite from {where}. Check x and the weights for NaN."]
    # A logit near zero is still a sum of large parts, so the last layer's growth does not count.
    sound = max(_size(explanation.start), sizes[-1][1])
    largest = _size(explanation.relevance)
    if largest <= _MOST_GROWTH * sound:
        return []
    # A layer that held next to nothing is not to blame, however much that grew.
    floor = sound / _MOST_GROWTH
    growths = [(passed / max(received, floor), layer) for received, passed, layer in sizes]
    factor, layer = max(growths, key=lambda pair: pair[0])
    if any(each.kind == "shift" and each.rule == "pass" for each in explanation.layers):
        remedy = 'Let the shifts absorb their share: give the rules bias="absorb".'
    elif layer.kind in ("conv", "dense"):
        remedy = f"Give it a larger ε, as with by_name={{{layer.name!r}: Epsilon(0.01)}}."
    else:
        remedy = "Give the composite a larger stabilizer, as with epsilon_plus(stabilizer=0.01)."
    return [
        f"The relevance has blown up, to {largest / sound:.2g} times its size at the output. Do "
        f"not trust this map.\nIt grew most in {layer.name}, {factor:.2g} times, by a division by "
        f"values near zero. {remedy}"
    ]


def _rows(layers: Sequence[LayerRelevance]) -> list[tuple[str, ...]]:
    return [
        (layer.name, layer.kind, layer.rule, *_sums(layer.relevance), _shown(_sum(layer.absorbed)))
        for layer in layers
    ]


def _sum(tree: Any, of: Callable[[Any], np.ndarray] = np.asarray) -> float | None:
    """None while the values are not known."""
    leaves = jax.tree.leaves(tree)
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        return None
    with np.errstate(invalid="ignore"):
        return sum(float(of(np.asarray(leaf)).sum(dtype=np.float64)) for leaf in leaves)


def _size(tree: Any) -> float:
    return _sum(tree, np.abs) or 0.0


def _sums(tree: Any) -> tuple[str, str]:
    return _shown(_sum(tree)), _shown(_sum(tree, np.abs))


def _shown(total: float | None) -> str:
    return "?" if total is None else f"{total:.5g}"


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    header = "layer", "kind", "rule", "relevance", "absolute", "absorbed"
    return table([header, *rows], "<<<>>>")
