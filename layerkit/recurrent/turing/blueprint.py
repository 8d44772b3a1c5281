"""What the NTM modules do, apart from owning parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit.recurrent import checks
from layerkit.recurrent.cells import CellParams, DenseParams, GRUParams, LSTMParams
from layerkit.recurrent.turing import heads, machine
from layerkit.recurrent.turing.heads import HeadParams
from layerkit.recurrent.turing.step import NTMParams, NTMState
from layerkit.recurrent.weights import (
    Initializers,
    Weight,
    WeightTree,
    as_params,
    cell_weights,
    flattened,
)

CONTROLLERS: dict[str, type[CellParams]] = {
    "lstm": LSTMParams,
    "gru": GRUParams,
    "dense": DenseParams,
}
GROUPS = ("controller", "read_heads", "write_heads")

# Heads that start spread over all rows, or that follow content before memory holds any,
# write the same to every row, and the gradient cannot tell the rows apart.
FIRST_ROW_LOGIT = 10.0
GATE_BIAS = -3.0
# A head that sharpens too little blurs while it waits, and fails on longer inputs than it has seen.
SHARPENING_BIAS = 1.0


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """The structure of a module. `values` below are its parameters, as nested dictionaries."""

    hidden_features: int
    memory_shape: tuple[int, int]
    read_heads: int
    write_heads: int
    shift_range: int
    controller: str

    def __post_init__(self) -> None:
        if not arguments.is_sequence(self.memory_shape) or len(self.memory_shape) != 2:
            raise ValueError(
                f"NTM: memory_shape is {self.memory_shape!r}. Pass a pair: (rows, columns)."
            )
        shape = tuple(arguments.integer("NTM", "memory_shape", n) for n in self.memory_shape)
        object.__setattr__(self, "memory_shape", shape)
        for name in ("hidden_features", "read_heads", "write_heads"):
            arguments.integer("NTM", name, getattr(self, name))
        arguments.integer("NTM", "shift_range", self.shift_range, minimum=0)
        if self.controller not in CONTROLLERS:
            raise ValueError(
                f"NTM: unknown controller {self.controller!r}. Pass 'lstm', 'gru' or 'dense'."
            )

    def weights(self, in_features: int, init: Initializers) -> WeightTree:
        """Every parameter, under the names of the fields of `NTMParams`."""
        features = in_features + self.read_heads * self.memory_shape[1]
        kind = CONTROLLERS[self.controller]
        controller = cell_weights(kind, features, self.hidden_features, init)
        return {"controller": controller, **self.head_weights(init)}

    def head_weights(self, init: Initializers) -> WeightTree:
        """The part of `weights` that `initial_state` reads."""
        rows, columns = self.memory_shape
        width = heads.addressing_width(columns, self.shift_range)

        def group(count: int, width: int) -> WeightTree:
            return {
                "kernel": Weight(flattened(init.kernel), (self.hidden_features, count, width)),
                "bias": Weight(_head_bias, (count, width)),
                "initial_logits": Weight(_on_first_row, (count, rows)),
            }

        return {
            "read_heads": group(self.read_heads, width),
            "write_heads": group(self.write_heads, width + 2 * columns),
        }

    def initial_state(
        self, values: Mapping[str, Any], batch_shape: Any, dtype: DTypeLike
    ) -> NTMState:
        reading, writing = (HeadParams(**values[name]) for name in GROUPS[1:])
        batch = checks.batch_shape("NTM", batch_shape)
        return machine.default_state(CONTROLLERS[self.controller], reading, writing, batch, dtype)

    def run(
        self,
        values: Mapping[str, Any],
        x: ArrayLike,
        state: NTMState | None,
        dtype: DTypeLike | None,
        *,
        initial_state: NTMState | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        x = checks.as_sequences("NTM", x)
        if dtype is not None:
            values, x, state, initial_state = checks.cast((values, x, state, initial_state), dtype)
        params = NTMParams(
            as_params(CONTROLLERS[self.controller], values["controller"]),
            HeadParams(**values["read_heads"]),
            HeadParams(**values["write_heads"]),
        )
        return machine.ntm(params, x, state, initial_state=initial_state, **options)


def _head_bias(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    bias = jnp.zeros(shape, dtype).at[:, heads.GATE_COLUMN].set(GATE_BIAS)
    return bias.at[:, heads.SHARPENING_COLUMN].set(SHARPENING_BIAS)


def _on_first_row(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    return jnp.zeros(shape, dtype).at[:, 0].set(FIRST_ROW_LOGIT)
