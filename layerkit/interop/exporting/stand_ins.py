"""Stand-ins for the operations of PyTorch's whose own trace would fix a sequence's length.

Each gives the real operation's checks, shapes and types. The translation sees the original's name.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("layerkit", "FRAGMENT")
_ATEN = torch.ops.aten


def _first_step(op: Any, x: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...]:
    """A recurrent layer would be traced one step at a time, and so take longer for each."""
    time = 1 if others[-1] else 0
    y, *states = op(x.narrow(time, 0, 1), *others)
    # PyTorch lays the outputs out with time first, whatever the order of their axes.
    steps = y.transpose(0, time).expand(x.shape[time], -1, -1).contiguous()
    return steps.transpose(0, time), *states


def _max_pool1d(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Only the form with indices takes a symbolic length."""
    return _ATEN.max_pool1d_with_indices(*args, **kwargs)[0]


def _define(op: Any, function: Callable[..., Any]) -> tuple[Any, Any]:
    name = op.name().removeprefix("aten::")
    _LIBRARY.define(str(op._schema).removeprefix("aten::"))
    _LIBRARY.impl(name, functools.partial(function, op), "CompositeImplicitAutograd")
    return op, getattr(getattr(torch.ops.layerkit, name.partition(".")[0]), op._overloadname)


_RECURRENT = _ATEN.lstm, _ATEN.gru, _ATEN.rnn_tanh, _ATEN.rnn_relu
STAND_INS = dict(
    [
        *(_define(each.input, _first_step) for each in _RECURRENT),
        _define(_ATEN.max_pool1d.default, _max_pool1d),
    ]
)
ORIGINALS = {stand_in: op for op, stand_in in STAND_INS.items()}
