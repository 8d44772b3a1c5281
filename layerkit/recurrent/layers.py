"""The RNN, LSTM and GRU as functions of their parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from layerkit._core import arguments, autodiff, dispatch
from layerkit._core.dispatch import Implementation
from layerkit.recurrent import checks, definition, gradient, native
from layerkit.recurrent.cells import GRUParams, LSTMParams, LSTMState, RNNParams
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.schedule import make_schedule
from layerkit.recurrent.states import laid_out_like, starting_states


def lstm(
    params: LSTMParams,
    x: ArrayLike,
    state: LSTMState | None = None,
    *,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    initial_state: LSTMState | None = None,
    reverse: bool = False,
    hold_outputs: bool = False,
    return_states: bool = False,
    truncate_gradient: int | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Any, ...]:
    """Long short-term memory (Hochreiter and Schmidhuber 1997; peepholes, Gers et al. 2002).

    With `a = x[t] @ input_kernel + h @ hidden_kernel + bias`, and peepholes `p` if given::

        i  = sigmoid(a_i + p_i * c)      f = sigmoid(a_f + p_f * c)
        c' = f * c + i * tanh(a_g)
        h' = sigmoid(a_o + p_o * c') * tanh(c')

    `unroll` documents the options from `mask` to `truncate_gradient`. Here `initial_state`
    is zeros by default, and a held output is the hidden state.

    Args:
      params: the weights.
      x: `(*batch, T, F)`.
      state: the state to start from, or `None` for `initial_state`.
      precision: that of the matrix products, as in `jnp.matmul`.
      implementation: `"native"`, `"xla"`, or `None` for the fastest on the platform.

    Returns:
      The outputs `(*batch, T, H)` and the last `LSTMState`; with `return_states`, also an
      `LSTMState` of arrays `(*batch, T, H)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from layerkit.recurrent import LSTMParams, lstm
      >>> params = LSTMParams(jnp.ones((3, 4 * 8)), jnp.zeros((8, 4 * 8)))
      >>> outputs, state = lstm(params, jnp.ones((2, 5, 3)), lengths=jnp.array([5, 2]))
      >>> outputs.shape, state.cell.shape
      ((2, 5, 8), (2, 8))
      >>> bool((outputs[1, 1] == state.hidden[1]).all())
      True
    """
    checks.check_type("lstm", "params", params, LSTMParams)
    cell = Cell(arguments.matmul_precision("lstm", precision))
    return _run_layer(
        "lstm",
        functools.partial(_run_by_rule, "lstm", implementation, cell),
        params,
        x,
        state,
        initial_state,
        mask=mask,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        hold_outputs=hold_outputs,
        return_states=return_states,
        truncate_gradient=truncate_gradient,
    )


def gru(
    params: GRUParams,
    x: ArrayLike,
    state: Array | None = None,
    *,
    reset_after: bool = True,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    initial_state: Array | None = None,
    reverse: bool = False,
    hold_outputs: bool = False,
    return_states: bool = False,
    truncate_gradient: int | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Any, ...]:
    """Gated recurrent unit (Cho et al. 2014).

    With `a = x[t] @ input_kernel + bias` and `u(v) = v @ hidden_kernel + hidden_bias`::

        r  = sigmoid(a_r + u_r(h))       z = sigmoid(a_z + u_z(h))
        n  = tanh(a_n + r * u_n(h))      with reset_after, as in PyTorch and Flax
        n  = tanh(a_n + u_n(r * h))      without, as in the paper
        h' = (1 - z) * n + z * h

    The other arguments and the results are those of `lstm`; the state is one array
    `(*batch, H)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from layerkit.recurrent import GRUParams, gru
      >>> params = GRUParams(jnp.ones((3, 3 * 8)), jnp.zeros((8, 3 * 8)))
      >>> outputs, state = gru(params, jnp.ones((2, 5, 3)), reverse=True)
      >>> bool((outputs[:, 0] == state).all())
      True
    """
    checks.check_type("gru", "params", params, GRUParams)
    reset_after = arguments.flag("gru", "reset_after", reset_after)
    cell = Cell(arguments.matmul_precision("gru", precision), reset_after)
    return _run_layer(
        "gru",
        functools.partial(_run_by_rule, "gru", implementation, cell),
        params,
        x,
        state,
        initial_state,
        mask=mask,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        hold_outputs=hold_outputs,
        return_states=return_states,
        truncate_gradient=truncate_gradient,
    )


def rnn(
    params: RNNParams,
    x: ArrayLike,
    state: Array | None = None,
    *,
    activation: Callable[[Array], Array] = jnp.tanh,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    initial_state: Array | None = None,
    reverse: bool = False,
    hold_outputs: bool = False,
    return_states: bool = False,
    truncate_gradient: int | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Any, ...]:
    """The simple recurrent network (Elman 1990)::

        h' = activation(x[t] @ input_kernel + h @ hidden_kernel + bias)

    The other arguments and the results are those of `lstm`; the state is one array
    `(*batch, H)`. The native kernels serve `jnp.tanh` and `jax.nn.relu`.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> from layerkit.recurrent import RNNParams, rnn
      >>> running_sum = RNNParams(jnp.eye(1), jnp.eye(1))
      >>> outputs, _ = rnn(running_sum, jnp.ones((4, 1)), activation=jax.nn.relu)
      >>> outputs[:, 0].tolist()
      [1.0, 2.0, 3.0, 4.0]
    """
    checks.check_type("rnn", "params", params, RNNParams)
    if not callable(activation):
        raise TypeError(
            f"rnn: activation must be a function, such as jax.nn.relu, but is {activation!r}."
        )
    cell = Cell(arguments.matmul_precision("rnn", precision), activation=activation)
    if any(activation is known for known in native.RNN_CELLS):
        run = functools.partial(_run_by_rule, "rnn", implementation, cell)
    else:
        obstacle = f"activation is {activation!r}, and not jnp.tanh or jax.nn.relu"
        dispatch.choose_backend("rnn", implementation, jnp.float32, obstacle=obstacle)
        # Any other activation may hold weights, which a cached trace would freeze.
        run = functools.partial(definition.run, cell)
    return _run_layer(
        "rnn",
        run,
        params,
        x,
        state,
        initial_state,
        mask=mask,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        hold_outputs=hold_outputs,
        return_states=return_states,
        truncate_gradient=truncate_gradient,
    )


def _run_by_rule(
    caller: str, implementation: Implementation, cell: Cell, params: Any, x: Array, *rest: Any
) -> tuple[Array, Any, Any]:
    backend = dispatch.choose_backend(caller, implementation, x.dtype)
    return gradient.recurrence((backend, cell), params, x, *rest)


def _run_layer(
    caller: str,
    run: Callable[..., tuple[Array, Any, Any]],
    params: Any,
    x: ArrayLike,
    state: Any,
    initial_state: Any,
    **options: Any,
) -> tuple[Any, ...]:
    x = checks.as_sequences(caller, x)
    batch, features = x.shape[:-2], x.shape[-1]
    source = f"x of shape {x.shape}, read as (*batch, T, F)"
    size = checks.check_cell(caller, "params", params, features, source)
    schedule = make_schedule(caller, x.shape[:-1], **options)
    dtype, working = checks.result_and_working_types(caller, params, x, state, initial_state)
    zeros = checks.zero_state(type(params), (*batch, size), working)
    state, initial_state = starting_states(caller, zeros, state, initial_state, batch)
    # Unread, it would still make the results count as mapped under a `vmap` over it.
    initial_state = state if schedule.restart is None else initial_state
    params, x = autodiff.vary_together(checks.cast((params, x), working))
    state, initial_state = laid_out_like((state, initial_state), x, len(batch))
    results = checks.cast(run(params, x, state, initial_state, schedule), dtype)
    return results if schedule.return_states else results[:2]
