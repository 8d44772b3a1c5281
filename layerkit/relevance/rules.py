"""The rules for weighted layers.

A rule is a function `rule(linear, x, kernel, bias, relevance)` that returns the relevance at `x`,
where `linear(x, kernel)` is any bilinear map, and `bias` is None or broadcasts to its output.

The formulas use the contributions `c_ij = x_i·w_ij`, their positive and negative parts `c⁺` and
`c⁻`, and, with `S(d) = d + ε·sign(d)` and `sign(0) = 1`,

    share(n, b)_i = Σ_j R_j · n_ij / S(Σ_i n_ij + b_j)
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.relevance import shares
from layerkit.relevance.shares import Contributions, LayerMap, Linear, negative, positive

Array = jax.Array
Rule = Callable[[Linear, Array, Array, Array | None, Array], Array]
Bias = Literal["absorb", "ignore", "spread"]


@dataclasses.dataclass(frozen=True)
class Epsilon:
    """LRP-ε, `share(c, b)` (Bach et al. 2015): each input gets what it contributed.

    Attributes:
      epsilon: the `ε` of the denominator. A larger one absorbs weak and contradictory evidence.
      bias: `"absorb"` leaves the bias its share, `"ignore"` takes it as zero, and `"spread"`
        hands its share evenly to the unit's inputs.

    Examples:
      >>> x, kernel = jnp.array([2.0, 1.0]), jnp.array([[3.0], [-2.0]])
      >>> Epsilon(0.0)(jnp.matmul, x, kernel, None, jnp.array([4.0])).tolist()
      [6.0, -2.0]
    """

    epsilon: float = 1e-6
    _: dataclasses.KW_ONLY
    bias: Bias = "absorb"

    def __post_init__(self) -> None:
        _check_options(self, "epsilon")

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, self.bias)
        plain = shares.contributions(linear, [(layer.x, layer.kernel)])
        ratio = shares.stabilized_ratio(layer.relevance, layer.output(plain), self.epsilon)
        return layer.hand_out(plain, layer.bias, ratio)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ZPlus:
    """The z⁺ rule, `share(c⁺, b⁺)` (Montavon et al. 2017): only what raised a unit counts.

    Attributes:
      bias: as in `Epsilon`.
      spread_dead: where nothing raised a unit, spread its relevance evenly over its inputs.
      stabilizer: the `ε` of the denominator.

    Examples:
      >>> x, kernel = jnp.array([2.0, 1.0]), jnp.array([[4.0], [-2.0]])
      >>> ZPlus(stabilizer=0.0)(jnp.matmul, x, kernel, None, jnp.array([6.0])).tolist()
      [6.0, 0.0]
    """

    bias: Bias = "absorb"
    spread_dead: bool = False
    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        _check_options(self, "stabilizer")
        arguments.flag("ZPlus", "spread_dead", self.spread_dead)

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, self.bias)
        raising, lift = layer.part(positive, negative), positive(layer.bias)
        if not self.spread_dead:
            return layer.share(raising, lift, self.stabilizer)
        dead = raising.total + lift == 0
        living = layer.where(~dead).share(raising, lift, self.stabilizer)
        return living + layer.spread(jnp.where(dead, layer.relevance, 0))


@dataclasses.dataclass(frozen=True)
class AlphaBeta:
    """LRP-αβ, `α·share(c⁺, b⁺) − β·share(c⁻, b⁻)` with `α − β = 1` (Bach et al. 2015).

    Attributes:
      alpha: the weight of what raised a unit.
      beta: the weight of what lowered it.
      bias: as in `Epsilon`.
      stabilizer: the `ε` of the denominators.

    Examples:
      >>> x, kernel = jnp.array([2.0, 1.0]), jnp.array([[4.0], [-2.0]])
      >>> AlphaBeta(stabilizer=0.0)(jnp.matmul, x, kernel, None, jnp.array([6.0])).tolist()
      [12.0, -6.0]
    """

    alpha: float = 2
    beta: float = 1
    _: dataclasses.KW_ONLY
    bias: Bias = "absorb"
    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        alpha = arguments.real("AlphaBeta", "alpha", self.alpha, minimum=0)
        beta = arguments.real("AlphaBeta", "beta", self.beta, minimum=0)
        if not math.isclose(alpha - beta, 1, rel_tol=1e-6):
            raise ValueError(
                f"AlphaBeta: alpha - beta must be 1 to conserve relevance, got alpha={self.alpha} "
                f"and beta={self.beta}. Pass AlphaBeta({beta + 1:g}, {beta:g})."
            )
        _check_options(self, "stabilizer")

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, self.bias)
        raised = layer.share(layer.part(positive, negative), positive(layer.bias), self.stabilizer)
        if self.beta == 0:
            return raised
        lowered = layer.share(layer.part(negative, positive), negative(layer.bias), self.stabilizer)
        return float(self.alpha) * raised - float(self.beta) * lowered


@dataclasses.dataclass(frozen=True)
class Gamma:
    """LRP-γ (Montavon et al. 2019), for either sign of the output `z` (Andéol et al. 2021).

    Where `z > 0` it is `share(c + γc⁺, b + γb⁺)`, and where `z < 0`, `share(c + γc⁻, b + γb⁻)`.
    Both are `(1 + γ/2)·c + sign(z)·(γ/2)·|c|`, which takes two products each way.

    Attributes:
      gamma: how much to favour contributions with the unit's own sign. 0 gives `Epsilon`.
      bias: as in `Epsilon`.
      stabilizer: the `ε` of the denominators.

    Examples:
      >>> x, kernel = jnp.array([1.0, 1.0]), jnp.array([[3.0], [-2.0]])
      >>> Gamma(1.0, stabilizer=0.0)(jnp.matmul, x, kernel, None, jnp.array([1.0])).tolist()
      [1.5, -0.5]
    """

    gamma: float = 0.25
    _: dataclasses.KW_ONLY
    bias: Bias = "absorb"
    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        _check_options(self, "gamma", "stabilizer")

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, self.bias)
        gamma = jnp.asarray(self.gamma, layer.x.dtype)
        plain = shares.contributions(linear, [(layer.x, layer.kernel)])
        z = layer.output(plain)
        between_relus = (
            isinstance(linear, LayerMap) and linear.is_rectified and linear.nonnegative_input
        )
        if between_relus and self.bias == "absorb":
            # Only the first form is needed there, and `c + γc⁺` is one product.
            favoured = gamma * positive(layer.kernel)
            total = z + positive(linear(layer.x, favoured)) + gamma * positive(layer.bias)
            raised = shares.contributions(linear, [(layer.x, layer.kernel + favoured)])
            return raised.weigh(shares.stabilized_ratio(layer.relevance, total, self.stabilizer))
        half, sizes = gamma / 2, shares.magnitudes(linear, layer.x, layer.kernel)
        # A fast convolution may round a sum of magnitudes to below zero.
        total = (1 + half) * jnp.abs(z) + half * (positive(sizes.total) + jnp.abs(layer.bias))
        ratio = shares.stabilized_ratio(layer.where(z != 0).relevance, total, self.stabilizer)
        signed = layer.hand_out(plain, layer.bias, jnp.where(z < 0, -ratio, ratio))
        return (1 + half) * signed + half * layer.hand_out(sizes, jnp.abs(layer.bias), ratio)


@dataclasses.dataclass(frozen=True, eq=False)
class ZBox:
    """The zᴮ rule for bounded inputs, `share(c − low·w⁺ − high·w⁻, 0)` (Montavon et al. 2017).

    Attributes:
      low: the least value of the layer's own input, after any normalisation; broadcasts to it.
      high: the greatest, likewise.
      stabilizer: the `ε` of the denominator.

    Examples:
      >>> x, kernel = jnp.array([1.0, 0.0]), jnp.array([[3.0], [-1.0]])
      >>> ZBox(0, 1, stabilizer=0.0)(jnp.matmul, x, kernel, None, jnp.array([4.0])).tolist()
      [3.0, 1.0]
    """

    low: ArrayLike
    high: ArrayLike
    _: dataclasses.KW_ONLY
    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        _check_options(self, "stabilizer")
        with jax.ensure_compile_time_eval():
            bounds = [arguments.as_array("ZBox", n, getattr(self, n)) for n in ("low", "high")]
        if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
            return
        low, high = map(np.asarray, bounds)
        if not (np.isfinite(low).all() and np.isfinite(high).all() and np.all(low <= high)):
            raise ValueError(
                f"ZBox: low and high must be finite and in order, got low={self.low} and "
                f"high={self.high}. Pass the least and the greatest value of the layer's input."
            )

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, "ignore")
        low, high = (
            _broadcast("ZBox", name, getattr(self, name), layer.x, "the layer's input")
            for name in ("low", "high")
        )
        terms = [(layer.x - low, positive(layer.kernel)), (layer.x - high, negative(layer.kernel))]
        return layer.share(shares.contributions(linear, terms), layer.bias, self.stabilizer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WSquare:
    """The w² rule, `share(w², b²)` (Montavon et al. 2017): the input's values play no part.

    Examples:
      >>> x, kernel = jnp.zeros(2), jnp.array([[2.0], [-1.0]])
      >>> WSquare(stabilizer=0.0)(jnp.matmul, x, kernel, None, jnp.array([5.0])).tolist()
      [4.0, 1.0]
    """

    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        _check_options(self, "stabilizer")

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, "absorb")
        squares = shares.contributions(linear, [(jnp.ones_like(layer.x), layer.kernel**2)])
        return layer.share(squares, layer.bias**2, self.stabilizer)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flat:
    """The flat rule, `share(1, 0)` (Bach et al. 2016): all of a unit's inputs get the same.

    Examples:
      >>> x, kernel = jnp.zeros(2), jnp.array([[2.0], [-1.0]])
      >>> Flat(stabilizer=0.0)(jnp.matmul, x, kernel, None, jnp.array([5.0])).tolist()
      [2.5, 2.5]
    """

    stabilizer: float = 1e-6

    def __post_init__(self) -> None:
        _check_options(self, "stabilizer")

    def __call__(
        self, linear: Linear, x: Array, kernel: Array, bias: Array | None, relevance: Array
    ) -> Array:
        layer = _layer(self, linear, x, kernel, bias, relevance, "ignore")
        ones = [(jnp.ones_like(layer.x), jnp.ones_like(layer.kernel))]
        return layer.share(shares.contributions(linear, ones), layer.bias, self.stabilizer)


def tolerates_inexact_zeros(rule: Rule) -> bool:
    """Whether a rule survives a fast convolution, which leaves rounding noise in place of zeros.

    It does if a unit's relevance vanishes with its denominator, and an input's with the input.
    """
    if type(rule) is Epsilon:
        return rule.bias == "absorb" and _is_at_least(rule.epsilon, Epsilon.epsilon)
    if type(rule) is Gamma:
        return rule.bias == "absorb" and _is_at_least(rule.stabilizer, Gamma.stabilizer)
    if type(rule) is ZPlus:
        plain = rule.bias == "absorb" and not rule.spread_dead
        return plain and _is_at_least(rule.stabilizer, ZPlus.stabilizer)
    return False


def _is_at_least(option: float, least: float) -> bool:
    return not isinstance(option, jax.core.Tracer) and bool(option >= least)


class _Layer(NamedTuple):
    """A rule's checked arguments, all in one type. `bias` is shaped like the output."""

    linear: Linear
    x: Array
    kernel: Array
    bias: Array
    relevance: Array
    treatment: Bias

    def output(self, plain: Contributions) -> Array:
        known = self.linear.output if isinstance(self.linear, LayerMap) else None
        return plain.total + self.bias if known is None or self.treatment == "ignore" else known

    def part(
        self, for_positive: Callable[[Array], Array], for_negative: Callable[[Array], Array]
    ) -> Contributions:
        kernels = for_positive(self.kernel), for_negative(self.kernel)
        return shares.by_input_sign(self.linear, self.x, *kernels)

    def where(self, units: Array) -> "_Layer":
        return self._replace(relevance=jnp.where(units, self.relevance, 0))

    def share(self, part: Contributions, bias: Array, stabilizer: float) -> Array:
        ratio = shares.stabilized_ratio(self.relevance, part.total + bias, stabilizer)
        return self.hand_out(part, bias, ratio)

    def hand_out(self, part: Contributions, bias: Array, ratio: Array) -> Array:
        relevance = part.weigh(ratio)
        return relevance + self.spread(bias * ratio) if self.treatment == "spread" else relevance

    def spread(self, relevance: Array) -> Array:
        return shares.spread_evenly(self.linear, self.x, self.kernel, relevance)


