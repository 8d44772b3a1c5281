"""The recurrent layers, forward and backward, beside PyTorch's, Flax's and plain JAX."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import layerkit
from benchmarks.networks import peers as runtimes
from benchmarks.timing import Contender, Row, jitted
from layerkit.recurrent import GRUParams, LSTMParams, RNNParams, gru, lstm, rnn

# Batch, steps, features, hidden units.
SHAPES = [(32, 100, 64, 128), (64, 100, 256, 256), (16, 200, 512, 512), (1, 500, 32, 64)]
ODD_SHAPE = (13, 77, 24, 108)
RNN_SHAPES = [(1, 50, 32, 64), (1, 500, 32, 64), ODD_SHAPE, *SHAPES[:2]]
INFERENCE_SHAPES = [(1, 100, 64, 128), (1, 100, 256, 256), (4, 200, 40, 64), (8, 100, 128, 256)]
INFERENCE_SHAPES += [SHAPES[0], (32, 100, 256, 256)]
# A shape, the memory's rows and columns, and the controller.
MACHINES = [
    ((1, 50, 9, 100), (128, 20), "lstm"),
    ((16, 21, 9, 100), (32, 20), "dense"),
    ((16, 100, 9, 100), (128, 20), "lstm"),
    (ODD_SHAPE, (50, 14), "gru"),
    (SHAPES[0], (32, 12), "lstm"),
    (SHAPES[1], (32, 12), "lstm"),
    (SHAPES[1], (128, 20), "lstm"),
]


def random_problem(kind, batch, steps, features, size):
    """Returns parameters, x and a cotangent for the outputs."""
    rng = np.random.default_rng(0)
    width = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * size
    shapes = (features, width), (size, width), (width,), (width,)
    weights = [np.float32(rng.uniform(-1, 1, shape) / np.sqrt(size)) for shape in shapes]
    without_fourth = LSTMParams if kind == "LSTM" else RNNParams
    params = GRUParams(*weights) if kind == "GRU" else without_fourth(*weights[:3])
    return params, *(rng.standard_normal((batch, steps, n), np.float32) for n in (features, size))


def forward_and_backward(function, params, x, cotangent, lengths):
    outputs, pullback = jax.vjp(lambda params, x: function(params, x, lengths), params, x)
    return outputs, *pullback(cotangent)


def ours(params, x, lengths, **options):
    layer = {LSTMParams: lstm, GRUParams: gru, RNNParams: rnn}[type(params)]
    return layer(params, x, lengths=lengths, **options)[0]


def timed(function, problem, **options):
    function = functools.partial(function, **options)
    return jitted(functools.partial(forward_and_backward, function), *problem)


def flax_peer(params, x, lengths):
    size = len(params.hidden_kernel)
    inputs, hiddens, biases = (jnp.split(w, w.shape[-1] // size, axis=-1) for w in params[:3])
    if isinstance(params, LSTMParams):
        cell, tree = nn.OptimizedLSTMCell(size), {}
        for gate, w, u, b in zip("ifgo", inputs, hiddens, biases, strict=True):
            tree |= {f"i{gate}": {"kernel": w}, f"h{gate}": {"kernel": u, "bias": b}}
    else:
        cell, tree = nn.GRUCell(size), {}
        for gate, w, u, b, c in zip(
            "rzn", inputs, hiddens, biases, jnp.split(params.hidden_bias, 3), strict=True
        ):
            tree[f"i{gate}"] = {"kernel": w, "bias": b if gate == "n" else b + c}
            tree[f"h{gate}"] = {"kernel": u} | ({"bias": c} if gate == "n" else {})
    outputs = nn.RNN(cell).apply({"params": {"cell": tree}}, x)
    return outputs if lengths is None else outputs * within(lengths, x.shape[1])


def within(lengths, steps):
    return np.arange(steps)[None, :, None] < lengths[:, None, None]


def torch_layer(kind, params):
    layer = getattr(torch.nn, kind)(len(params.input_kernel), len(params.hidden_kernel))
    hidden_bias = params.hidden_bias if kind == "GRU" else np.zeros_like(params.bias)
    values = (torch.tensor(weight.T) for weight in (*params[:3], hidden_bias))
    layer.load_state_dict(dict(zip(layer.state_dict(), values, strict=True)))
    return layer


def torch_peer(kind, params, x, cotangent, lengths, *, packed=False):
    """PyTorch in its own layout, time first. Packing happens before the clock starts."""
    steps, layer = x.shape[1], torch_layer(kind, params)
    weights = list(layer.parameters())[: 4 if kind == "GRU" else 3]
    # Padding at the end affects nothing before it, so a user may also run it and mask the loss.
    valid = 1 if lengths is None else within(lengths, steps)
    x, cotangent = (torch.tensor(a).transpose(0, 1).contiguous() for a in (x, cotangent * valid))
    if packed:
        x, cotangent = (pack_padded_sequence(a, lengths, False, False) for a in (x, cotangent))

    def flat(sequences):
        return sequences.data if packed else sequences

    flat(x).requires_grad_()

    def run():
        outputs = flat(layer(x)[0])
        return outputs, *torch.autograd.grad(outputs, [flat(x), *weights], flat(cotangent))

    def padded(data):
        data = pad_packed_sequence(x._replace(data=data), total_length=steps)[0] if packed else data
        return data.detach().numpy().swapaxes(0, 1) * valid

    def results(value):
        outputs, d_x, *d_weights = value
        return padded(outputs), [gradient.numpy().T for gradient in d_weights], padded(d_x)

    return Contender(run, results)


def build(kind, shape, ragged):
    batch, steps = shape[:2]
    lengths = np.random.default_rng(0).integers(steps // 10, steps + 1, batch) if ragged else None
    problem = *random_problem(kind, *shape), lengths
    peers = {"PyTorch": torch_peer(kind, *problem)}
    if ragged:
        peers["PyTorch packed"] = torch_peer(kind, *problem, packed=True)
    if kind == "RNN":
        peers["plain JAX"] = timed(ours, problem, implementation="xla")
    else:
        peers["Flax"] = timed(flax_peer, problem)
    return timed(ours, problem), peers


def build_mapped(kind, shape):
    problem = *random_problem(kind, *shape), None

    def mapped(params, x, lengths):
        return jax.vmap(ours, (None, 0, None))(params, x, lengths)

    return timed(mapped, problem), {"a batch axis": timed(ours, problem)}


class Outputs(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


def build_inference(kind, shape):
    """The peers get their own layout, time first."""
    params, x, _ = random_problem(kind, *shape)
    model, x_by_time = Outputs(torch_layer(kind, params)), np.ascontiguousarray(x.swapaxes(0, 1))
    return jitted(ours, params, x, None), {
        name: Contender(peer.run, lambda y: np.asarray(y).swapaxes(0, 1))
        for name, peer in runtimes.contenders(model, x_by_time, None).items()
    }


def listed(shape):
    return ", ".join(map(str, shape))


def row(kind, shape, *, ragged=False, groups=()):
    name = f"{kind}{', ragged' if ragged else ''}: {listed(shape)}"
    return Row(name, functools.partial(build, kind, shape, ragged), groups)


def build_machine(shape, memory_shape, controller):
    batch, steps, features, size = shape
    rng = np.random.default_rng(0)
    x, cotangent = (rng.standard_normal((batch, steps, n), np.float32) for n in (features, size))

    def contender(implementation):
        options = {"memory_shape": memory_shape, "controller": controller, "rngs": nnx.Rngs(0)}
        model = layerkit.NTM(features, size, implementation=implementation, **options)
        structure, params = nnx.split(model)
        return timed(
            lambda params, x, _: nnx.merge(structure, params)(x)[0], (params, x, cotangent, None)
        )

    return contender(None), {"plain JAX": contender("xla")}


def machine_row(shape, memory_shape, controller):
    name = f"NTM, {controller}, {'x'.join(map(str, memory_shape))}: {listed(shape)}"
    return Row(name, functools.partial(build_machine, shape, memory_shape, controller), ("NTM",))


ROWS = [
    each
    for kind in ("LSTM", "GRU")
    for each in (
        *(row(kind, shape, groups=(kind,)) for shape in SHAPES),
        row(kind, ODD_SHAPE),
        row(kind, SHAPES[0], ragged=True),
    )
]
ROWS += [row("RNN", shape, groups=("RNN",)) for shape in RNN_SHAPES]
ROWS += [
    Row(f"vmap, {kind}: {listed(SHAPES[0])}", functools.partial(build_mapped, kind, SHAPES[0]))
    for kind in ("LSTM", "GRU", "RNN")
]
ROWS += [
    Row(
        f"inference, {kind}: {listed(shape)}",
        functools.partial(build_inference, kind, shape),
        ("LSTM and GRU in inference",),
    )
    for kind in ("LSTM", "GRU")
    for shape in INFERENCE_SHAPES
]
ROWS += [machine_row(*machine) for machine in MACHINES]
