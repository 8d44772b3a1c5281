"""Draws small programs of layers, near misses, views and values that are used twice.

They are written in plain JAX, and know nothing of how `accelerate` works.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

MOST_ENTRIES = 3000


class Tensor(NamedTuple):
    """`axes` are the batch, the spatial axes and the channels."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def space(self):
        return self.axes[1:-1]

    def along(self, axes, entries, others):
        given = dict(zip(axes, entries, strict=True))
        return tuple(given.get(axis, others) for axis in range(len(self.shape)))

    def only(self, *axes):
        """The shape of an array that varies along these axes alone."""
        return self.along(axes, [self.shape[axis] for axis in axes], 1)


@dataclasses.dataclass
class Step:
    """`run(x, other, *weights)`. `other` is an earlier value of `x`'s shape, or `x` itself.

    Attributes:
      layers: what the report must list as replaced.
      rounds: whether a replacement may round its result differently.
      axes: the result's, if they are not the input's.
    """

    text: str
    run: Callable = dataclasses.field(repr=False)
    weights: tuple = ()
    layers: tuple = ()
    rounds: bool = False
    axes: tuple | None = None
    sources: tuple = ()


def one_of(draw, options):
    name = draw(st.sampled_from(list(options)))
    return name, options[name]


def for_each(draw, axes, low, high):
    return tuple(draw(st.integers(low, high)) for _ in axes)


