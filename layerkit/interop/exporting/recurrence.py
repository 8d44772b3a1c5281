"""Stand-ins for PyTorch's recurrent operations, which would be traced one step at a time.

Each runs the real operation on the first step alone, for its checks, shapes and types. So an export
takes no longer for a long sequence, and holds for any length.
"""

import functools
from typing import Any

import torch

_LIBRARY = torch.library.Library("layerkit", "FRAGMENT")
_NAMES = "lstm", "gru", "rnn_tanh", "rnn_relu"


def _first_step(op: Any, x: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...]:
    time = 1 if others[-1] else 0
    y, *states = op(x.narrow(time, 0, 1), *others)
    # PyTorch lays the outputs out with time first, whatever the order of their axes.
    steps = y.transpose(0, time).expand(x.shape[time], -1, -1).contiguous()
    return steps.transpose(0, time), *states


def _define(name: str) -> tuple[Any, Any]:
    op = getattr(torch.ops.aten, name).input
    _LIBRARY.define(str(op._schema).removeprefix("aten::"))
    _LIBRARY.impl(f"{name}.input", functools.partial(_first_step, op), "CompositeImplicitAutograd")
    return op, getattr(torch.ops.layerkit, name).input


STAND_INS = dict(map(_define, _NAMES))
ORIGINALS = {stand_in: op for op, stand_in in STAND_INS.items()}