def _layer(
    rule: Rule, linear: Linear, x: Any, kernel: Any, bias: Any, relevance: Any, treatment: Bias
) -> _Layer:
    op = type(rule).__name__
    named = {"x": x, "kernel": kernel, "relevance": relevance}
    arrays = [arguments.as_array(op, name, value) for name, value in named.items()]
    dtype = arguments.accumulator_type(arguments.float_type(*arrays))
    x, kernel, relevance = (array.astype(dtype) for array in arrays)
    # The engine's own calls fit by construction, and tracing a convolution again is not free.
    shape = relevance.shape
    if not isinstance(linear, LayerMap):
        shape = jax.eval_shape(lambda: linear(x, kernel)).shape
    if relevance.shape != shape:
        raise ValueError(
            f"{op}: relevance has shape {relevance.shape}, but linear(x, kernel) has {shape}. "
            "Pass the relevance at the layer's output."
        )
    bias = 0 if bias is None or treatment == "ignore" else bias
    bias = _broadcast(op, "bias", bias, relevance, "the layer's output")
    return _Layer(linear, x, kernel, bias, relevance, treatment)


def _broadcast(op: str, name: str, value: Any, like: Array, what: str) -> Array:
    array = arguments.as_array(op, name, value).astype(like.dtype)
    try:
        return jnp.broadcast_to(array, like.shape)
    except ValueError as error:
        raise ValueError(
            f"{op}: {name} has shape {array.shape}, which does not broadcast to {what}, of shape "
            f"{like.shape}. Pass a number, or one for each channel."
        ) from error


def _check_options(rule: Any, *nonnegative: str) -> None:
    op = type(rule).__name__
    for name in nonnegative:
        # A traced option, as in a sweep under `vmap`, has no value to check.
        if not isinstance(getattr(rule, name), jax.core.Tracer):
            arguments.real(op, name, getattr(rule, name), minimum=0, maximum=1e30)
    bias = getattr(rule, "bias", "absorb")
    if not isinstance(bias, str) or bias not in ("absorb", "ignore", "spread"):
        raise ValueError(f"{op}: unknown bias {bias!r}. Pass 'absorb', 'ignore' or 'spread'.")
