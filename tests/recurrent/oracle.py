"""The layers as loops over one sequence and one step at a time, differentiated by PyTorch.

The loops follow the words of the manual, and share no code with layerkit.
"""

import functools

import jax
import numpy as np

from tests.support import torch


def _step(cell, params, state, x):
    """One step of one sequence. `state` is a list that ends with the hidden state."""
    hidden = state[-1]
    a = x @ params.input_kernel + (0 if params.bias is None else params.bias)
    if cell == "dense":
        return [a.tanh()]
    if cell.startswith("rnn"):
        return [
            (torch.relu if cell == "rnn_relu" else torch.tanh)(a + hidden @ params.hidden_kernel)
        ]
    if cell.startswith("lstm"):
        i, f, g, o = (a + hidden @ params.hidden_kernel).chunk(4)
        p = [0, 0, 0] if params.peephole is None else params.peephole
        c = state[0]
        c = (f + p[1] * c).sigmoid() * c + (i + p[0] * c).sigmoid() * g.tanh()
        return [c, (o + p[2] * c).sigmoid() * c.tanh()]

    def u(v):
        bias = 0 if params.hidden_bias is None else params.hidden_bias
        return (v @ params.hidden_kernel + bias).chunk(3)

    a = a.chunk(3)
    r, z = (a[0] + u(hidden)[0]).sigmoid(), (a[1] + u(hidden)[1]).sigmoid()
    n = (a[2] + (r * u(hidden)[2] if cell == "gru" else u(r * hidden)[2])).tanh()
    return [(1 - z) * n + z * hidden]


def _address(memory, previous, numbers, reach):
    strength, gate, sharpness = numbers[0].exp().log1p(), numbers[1].sigmoid(), numbers[2]
    key, shift = numbers[3:].split([memory.shape[1], 2 * reach + 1])
    key, shift = key.tanh(), shift.softmax(0)
    cosines = memory @ key / ((key @ key + 1e-6) * ((memory**2).sum(1) + 1e-6)).sqrt()
    gated = gate * (strength * cosines).softmax(0) + (1 - gate) * previous
    shifted = sum(shift[reach + move] * gated.roll(move) for move in range(-reach, reach + 1))
    sharpened = (shifted + 1e-12) ** (1 + sharpness.exp().log1p())
    return sharpened / sharpened.sum()


def _machine_step(controller, params, state, x):
    """One step of an NTM. `state` is a list of the leaves of an `NTMState`."""
    memory, *inner, reading, writing = state
    columns, width = memory.shape[1], params.read_heads.bias.shape[1]

    def emitted(heads, hidden):
        return (torch.tensordot(hidden, heads.kernel, 1) + heads.bias).clamp(-20, 20)

    erase, add = emitted(params.write_heads, inner[-1])[:, width:].chunk(2, dim=1)
    kept = (1 - writing[:, :, None] * erase.sigmoid()[:, None]).prod(0)
    memory = memory * kept + writing.T @ add.tanh()
    inner = _step(controller, params.controller, inner, torch.cat([x, *(reading @ memory)]))

    def moved(old, heads):
        pairs = zip(old, emitted(heads, inner[-1])[:, :width], strict=True)
        return torch.stack([_address(memory, *pair, (width - 4 - columns) // 2) for pair in pairs])

    return [memory, *inner, moved(reading, params.read_heads), moved(writing, params.write_heads)]


def _sequence(
    step, shown, x, state, initial, valid, resets, reverse, hold_outputs, truncate_gradient
):
    """Returns the outputs and the states of one sequence, by step, and the last state."""
    steps = len(x)
    outputs, states = [None] * steps, [None] * steps
    remaining, crossed = int(valid.sum()), False
    for t in reversed(range(steps)) if reverse else range(steps):
        boundary = t + 1 if reverse else t
        crossed |= boundary < steps and bool(resets[boundary])
        if valid[t]:
            state, crossed = step(initial if crossed else state, x[t]), False
        if truncate_gradient is not None and remaining > truncate_gradient:
            state = [part.detach() for part in state]
        remaining -= int(valid[t])
        outputs[t] = state[shown] if valid[t] or hold_outputs else torch.zeros_like(state[shown])
        states[t] = state
    return outputs, states, state


def results_and_gradients(
    cell,
    inputs,
    cotangents,
    *,
    mask=None,
    lengths=None,
    resets=None,
    reverse=False,
    hold_outputs=False,
    return_states=False,
    truncate_gradient=None,
):
    """The leaves of the layer's results and of its inputs' gradients, in float64."""
    inputs = jax.tree.map(lambda a: torch.tensor(np.float64(a), requires_grad=True), inputs)
    params, x, state, initial = inputs
    batch, steps, _ = x.shape
    valid = np.ones((batch, steps), bool) if mask is None else np.asarray(mask, bool)
    if lengths is not None:
        valid = valid & (np.arange(steps) < np.asarray(lengths)[:, None])
    resets = np.zeros((batch, steps), bool) if resets is None else resets
    step, shown = functools.partial(_step, cell, params), -1
    if cell.startswith("ntm"):
        step, shown = functools.partial(_machine_step, cell.removeprefix("ntm_"), params), -3

    rows = []
    for b in range(batch):
        starts = [[part[b] for part in jax.tree.leaves(tree)] for tree in (state, initial)]
        options = valid[b], resets[b], reverse, hold_outputs, truncate_gradient
        outputs, states, last = _sequence(step, shown, x[b], *starts, *options)
        by_part = [torch.stack(part) for part in zip(*states, strict=True)]
        rows.append([torch.stack(outputs), *last, *(by_part if return_states else [])])
    results = [torch.stack(leaf) for leaf in zip(*rows, strict=True)]

    pairs = zip(results, jax.tree.leaves(cotangents), strict=True)
    loss = sum((result * torch.tensor(np.float64(weight))).sum() for result, weight in pairs)
    gradients = torch.autograd.grad(loss, jax.tree.leaves(inputs), materialize_grads=True)
    return [leaf.detach().numpy() for leaf in (*results, *gradients)]
