"""The recurrent layers as Flax NNX modules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments, dispatch
from layerkit._core.dispatch import Implementation
from layerkit.recurrent import layers, weights
from layerkit.recurrent.cells import GRUParams, LSTMParams, RNNParams
from layerkit.recurrent.schedule import SequenceOptions
from layerkit.recurrent.stack import Stack
from layerkit.recurrent.turing.blueprint import Blueprint
from layerkit.recurrent.turing.step import NTMState
from layerkit.recurrent.weights import Initializers, Weight, WeightTree


class _Level(nnx.Module):
    """One level of a module's parameters, such as `layer_0` or its `forward`."""

    def __init__(self, tree: WeightTree, dtype: DTypeLike, rngs: nnx.Rngs):
        _add_parameters(self, tree, dtype, rngs)


def _add_parameters(module: nnx.Module, tree: WeightTree, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
    for name, entry in tree.items():
        if isinstance(entry, Weight):
            setattr(
                module,
                name,
                nnx.Param(entry.initializer(arguments.parameter_key(rngs), entry.shape, dtype)),
            )
        else:
            setattr(module, name, _Level(entry, dtype, rngs))


def _values(module: nnx.Module) -> dict[str, Any]:
    """The parameters that `_add_parameters` made, as nested dictionaries of arrays."""
    return {
        name: _values(entry) if isinstance(entry, _Level) else entry[...]
        for name, entry in vars(module).items()
        if isinstance(entry, _Level | nnx.Variable | Array)
    }


class _Stacked(nnx.Module):
    """What `RNN`, `LSTM` and `GRU` share."""

    def __init__(
        self,
        stack: Stack,
        in_features: int,
        init: Initializers,
        deterministic: bool,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        precision: PrecisionLike,
        rngs: nnx.Rngs,
    ):
        self._stack = stack
        self.in_features = arguments.integer(stack.name, "in_features", in_features)
        self.hidden_features = stack.hidden_features
        self.num_layers = stack.num_layers
        self.bidirectional = stack.bidirectional
        self.deterministic = deterministic
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        _add_parameters(self, stack.weights(self.in_features, init), param_dtype, rngs)
        self.rngs = rngs.dropout.fork() if stack.drops else nnx.data(None)

    def __call__(
        self,
        x: ArrayLike,
        state: Sequence[Any] | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Unpack[SequenceOptions],
    ) -> tuple[Any, ...]:
        """Runs every layer over `x`.

        Args:
          x: `(*batch, T, in_features)`.
          state: one state for each layer and direction, or `None` for the initial state.
          deterministic: turns dropout off or on for this call.
          rngs: a source of dropout keys, in place of the module's own.
          **options: the sequence options of `layerkit.recurrent.unroll`.

        Returns:
          The last layer's outputs `(*batch, T, directions * hidden_features)`, forward
          first, and the tuple of last states; with `return_states`, also the tuple of states
          at every step.
        """
        if deterministic is None:
            deterministic = self.deterministic
        key = None
        if not arguments.flag(self._stack.name, "deterministic", deterministic):
            key = self._dropout_key(rngs)
        cell = functools.partial(self._cell(), precision=self.precision)
        return self._stack.run(cell, _values(self), x, state, key, self.dtype, **options)

    def initial_state(self, batch_shape: int | Sequence[int] = ()) -> tuple[Any, ...]:
        """The state that `state=None` stands for: the learned one, or zeros."""
        dtype = self.param_dtype if self.dtype is None else self.dtype
        return self._stack.initial_state(_values(self), batch_shape, dtype)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` turn dropout off or on."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _dropout_key(self, rngs: nnx.Rngs | None) -> Array | None:
        if self.rngs is None:
            return None
        return self.rngs() if rngs is None else rngs.dropout()

    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        raise NotImplementedError


class LSTM(_Stacked):
    """Layers of `layerkit.recurrent.lstm`.

    Parameters live at `layer_{i}/{forward,backward}/`, under the names of `LSTMParams`; a
    learned state adds `initial_cell` and `initial_hidden`. The state is a tuple of
    `LSTMState`, one for each layer and direction, in PyTorch's order.

    Args:
      in_features: the size of the input's last axis.
      hidden_features: the number of units in each layer and direction.
      num_layers: how many layers are stacked.
      bidirectional: adds to each layer one that runs in reverse.
      dropout_rate: drops the outputs of every layer but the last.
      recurrent_dropout_rate: drops entries of each hidden kernel, once for each call
        (Merity et al. 2018).
      use_bias: gives the gates biases.
      peepholes: lets the gates see the cell.
      learn_initial_state: makes the initial state a parameter.
      deterministic: turns dropout off. `train()`, `eval()` and `nnx.view` set it.
      dtype: the type of the computation. By default the inputs and parameters decide.
      param_dtype: the type of the parameters.
      precision: that of the matrix products.
      kernel_init: initialises each `input_kernel`, all gates at once.
      recurrent_kernel_init: the same for `hidden_kernel`. By default each gate is orthogonal.
      bias_init: the same for the biases.
      implementation: `"native"`, `"xla"`, or `None` for the fastest on the platform.
      rngs: the source of the `params` keys, and with dropout of the `dropout` keys.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> import layerkit
      >>> model = layerkit.LSTM(3, 8, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
      >>> outputs, state = model(jnp.ones((2, 5, 3)), lengths=jnp.array([5, 2]))
      >>> outputs.shape, len(state), state[-1].hidden.shape
      ((2, 5, 16), 4, (2, 8))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout_rate: float = 0.0,
        recurrent_dropout_rate: float = 0.0,
        use_bias: bool = True,
        peepholes: bool = False,
        learn_initial_state: bool = False,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = weights.default_kernel_init,
        recurrent_kernel_init: Initializer = weights.orthogonal_gates,
        bias_init: Initializer = weights.default_bias_init,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        dispatch.check_implementation("LSTM", implementation)
        self.implementation = implementation
        sizes = hidden_features, num_layers, bidirectional
        rates = dropout_rate, recurrent_dropout_rate
        stack = Stack("LSTM", LSTMParams, *sizes, *rates, learn_initial_state, peepholes)
        init = Initializers(kernel_init, recurrent_kernel_init, bias_init if use_bias else None)
        super().__init__(
            stack, in_features, init, deterministic, dtype, param_dtype, precision, rngs
        )

    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(layers.lstm, implementation=self.implementation)


class GRU(_Stacked):
    """Layers of `layerkit.recurrent.gru`, with the arguments of `LSTM`.

    Parameters have the names of `GRUParams`; a learned state adds `initial_hidden`. The state
    is a tuple of arrays. `reset_after` applies the reset gate after the hidden kernel, as
    PyTorch and Flax do.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> import layerkit
      >>> model = layerkit.GRU(3, 8, rngs=nnx.Rngs(0))
      >>> state = model.initial_state(2)
      >>> for chunk in jnp.split(jnp.ones((2, 6, 3)), 3, axis=1):
      ...     outputs, state = model(chunk, state)
      >>> outputs.shape, state[0].shape
      ((2, 2, 8), (2, 8))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout_rate: float = 0.0,
        recurrent_dropout_rate: float = 0.0,
        use_bias: bool = True,
        reset_after: bool = True,
        learn_initial_state: bool = False,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = weights.default_kernel_init,
        recurrent_kernel_init: Initializer = weights.orthogonal_gates,
        bias_init: Initializer = weights.default_bias_init,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        dispatch.check_implementation("GRU", implementation)
        self.implementation = implementation
        self.reset_after = reset_after
        sizes = hidden_features, num_layers, bidirectional
        rates = dropout_rate, recurrent_dropout_rate
        stack = Stack("GRU", GRUParams, *sizes, *rates, learn_initial_state)
        init = Initializers(kernel_init, recurrent_kernel_init, bias_init if use_bias else None)
        super().__init__(
            stack, in_features, init, deterministic, dtype, param_dtype, precision, rngs
        )

    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(
            layers.gru, reset_after=self.reset_after, implementation=self.implementation
        )


class RNN(_Stacked):
    """Layers of `layerkit.recurrent.rnn`, with the arguments of `LSTM` and an `activation`.

    Parameters have the names of `RNNParams`; a learned state adds `initial_hidden`. The state
    is a tuple of arrays.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> from flax import nnx
      >>> import layerkit
      >>> model = layerkit.RNN(3, 8, activation=jax.nn.relu, rngs=nnx.Rngs(0))
      >>> outputs, (hidden,) = model(jnp.ones((2, 5, 3)))
      >>> outputs.shape, hidden.shape
      ((2, 5, 8), (2, 8))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout_rate: float = 0.0,
        recurrent_dropout_rate: float = 0.0,
        use_bias: bool = True,
        activation: Callable[[Array], Array] = jnp.tanh,
        learn_initial_state: bool = False,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = weights.default_kernel_init,
        recurrent_kernel_init: Initializer = weights.orthogonal_gates,
        bias_init: Initializer = weights.default_bias_init,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        dispatch.check_implementation("RNN", implementation)
        self.implementation = implementation
        self.activation = activation
        sizes = hidden_features, num_layers, bidirectional
        rates = dropout_rate, recurrent_dropout_rate
        stack = Stack("RNN", RNNParams, *sizes, *rates, learn_initial_state)
        init = Initializers(kernel_init, recurrent_kernel_init, bias_init if use_bias else None)
        super().__init__(
            stack, in_features, init, deterministic, dtype, param_dtype, precision, rngs
        )

    def _cell(self) -> Callable[..., tuple[Any, ...]]:
        return functools.partial(
            layers.rnn, activation=self.activation, implementation=self.implementation
        )


class NTM(nnx.Module):
    """A Neural Turing Machine: `layerkit.recurrent.ntm` with its parameters.

    Parameters live under `controller`, `read_heads` and `write_heads`, with the names of
    `NTMParams`. The outputs are the controller's, and the state is an `NTMState`.

    Args:
      in_features: the size of the input's last axis.
      hidden_features: the number of units in the controller.
      memory_shape: the memory's rows, and the size of each.
      read_heads: how many heads read.
      write_heads: how many heads write.
      shift_range: how many rows a head can shift in one step, either way.
      controller: `"lstm"`, `"gru"` or `"dense"`.
      kernel_init: initialises the controller's `input_kernel` and the heads' kernels.
      recurrent_kernel_init: initialises the controller's `hidden_kernel`.
      bias_init: initialises the controller's biases.
      dtype: the type of the computation. By default the inputs and parameters decide.
      param_dtype: the type of the parameters.
      precision: that of the matrix products.
      implementation: `"native"`, `"xla"`, or `None` for the fastest on the platform.
      rngs: the source of the `params` keys.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> import layerkit
      >>> model = layerkit.NTM(3, 8, memory_shape=(16, 4), read_heads=2, rngs=nnx.Rngs(0))
      >>> outputs, state, states = model(jnp.ones((1, 5, 3)), return_states=True)
      >>> outputs.shape, states.read_weights.shape
      ((1, 5, 8), (1, 5, 2, 16))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        memory_shape: tuple[int, int] = (128, 20),
        read_heads: int = 1,
        write_heads: int = 1,
        shift_range: int = 1,
        controller: str = "lstm",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = weights.default_kernel_init,
        recurrent_kernel_init: Initializer = weights.orthogonal_gates,
        bias_init: Initializer = weights.default_bias_init,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        dispatch.check_implementation("NTM", implementation)
        self.implementation = implementation
        self._blueprint = Blueprint(
            hidden_features, memory_shape, read_heads, write_heads, shift_range, controller
        )
        self.in_features = arguments.integer("NTM", "in_features", in_features)
        self.hidden_features = hidden_features
        self.memory_shape = self._blueprint.memory_shape
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        init = Initializers(kernel_init, recurrent_kernel_init, bias_init)
        _add_parameters(self, self._blueprint.weights(self.in_features, init), param_dtype, rngs)

    def __call__(
        self, x: ArrayLike, state: NTMState | None = None, **options: Unpack[SequenceOptions]
    ) -> tuple[Any, ...]:
        """Runs the machine over `x`, with the options and results of `layerkit.recurrent.ntm`."""
        return self._blueprint.run(
            _values(self),
            x,
            state,
            self.dtype,
            precision=self.precision,
            implementation=self.implementation,
            **options,
        )

    def initial_state(self, batch_shape: int | Sequence[int] = ()) -> NTMState:
        """The state that `state=None` stands for, with the learned first weights of the heads."""
        dtype = self.param_dtype if self.dtype is None else self.dtype
        return self._blueprint.initial_state(_values(self), batch_shape, dtype)