def convolution(draw, x, plain=False):
    inputs, outputs = x.shape[x.axes[-1]], draw(st.sampled_from([4, 2, 3]))
    form = "plain" if plain else draw(st.sampled_from(["plain", "strided", "spread", "grouped"]))
    groups = inputs if form == "grouped" else 1
    window, ones = for_each(draw, x.space, 1, 3), (1,) * len(x.space)
    strides = for_each(draw, x.space, 1, 2) if form == "strided" else ones
    spread = for_each(draw, x.space, 1, 2) if form == "spread" else ones
    shape, order = (*window, inputs // groups, outputs if groups == 1 else groups), len(window)
    spec = (x.axes[0], x.axes[-1], *x.space)
    numbers = lax.ConvDimensionNumbers(spec, (order + 1, order, *range(order)), spec)
    has_bias = draw(st.booleans())

    def run(x, _, kernel, bias):
        padding = [(n // 2, (n - 1) // 2) for n in window]
        kernel /= math.sqrt(math.prod(shape[:-1]))
        y = lax.conv_general_dilated(x, kernel, strides, padding, spread, None, numbers, groups)
        return y + bias if has_bias else y

    kind = "transposed convolution" if max(spread) > 1 else "convolution"
    # With its channels before its batch, it is the very equation that JAX writes for a gradient.
    kind = "kernel gradient" if spec[0] > spec[1] else kind
    text = f"{form} convolution {window} {strides} {spread}, bias {has_bias}"
    return Step(text, run, (shape, x.along(x.axes[-1:], shape[-1:], 1)), (kind,), True)


def pool(draw, x):
    window = tuple(min(n, 2 + draw(st.booleans())) for n in (x.shape[a] for a in x.space))
    strides, padding = for_each(draw, x.space, 1, 2), draw(st.sampled_from(["VALID", "SAME"]))
    geometry = x.along(x.space, window, 1), x.along(x.space, strides, 1), padding
    name, (start, operation) = one_of(
        draw,
        {
            "max pool": (-np.inf, lax.max),
            "average pool": (0.0, lax.add),
            "min pool": (np.inf, lax.min),
        },
    )
    layers = (name,) if name != "min pool" and max(window) > 1 else ()
    return Step(
        f"{name} {geometry}",
        lambda x, _: lax.reduce_window(x, start, operation, *geometry),
        layers=layers,
        rounds=name == "average pool",
    )


def resize(draw, x):
    method = draw(st.sampled_from(["linear", "nearest", "cubic"]))
    axis = draw(st.sampled_from(x.space))
    size = draw(st.sampled_from([2 * x.shape[axis], x.shape[axis] + 3]))
    shape = tuple(size if a == axis else n for a, n in enumerate(x.shape))
    is_layer = {"linear": x.shape[axis] > 1, "nearest": size % x.shape[axis] == 0, "cubic": False}
    return Step(
        f"{method} resize to {shape}",
        lambda x, _: jax.image.resize(x, shape, method),
        layers=(f"{method} resize",) * is_layer[method],
        rounds=method != "nearest",
    )


def _mean(x, axes):
    return x.mean(axes, keepdims=True)


def _with_shared_sum(x, axes):
    total = x.sum(axes, keepdims=True)
    centred = x - total / math.prod(x.shape[axis] for axis in axes)
    return centred * lax.rsqrt(_mean(centred**2, axes) + 0.1) + total / 1000


NORMS = {
    "two passes": lambda x, a: (x - _mean(x, a)) * lax.rsqrt(x.var(a, keepdims=True) + 0.1),
    "one pass": lambda x, a: (
        (x - (m := _mean(x, a))) / jnp.sqrt(jnp.maximum(_mean(x * x, a) - m * m, 0) + 0.1)
    ),
}
NEAR_NORMS = {
    "root mean square": lambda x, a: x * lax.rsqrt(_mean(x**2, a) + 0.1),
    "frozen mean": lambda x, a: (
        (d := x - lax.stop_gradient(_mean(x, a))) * (_mean(d * d, a) + 0.1) ** -0.5
    ),
    "fourth powers": lambda x, a: (d := x - _mean(x, a)) / jnp.sqrt(_mean(d**4, a) + 0.1),
    "another centre": lambda x, a: (
        (_mean(x, a) - x) * lax.rsqrt(_mean((x - jnp.flip(x, a[0])) ** 2, a) + 0.1)
    ),
    "shared sum": _with_shared_sum,
}


def norm(draw, x, plain=False):
    kinds = {"batch": x.axes[:-1], "instance": x.space}
    kind, axes = one_of(draw, kinds if plain else kinds | {"layer": x.axes[-1:], "group": (2,)})
    name, function = one_of(draw, NORMS if plain else NORMS | NEAR_NORMS)
    order = (x.axes[0], x.axes[-1], *x.space)

    def run(x, _, scale, shift):
        if kind != "group":
            return function(x, axes) * scale + shift
        y = x.transpose(order)
        groups = y.reshape(len(y), math.gcd(2, y.shape[1]), -1)
        return function(groups, axes).reshape(y.shape).transpose(np.argsort(order)) * scale + shift

    return Step(f"{kind} norm, {name}", run, (x.only(x.axes[-1]),) * 2, rounds=True)


ARITHMETIC = {
    "+": lambda x, w: x + w,
    "-": lambda x, w: x - w,
    "from": lambda x, w: w - x,
    "*": lambda x, w: w * x,
    "/": lambda x, w: x / jnp.exp(w / 2),
    "/ root": lambda x, w: x * lax.rsqrt(w * w + 0.5),
    "broadcast *": lambda x, w: x * jnp.broadcast_to(w, x.shape),
    "number +": lambda x, w: x + 0.5,
}


def scaling(draw, x):
    names = draw(st.lists(st.sampled_from(list(ARITHMETIC)), min_size=1, max_size=4))
    varying = [x.axes[-1:], x.axes[-1:], (x.axes[0], x.axes[-1]), x.space[:1], ()]
    shapes = tuple(x.only(*draw(st.sampled_from(varying))) for _ in names)

    def run(x, _, *weights):
        for name, weight in zip(names, weights, strict=True):
            x = ARITHMETIC[name](x, weight)
        return x

    return Step(f"scaling {names}", run, shapes, rounds=True)


@jax.custom_vjp
def _reversed_gradient(x):
    return jnp.maximum(x, 0)


_reversed_gradient.defvjp(lambda x: (jnp.maximum(x, 0), None), lambda _, dy: (-dy,))

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "maximum": lambda x: jnp.maximum(x, 0),
    "leaky relu": jax.nn.leaky_relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu by tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}
NEAR_ACTIVATIONS = {
    "threshold": lambda x: jnp.maximum(x, 0.1),
    "mirrored": lambda x: jnp.where(x > 0, 0.2 * x, x),
    "quick gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "frozen gate": lambda x: x * lax.stop_gradient(jax.nn.sigmoid(x)),
    "reversed gradient": _reversed_gradient,
    # This makes ties and exact zeros for the layers after it.
    "rounding": lambda x: lax.stop_gradient(jnp.round(x)) + (x - lax.stop_gradient(x)),
}


def activation(draw, _, plain=False):
    name, function = one_of(draw, ACTIVATIONS if plain else ACTIVATIONS | NEAR_ACTIVATIONS)
    return Step(name, lambda x, _: function(x), rounds="lu" in name and "relu" not in name)


def transpose(draw, x):
    order = draw(st.permutations(range(len(x.shape))))
    places = tuple(np.argsort(order).tolist())
    shape = tuple(x.shape[axis] for axis in order)
    name, function = one_of(
        draw,
        {
            "transpose": lambda x: x.transpose(order),
            # JAX cannot differentiate such a broadcast.
            "permuting broadcast": lambda x: (
                x.transpose(order) + lax.broadcast_in_dim(lax.stop_gradient(x), shape, places)
            ),
            "permuting reshape": lambda x: lax.reshape(x, shape, order),
        },
    )
    # The axes may keep their roles, or take those of their new places.
    axes = draw(st.sampled_from([tuple(places[axis] for axis in x.axes), x.axes]))
    return Step(f"{name} {order}", lambda x, _: function(x), axes=axes)


def view(draw, x):
    axis, shape = draw(st.sampled_from(x.axes)), tuple(draw(st.permutations(x.shape)))
    pads = x.along([axis], [(1, 0)], (0, 0))

    def shuffle(x):
        cut = (*x.shape[:axis], math.gcd(2, x.shape[axis]), -1, *x.shape[axis + 1 :])
        return x.reshape(cut).swapaxes(axis, axis + 1).reshape(x.shape)

    name, function = one_of(
        draw,
        {
            f"reshape to {shape}": lambda x: x.reshape(shape),
            "flatten and back": lambda x: jnp.sin(x.reshape(len(x), -1)).reshape(x.shape),
            "shuffle": shuffle,
            "flip": lambda x: jnp.flip(x, axis),
            "slice": lambda x: lax.slice_in_dim(x, 0, None, 2, axis),
            "pad": lambda x: jnp.pad(x, pads),
            "repeat": lambda x: x.repeat(2, axis),
            "running sum": lambda x: x.cumsum(axis) / 2,
            "running maximum": lambda x: lax.cummax(x, axis),
            "mean": lambda x: _mean(x, axis),
            "broadcast maximum": lambda x: jnp.broadcast_to(x.max(axis, keepdims=True), x.shape),
            "softmax": lambda x: jax.nn.softmax(x, axis),
        },
    )
    rounds = name in ("running sum", "mean", "softmax")
    return Step(f"{name}, axis {axis}", lambda x, _: function(x), rounds=rounds)


def join(draw, x):
    axis = draw(st.sampled_from([x.axes[-1], x.axes[-1], x.space[0]]))
    name, function = one_of(
        draw,
        {
            "sum": lambda x, other: x + other,
            "concatenation": lambda x, other: jnp.concatenate([x, other], axis),
            "difference": lambda x, other: other / 2 - x,
            "gate": lambda x, other: x * jax.nn.sigmoid(_mean(other, axis)),
            "choice": lambda x, other: jnp.where(other > 0.25, x, other),
            "sum with a constant": lambda x, other: x + jnp.full(x.shape, 2.0),
        },
    )
    return Step(f"{name}, axis {axis}", function, rounds=name == "gate")


def block(draw, x):
    """The layers of real networks in their usual order. Its norm must be replaced."""
    first = convolution(draw, x, plain=True)
    y = _result(first, x)
    rest = [draw_step(draw, y, plain=True) for draw_step in (norm, activation, convolution)]
    if first.layers == ("convolution",) and math.prod(y.shape[axis] for axis in y.space) >= 16:
        rest[0].layers = "norm statistics", "norm scaling"
    return [first, *rest]


def _in_a_loop(run):
    return lambda x, *rest: lax.map(lambda x: run(x, *rest), x[None])[0]


def _in_a_branch(run):
    return lambda *args: lax.cond(args[0].sum() < np.inf, run, lambda *a: 2 * run(*a), *args)


WRAPPERS = {"jit": jax.jit, "checkpoint": jax.checkpoint, "map": _in_a_loop, "cond": _in_a_branch}
STEPS = convolution, block, norm, activation, pool, transpose, join, view, scaling, resize


def _result(step, x):
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (x.shape, x.shape, *step.weights)]
    return Tensor(jax.eval_shape(step.run, *types).shape, step.axes or x.axes)


@dataclasses.dataclass
class Program:
    shape: tuple[int, ...]
    steps: list[Step]
    # Which values it returns. The input is value 0, and each step adds one.
    outputs: list[int]

    @property
    def layers(self):
        layers = collections.Counter(layer for step in self.steps for layer in step.layers)
        # A norm is fused with the activation after it, unless something else reads it too.
        for index, step in enumerate(self.steps, 1):
            readers = sum(index in each.sources for each in self.steps) + (index in self.outputs)
            layers["fused"] += "norm scaling" in step.layers and readers == 1
        # Resizes in a row may be joined into one.
        for name in ("linear resize", "nearest resize"):
            layers[name] = min(layers[name], 1)
        return layers

    def arguments(self):
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        return normal(self.shape), [list(map(normal, step.weights)) for step in self.steps]

    def function(self, disturb=lambda y, index: y):
        """`disturb` may change the result of each step that rounds."""

        def function(x, weights):
            values = [x]
            for index, (step, own) in enumerate(zip(self.steps, weights, strict=True)):
                y = step.run(*(values[source] for source in step.sources), *own)
                values.append(disturb(y, index) if step.rounds else y)
            return [values[index] for index in self.outputs]

        return function


@st.composite
def programs(draw, most_steps):
    space = draw(st.sampled_from([(4, 6), (18,), (2, 4, 4), (4, 4), (5, 3)]))
    ends = draw(st.sampled_from([2, 1])), draw(st.sampled_from([4, 2, 1]))
    axes = tuple(range(len(space) + 2))
    last, first = (
        Tensor((ends[0], *space, ends[1]), axes),
        Tensor((*ends, *space), (0, *axes[2:], 1)),
    )
    tensors, steps = [draw(st.sampled_from([last, first]))], []

    def add(step, source, joins):
        x = tensors[source]
        alike = [index for index, tensor in enumerate(tensors) if tensor.shape == x.shape]
        step.sources = source, draw(st.sampled_from(alike)) if joins else source
        tensors.append(_result(step, x))
        steps.append(step)

    # Most of what can go wrong lies downstream of a replaced layer.
    kinds = st.lists(st.sampled_from(STEPS), min_size=2, max_size=most_steps)
    for kind in [draw(st.sampled_from([convolution, block, pool])), *draw(kinds)]:
        source = max(len(steps) - draw(st.sampled_from([0, 0, 0, 0, 1, 2])), 0)
        if math.prod(tensors[source].shape) > MOST_ENTRIES:
            continue
        drawn = kind(draw, tensors[source])
        if kind is not block and (name := draw(st.sampled_from([None] * 12 + list(WRAPPERS)))):
            drawn.text, drawn.run = f"{drawn.text}, in {name}", WRAPPERS[name](drawn.run)
        for step in drawn if kind is block else [drawn]:
            add(step, source, kind is join)
            source = len(steps)
    unread = set(range(1, len(tensors))) - {step.sources[0] for step in steps}
    twice = draw(st.sets(st.integers(0, len(steps)), max_size=1))
    return Program(tensors[0].shape, steps, sorted(unread | twice))
