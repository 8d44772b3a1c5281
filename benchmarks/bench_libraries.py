"""Other libraries' recurrent layers under `accelerate`, beside themselves and PyTorch's."""

import functools
import os

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from flax import linen, nnx

from benchmarks import bench_recurrent as recurrent
from benchmarks.timing import Contender, Row
from layerkit import accelerate

SHAPES = [(1, 50, 32, 64), recurrent.ODD_SHAPE, *recurrent.SHAPES[:2]]
KEY = jax.random.key(0)


# Each returns the weights of a layer, and a function from those and `x` to all its outputs.
def in_nnx(kind, x, size):
    cell = {"LSTM": nnx.OptimizedLSTMCell, "GRU": nnx.GRUCell, "RNN": nnx.SimpleCell}[kind]
    layer = nnx.RNN(cell(x.shape[-1], size, rngs=nnx.Rngs(0)))
    structure, weights, rest = nnx.split(layer, nnx.Param, ...)
    return weights, lambda weights, x: nnx.merge(structure, weights, rest, copy=True)(x)


def in_linen(kind, x, size):
    layer = linen.RNN({"LSTM": linen.LSTMCell, "GRU": linen.GRUCell}[kind](size))
    return layer.init(KEY, x), layer.apply


def in_keras(kind, x, size):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layer = getattr(keras.layers, kind.replace("RNN", "SimpleRNN"))(size, return_sequences=True)
    layer.build(x.shape)
    weights, rest = (
        [v.value for v in each] for each in (layer.weights, layer.non_trainable_variables)
    )
    return weights, lambda weights, x: layer.stateless_call(weights, rest, x)[0]


def in_equinox(kind, x, size):
    def run(cell, x):
        def step(state, x):
            state = cell(x, state)
            return state, state[0] if kind == "LSTM" else state

        zeros = jnp.zeros(size)
        return jax.lax.scan(step, (zeros, zeros) if kind == "LSTM" else zeros, x)[1]

    return getattr(eqx.nn, f"{kind}Cell")(x.shape[-1], size, key=KEY), jax.vmap(run, (None, 0))


def in_haiku(kind, x, size):
    @hk.without_apply_rng
    @hk.transform
    def layer(x):
        core = getattr(hk, kind)(size)
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    return layer.init(KEY, x), layer.apply


def by_hand(kind, x, size):
    """An LSTM whose input product is made before the loop, and whose gates are in another order."""

    def layer(params, x):
        def step(state, sums):
            o, i, f, g = jnp.split(sums + state[1] @ params.hidden_kernel, 4, -1)
            c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (c, h), h

        sums, zeros = (
            x.swapaxes(0, 1) @ params.input_kernel + params.bias,
            jnp.zeros((len(x), size)),
        )
        return jax.lax.scan(step, (zeros, zeros), sums)[1].swapaxes(0, 1)

    return recurrent.random_problem(kind, *x.shape, size)[0], layer


LIBRARIES = {
    "NNX": (in_nnx, ["LSTM", "GRU", "RNN"]),
    "Linen": (in_linen, ["LSTM", "GRU"]),
    "Keras": (in_keras, ["LSTM", "GRU", "RNN"]),
    "Equinox": (in_equinox, ["LSTM", "GRU"]),
    "Haiku": (in_haiku, ["LSTM", "GRU"]),
    "by hand": (by_hand, ["LSTM"]),
}


def build(make, kind, shape):
    params, x, cotangent = recurrent.random_problem(kind, *shape)
    weights, layer = make(kind, x, shape[-1])

    def timed(function):
        return recurrent.timed(lambda w, x, _: function(w, x), (weights, x, cotangent, None))

    pytorch = Contender(recurrent.torch_peer(kind, params, x, cotangent, None).run, None)
    return timed(accelerate(layer)), {"as it was": timed(layer), "PyTorch": pytorch}


ROWS = [
    Row(
        f"accelerated, {name} {kind}: {recurrent.listed(shape)}",
        functools.partial(build, make, kind, shape),
        ("accelerated", f"accelerated {kind}"),
    )
    for name, (make, kinds) in LIBRARIES.items()
    for kind in kinds
    for shape in SHAPES
]
