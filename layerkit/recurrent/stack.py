"""What the RNN, LSTM and GRU modules do, apart from owning parameters: layers and directions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit.recurrent import checks
from layerkit.recurrent.cells import CellParams, LSTMParams, LSTMState
from layerkit.recurrent.weights import Initializers, Weight, WeightTree, as_params, cell_weights


@dataclasses.dataclass(frozen=True)
class Stack:
    """The structure of a module. `values` below are its parameters, as nested dictionaries."""

    name: str
    kind: type[CellParams]
    hidden_features: int
    num_layers: int
    bidirectional: bool
    dropout_rate: float
    recurrent_dropout_rate: float
    learn_initial_state: bool
    peepholes: bool = False

    def __post_init__(self) -> None:
        for name in ("hidden_features", "num_layers"):
            arguments.integer(self.name, name, getattr(self, name))
        for name in ("dropout_rate", "recurrent_dropout_rate"):
            arguments.real(self.name, name, getattr(self, name), minimum=0, maximum=1)
        for name in ("bidirectional", "learn_initial_state", "peepholes"):
            arguments.flag(self.name, name, getattr(self, name))

    @property
    def layers(self) -> list[str]:
        return [f"layer_{index}" for index in range(self.num_layers)]

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward", "backward") if self.bidirectional else ("forward",)

    @property
    def drops(self) -> bool:
        """Whether training mode draws random numbers."""
        return self.recurrent_dropout_rate > 0 or (self.dropout_rate > 0 and self.num_layers > 1)

    def weights(self, in_features: int, init: Initializers) -> WeightTree:
        """Every parameter, at `layer_{i}/{forward,backward}/{name}`."""
        size, tree = self.hidden_features, {}
        for layer in self.layers:
            cell = cell_weights(self.kind, in_features, size, init, self.peepholes)
            tree[layer] = dict.fromkeys(self.directions, cell | self._learned_state())
            in_features = size * len(self.directions)
        return tree

    def state_weights(self) -> WeightTree:
        """The part of `weights` that `initial_state` reads."""
        return dict.fromkeys(self.layers, dict.fromkeys(self.directions, self._learned_state()))

    def initial_state(
        self, values: Mapping[str, Any], batch_shape: Any, dtype: DTypeLike
    ) -> tuple[Any, ...]:
        """One state for each layer and direction: the learned one, or zeros."""
        shape = (*checks.batch_shape(self.name, batch_shape), self.hidden_features)
        entries = [(layer, direction) for layer in self.layers for direction in self.directions]
        if not self.learn_initial_state:
            return tuple(checks.zero_state(self.kind, shape, dtype) for _ in entries)
        learned = tuple(self._state_of(values[layer][direction]) for layer, direction in entries)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape).astype(dtype), learned)

    def run(
        self,
        cell: Callable[..., tuple[Any, ...]],
        values: Mapping[str, Any],
        x: ArrayLike,
        state: Sequence[Any] | None,
        key: Array | None,
        dtype: DTypeLike | None,
        *,
        initial_state: Sequence[Any] | None = None,
        reverse: bool = False,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs `cell` for every layer and direction, with dropout if there is a `key`."""
        x = checks.as_sequences(self.name, x)
        reverse = arguments.flag(self.name, "reverse", reverse)
        starts = self._entries("state", state)
        restarts = self._entries("initial_state", initial_state)
        if dtype is not None:
            values, x, starts, restarts = checks.cast((values, x, starts, restarts), dtype)

        results: list[tuple[Any, ...]] = []
        for layer in self.layers:
            if results:
                x, key = _dropout(x, self.dropout_rate, key)
            for direction in self.directions:
                own, entry = dict(values[layer][direction]), len(results)
                own["hidden_kernel"], key = _dropout(
                    own["hidden_kernel"], self.recurrent_dropout_rate, key
                )
                result = cell(
                    as_params(self.kind, own),
                    x,
                    starts[entry],
                    initial_state=self._state_of(own) if initial_state is None else restarts[entry],
                    reverse=reverse != (direction == "backward"),
                    **options,
                )
                results.append(result)
            x = jnp.concatenate([result[0] for result in results[-len(self.directions) :]], axis=-1)
        _, *states = zip(*results, strict=True)
        return x, *states

    def _learned_state(self) -> dict[str, Weight]:
        if not self.learn_initial_state:
            return {}
        names = ["initial_cell"] * (self.kind is LSTMParams) + ["initial_hidden"]
        return dict.fromkeys(names, Weight(jax.nn.initializers.zeros, (self.hidden_features,)))

    def _state_of(self, own: Mapping[str, Array]) -> Any:
        if "initial_cell" in own:
            return LSTMState(own["initial_cell"], own["initial_hidden"])
        return own.get("initial_hidden")

    def _entries(self, name: str, state: Sequence[Any] | None) -> Sequence[Any]:
        count = self.num_layers * len(self.directions)
        if state is None:
            return [None] * count
        if type(state) not in (tuple, list) or len(state) != count:
            raise ValueError(
                f"{self.name}: {name} has shape {jax.tree.map(jnp.shape, state)}, but must be a "
                f"tuple of {count}: one state for each layer and direction, as "
                "initial_state(batch_shape) builds it."
            )
        return state


def _dropout(x: Array, rate: float, key: Array | None) -> tuple[Array, Array | None]:
    """Returns `x` with entries dropped, and the key for the next draw."""
    if key is None or rate == 0:
        return x, key
    key, own = jax.random.split(key)
    scale = 1 / (1 - float(rate)) if rate < 1 else 0
    return jnp.where(jax.random.bernoulli(own, rate, x.shape), 0, x * scale), key
