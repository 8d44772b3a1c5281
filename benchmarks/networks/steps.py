"""An NNX model's inference and training step: jitted, with its weights as arguments, or frozen."""

import functools

import jax
import numpy as np
from flax import nnx

import layerkit
from benchmarks.networks.results import Results
from benchmarks.timing import Contender, jitted
from layerkit.interop.saving import torch_state_dict

MODES = ("training", "inference")


def as_it_is(function):
    return function


def accelerated(function):
    return layerkit.accelerate(function)


def step_function(model, *, training, around_model=as_it_is):
    """The step, and its first two arguments. The others are `x` and the output's weights."""
    model = nnx.clone(model)
    model.train() if training else model.eval()
    graph, parameters, statistics = nnx.split(model, nnx.Param, ...)

    def infer(parameters, statistics, x, weights):
        return around_model(nnx.merge(graph, parameters, statistics))(x)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def train(parameters, statistics, x, weights):
        model = nnx.merge(graph, parameters, statistics, copy=True)
        output = around_model(model)(x)
        return (output * weights).sum(), (output, nnx.state(model, nnx.Not(nnx.Param)))

    return train if training else infer, parameters, statistics


def contender(model, x, weights, *, around_model=as_it_is, around_step=as_it_is, channel_axis=-1):
    """`x` and `weights` are channels-first, whatever the model's axis. No weights, no training."""
    training = weights is not None
    step, *state = step_function(model, training=training, around_model=around_model)
    inputs = jax.tree.map(lambda array: np.moveaxis(array, 1, channel_axis), (x, weights))

    def results(value):
        if not training:
            return Results(np.moveaxis(value, channel_axis, 1))
        (_, (output, statistics)), gradients = value
        holder = nnx.merge(nnx.graphdef(model), gradients, statistics)
        return Results(np.moveaxis(output, channel_axis, 1), torch_state_dict(holder))

    return Contender(jitted(around_step(step), *state, *inputs).run, results)


def frozen(model, x, *, channel_axis=-1):
    """Inference under `freeze`, called as a user would. `x` is channels-first."""
    model = nnx.clone(model)
    model.eval()
    call, x = layerkit.freeze(model), jax.device_put(np.moveaxis(x, 1, channel_axis))
    return Contender(
        lambda: jax.block_until_ready(call(x)), lambda y: Results(np.moveaxis(y, channel_axis, 1))
    )
