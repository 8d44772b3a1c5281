"""Composites: which rule serves which layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.relevance.rules import AlphaBeta, Epsilon, Flat, Gamma, Rule, ZBox, ZPlus


@dataclasses.dataclass(frozen=True, kw_only=True)
class Composite:
    """A rule for each kind of weighted layer (Kohlbrenner et al. 2020).

    Attributes:
      conv: the rule for convolutions.
      dense: the rule for dense layers.
      first: the rule for each weighted layer that no other weighted layer feeds.
      last: the rule for each weighted layer that feeds no other. It goes before `first`.
      after_attention: the rule for each weighted layer that reads the output of attention, as a
        transformer's output projection does. It goes after `last`, and before `first`.
      by_name: rules for the layers whose names match glob patterns. It goes before the others,
        and the first pattern that matches wins.
      attention: `"attn_lrp"` (Achtibat et al. 2024) passes relevance through the attention
        weights too; `"cp_lrp"` (Ali et al. 2022) takes them as constants.
      deviation: how a norm over positions, such as an instance or a group norm, treats its
        standard deviation. `"constant"` gives it no relevance, and `"gradient"` passes relevance
        through it, with a fifth of each `Gamma`'s `γ`. `"measured"` makes both maps, and keeps for
        each sample the one that does better in a deletion test.
      stabilizer: the `ε` of sums, means and attention.

    Examples:
      >>> rules = Composite(conv=Gamma(0.25), dense=Epsilon(), by_name={"stem/*": Flat()})
      >>> rules.conv.gamma
      0.25
    """

    conv: Rule
    dense: Rule
    first: Rule | None = None
    last: Rule | None = None
    after_attention: Rule | None = None
    by_name: Mapping[str, Rule] | None = dataclasses.field(default=None, hash=False)
    attention: Literal["attn_lrp", "cp_lrp"] = "attn_lrp"
    deviation: Literal["measured", "constant", "gradient"] = "measured"
    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        check_rule("Composite", "conv", self.conv)
        check_rule("Composite", "dense", self.dense)
        for name in ("first", "last", "after_attention"):
            if getattr(self, name) is not None:
                check_rule("Composite", name, getattr(self, name))
        if self.by_name is not None:
            if not isinstance(self.by_name, Mapping) or not all(
                isinstance(pattern, str) for pattern in self.by_name
            ):
                raise TypeError(
                    f"Composite: by_name must map glob patterns to rules, got {self.by_name!r}. "
                    "Pass a dict such as {'layers/0': Flat()}."
                )
            for pattern, rule in self.by_name.items():
                check_rule("Composite", f"by_name[{pattern!r}]", rule)
            object.__setattr__(self, "by_name", _Patterns(self.by_name))
        if self.attention not in ("attn_lrp", "cp_lrp"):
            raise ValueError(
                f"Composite: unknown attention {self.attention!r}. Pass 'attn_lrp' or 'cp_lrp'."
            )
        if self.deviation not in ("measured", "constant", "gradient"):
            raise ValueError(
                f"Composite: unknown deviation {self.deviation!r}. Pass 'measured', 'constant' or "
                "'gradient'."
            )
        arguments.real("Composite", "stabilizer", self.stabilizer, minimum=0, maximum=1e30)


class _Patterns(dict[str, Rule]):
    """A dict whose order counts, or `jit` would take two composites that differ for the same."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __ne__(self, other: object) -> bool:
        return not self == other


def check_rule(op: str, name: str, rule: Any) -> None:
    if isinstance(rule, type) or any(rule is preset for preset in _PRESETS):
        raise TypeError(f"{op}: {name} is {rule.__name__} itself. Call it: {rule.__name__}(...).")
    if not callable(rule):
        raise TypeError(
            f"{op}: {name} must be a rule, got {rule!r}. Pass one such as Epsilon(), or a function "
            "rule(linear, x, kernel, bias, relevance)."
        )


def as_composite(op: str, rules: Composite | Rule | None) -> Composite | None:
    if rules is None or isinstance(rules, Composite):
        return rules
    check_rule(op, "rules", rules)
    return Composite(conv=rules, dense=rules)


def default_composite() -> Composite:
    """What `rules=None` stands for, in every model.

    `Epsilon` alone leaves a deep network's map noisy, and `ZPlus` serves negative units and signed
    inputs badly. The last layer has `Epsilon`, so that evidence against the class keeps its weight.
    So has the layer after attention, where `Gamma` would give every class nearly the same map.
    """
    return Composite(conv=Gamma(0.25), dense=Gamma(0.25), last=Epsilon(), after_attention=Epsilon())


def epsilon_plus(**options: Any) -> Composite:
    """`ZPlus` for convolutions and `Epsilon` for dense layers.

    `options` replace any of `Composite`'s, here as in the other presets.

    Examples:
      >>> epsilon_plus(attention="cp_lrp").dense
      Epsilon(epsilon=1e-06, bias='absorb')
    """
    return _preset(options, conv=ZPlus())


def epsilon_alpha2_beta1(**options: Any) -> Composite:
    """`AlphaBeta(2, 1)` for convolutions and `Epsilon` for dense layers.

    Examples:
      >>> epsilon_alpha2_beta1().conv == AlphaBeta(2, 1)
      True
    """
    return _preset(options, conv=AlphaBeta(2, 1))


def epsilon_plus_flat(**options: Any) -> Composite:
    """`epsilon_plus`, with `Flat` for the first layer.

    Examples:
      >>> epsilon_plus_flat() == epsilon_plus(first=Flat())
      True
    """
    return _preset(options, conv=ZPlus(), first=Flat())


def epsilon_alpha2_beta1_flat(**options: Any) -> Composite:
    """`epsilon_alpha2_beta1`, with `Flat` for the first layer.

    Examples:
      >>> epsilon_alpha2_beta1_flat() == epsilon_alpha2_beta1(first=Flat())
      True
    """
    return _preset(options, conv=AlphaBeta(2, 1), first=Flat())


def epsilon_gamma_box(low: ArrayLike, high: ArrayLike, **options: Any) -> Composite:
    """`ZBox(low, high)` first, `Gamma(0.25)` for convolutions and `Epsilon` for dense layers.

    Examples:
      >>> epsilon_gamma_box(-3.0, 3.0).first
      ZBox(low=-3.0, high=3.0, stabilizer=1e-06)
    """
    return _preset(options, conv=Gamma(0.25), first=ZBox(low, high))


def _preset(options: dict[str, Any], **rules: Rule) -> Composite:
    settings: dict[str, Any] = {"dense": Epsilon(), **rules, **options}
    return Composite(**settings)


_PRESETS = (
    epsilon_plus,
    epsilon_alpha2_beta1,
    epsilon_plus_flat,
    epsilon_alpha2_beta1_flat,
    epsilon_gamma_box,
)
