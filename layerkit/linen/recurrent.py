"""The recurrent layers as Flax Linen modules, with the parameter names of the NNX ones."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit._core.dispatch import Implementation
from layerkit.recurrent import checks, layers, weights
from layerkit.recurrent.cells import CellParams, GRUParams, LSTMParams, RNNParams
from layerkit.recurrent.schedule import SequenceOptions
from layerkit.recurrent.stack import Stack
from layerkit.recurrent.turing.blueprint import GROUPS, Blueprint
from layerkit.recurrent.turing.step import NTMState
from layerkit.recurrent.weights import Initializers, Weight, WeightTree


class Weights(nn.Module):
    """One level of a module's parameters. Each call declares those that it is asked for.

    That lets `initial_state` run before any input has shown the size of the kernels.
    """

    @nn.compact
    def __call__(self, tree: WeightTree, dtype: DTypeLike) -> dict[str, Any]:
        return {
            name: self.param(name, entry.initializer, entry.shape, dtype)
            if isinstance(entry, Weight)
            else Weights(name=name)(entry, dtype)
            for name, entry in tree.items()
        }


class _Recurrent(nn.Module):
    """The fields and the parameter store of every module here."""

    hidden_features: int
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer = weights.default_kernel_init
    recurrent_kernel_init: Initializer = weights.orthogonal_gates
    bias_init: Initializer = weights.default_bias_init

    @nn.nowrap
    def _values(self, tree: WeightTree) -> dict[str, Any]:
        return {name: self.groups[name](entry, self.param_dtype) for name, entry in tree.items()}

    @nn.nowrap
    def _state_type(self) -> DTypeLike:
        return self.param_dtype if self.dtype is None else self.dtype


class _Stacked(_Recurrent):
    """What `RNN`, `LSTM` and `GRU` share."""

    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    dropout_rate: float = 0.0
    recurrent_dropout_rate: float = 0.0
    use_bias: bool = True
    learn_initial_state: bool = False
    deterministic: bool | None = None

    def setup(self) -> None:
        self.groups = {name: Weights(name=name) for name in self._stack().layers}

    def __call__(
        self,
        x: ArrayLike,
        state: Sequence[Any] | None = None,
        *,
        deterministic: bool | None = None,
        **options: Unpack[SequenceOptions],
    ) -> tuple[Any, ...]:
        """Runs every layer over `x`, with the arguments and results of the NNX module.

        With dropout, give `deterministic` here or to the constructor. The keys come from the
        `dropout` stream.
        """
        stack = self._stack()
        x = checks.as_sequences(stack.name, x)
        bias_init = self.bias_init if self.use_bias else None
        init = Initializers(self.kernel_init, self.recurrent_kernel_init, bias_init)
        values = self._values(stack.weights(x.shape[-1], init))
        key = None
        if stack.drops:
            mode = nn.merge_param("deterministic", self.deterministic, deterministic)
            if not arguments.flag(stack.name, "deterministic", mode):
                key = self.make_rng("dropout")
        cell = functools.partial(self._cell(), precision=self.precision)
        return stack.run(cell, values, x, state, key, self.dtype, **options)

    @nn.nowrap
    def initial_state(self, batch_shape: int | Sequence[int] = ()) -> tuple[Any, ...]:
        """The state that `state=None` stands for. A learned one needs `apply` or `bind`."""
        stack = self._stack()
        values = self._values(stack.state_weights()) if self.learn_initial_state else {}
        return stack.initial_state(values, batch_shape, self._state_type())

    @nn.nowrap
    def _stack_of(self, name: str, kind: type[CellParams], peepholes: bool = False) -> Stack:
        sizes = self.hidden_features, self.num_layers, self.bidirectional
        rates = self.dropout_rate, self.recurrent_dropout_rate
        return Stack(name, kind, *sizes, *rates, self.learn_initial_state, peepholes)

    def _stack(self) -> Stack:
        raise NotImplementedError

    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        raise NotImplementedError


class LSTM(_Stacked):
    """`layerkit.LSTM` for Linen. It infers `in_features`.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> from layerkit import linen
      >>> model, x = linen.LSTM(8, bidirectional=True), jnp.ones((2, 5, 3))
      >>> variables = model.init(jax.random.key(0), x)
      >>> variables["params"]["layer_0"]["backward"]["input_kernel"].shape
      (3, 32)
      >>> outputs, state = model.apply(variables, x, lengths=jnp.array([5, 2]))
      >>> outputs.shape
      (2, 5, 16)
    """

    _: dataclasses.KW_ONLY
    peepholes: bool = False
    implementation: Implementation = None

    @nn.nowrap
    def _stack(self) -> Stack:
        return self._stack_of("LSTM", LSTMParams, self.peepholes)

    @nn.nowrap
    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(layers.lstm, implementation=self.implementation)


class GRU(_Stacked):
    """`layerkit.GRU` for Linen. It infers `in_features`."""

    _: dataclasses.KW_ONLY
    reset_after: bool = True
    implementation: Implementation = None

    @nn.nowrap
    def _stack(self) -> Stack:
        return self._stack_of("GRU", GRUParams)

    @nn.nowrap
    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(
            layers.gru, reset_after=self.reset_after, implementation=self.implementation
        )


class RNN(_Stacked):
    """`layerkit.RNN` for Linen. It infers `in_features`."""

    _: dataclasses.KW_ONLY
    activation: Callable[[Array], Array] = jnp.tanh
    implementation: Implementation = None

    @nn.nowrap
    def _stack(self) -> Stack:
        return self._stack_of("RNN", RNNParams)

    @nn.nowrap
    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(
            layers.rnn, activation=self.activation, implementation=self.implementation
        )


class NTM(_Recurrent):
    """`layerkit.NTM` for Linen. It infers `in_features`."""

    _: dataclasses.KW_ONLY
    memory_shape: tuple[int, int] = (128, 20)
    read_heads: int = 1
    write_heads: int = 1
    shift_range: int = 1
    controller: str = "lstm"
    implementation: Implementation = None

    def setup(self) -> None:
        self.groups = {name: Weights(name=name) for name in GROUPS}

    def __call__(
        self, x: ArrayLike, state: NTMState | None = None, **options: Unpack[SequenceOptions]
    ) -> tuple[Any, ...]:
        """Runs the machine over `x`, with the options and results of `layerkit.recurrent.ntm`."""
        x = checks.as_sequences("NTM", x)
        blueprint, init = self._blueprint()
        values = self._values(blueprint.weights(x.shape[-1], init))
        return blueprint.run(
            values,
            x,
            state,
            self.dtype,
            precision=self.precision,
            implementation=self.implementation,
            **options,
        )

    def initial_state(self, batch_shape: int | Sequence[int] = ()) -> NTMState:
        """The state that `state=None` stands for. It is learned, so it needs `apply` or `bind`."""
        blueprint, init = self._blueprint()
        values = self._values(blueprint.head_weights(init))
        return blueprint.initial_state(values, batch_shape, self._state_type())

    @nn.nowrap
    def _blueprint(self) -> tuple[Blueprint, Initializers]:
        heads = self.read_heads, self.write_heads, self.shift_range
        blueprint = Blueprint(self.hidden_features, self.memory_shape, *heads, self.controller)
        return blueprint, Initializers(self.kernel_init, self.recurrent_kernel_init, self.bias_init)
