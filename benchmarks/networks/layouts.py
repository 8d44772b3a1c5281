"""A channels-first U-Net in Equinox beside its channels-last twin in Flax, both accelerated."""

import gc
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.networks import kits, steps
from benchmarks.networks.catalogue import Size
from benchmarks.networks.printing import Table, milliseconds
from benchmarks.networks.results import Results, check_agreement
from benchmarks.timing import Contender, jitted, take_turns
from benchmarks.torch_peer import normal
from layerkit.interop import load_torch

FULL, SMALL = Size((2, 1, 48, 48, 48), 16), Size((2, 1, 8, 8, 8), 8)
LEVELS, GROUPS, CLASSES = 3, 4, 3
TWIN = "Flax"
# An Equinox model takes one sample, so `accelerate` can go on either side of `vmap`.
FORMS = {
    "accelerate(vmap)": lambda model: steps.accelerated(jax.vmap(model)),
    "vmap(accelerate)": lambda model: jax.vmap(steps.accelerated(model)),
}


class EquinoxKit:
    def __init__(self):
        self.rngs = nnx.Rngs(0)

    def conv(self, inputs, outputs, size):
        return eqx.nn.Conv3d(inputs, outputs, size, padding=size // 2, key=self.rngs())

    def up_conv(self, inputs, outputs):
        return eqx.nn.ConvTranspose3d(inputs, outputs, 2, 2, key=self.rngs())

    def group_norm(self, features, groups):
        return eqx.nn.GroupNorm(groups, features, kits.EPSILON)

    def max_pool(self, size, stride):
        return eqx.nn.MaxPool3d(size, stride)


def _layers(kit, channels, width):
    def block(inputs, outputs):
        pairs = (inputs, outputs), (outputs, outputs)
        return [[kit.conv(*pair, 3), kit.group_norm(outputs, GROUPS)] for pair in pairs]

    widths = [width << level for level in range(LEVELS)]
    return {
        "down": list(map(block, [channels, *widths], widths)),
        "pool": kit.max_pool(2, 2),
        "up": [kit.up_conv(2 * each, each) for each in widths[-2::-1]],
        "merge": [block(2 * each, each) for each in widths[-2::-1]],
        "head": kit.conv(width, CLASSES, 1),
    }


def _forward(layers, x, channel_axis):
    def apply(block, x):
        for conv, norm in block:
            x = jax.nn.relu(norm(conv(x)))
        return x

    skips = []
    for block in layers["down"][:-1]:
        skips.append(apply(block, x))
        x = layers["pool"](skips[-1])
    x = apply(layers["down"][-1], x)
    for up, block in zip(layers["up"], layers["merge"], strict=True):
        x = apply(block, jnp.concatenate([up(x), skips.pop()], channel_axis))
    return layers["head"](x)


class EquinoxUNet(eqx.Module):
    parts: dict

    def __call__(self, x):
        return _forward(self.parts, x, channel_axis=0)


class FlaxUNet(nnx.Module):
    def __init__(self, channels, width):
        self.parts = nnx.data(_layers(kits.Stock(3), channels, width))

    def __call__(self, x):
        return _forward(self.parts, x, channel_axis=-1)


def _state_dict(model):
    """Equinox has PyTorch's layouts, but for biases and a transposed convolution's kernel."""
    state = {}
    for path, array in jax.tree.leaves_with_path(eqx.filter(model, eqx.is_array)):
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        if key.endswith("bias"):
            state[key] = np.ravel(array)
        elif key.startswith("parts.up"):
            state[key] = np.flip(np.swapaxes(np.asarray(array), 0, 1), (2, 3, 4))
        else:
            state[key] = np.asarray(array)
    return state


def _contender(model, form, x, weights):
    parameters, static = eqx.partition(model, eqx.is_array)

    def infer(parameters, x):
        return form(eqx.combine(parameters, static))(x)

    def loss(parameters, x, weights):
        output = infer(parameters, x)
        return (output * weights).sum(), output

    if weights is None:
        return Contender(jitted(infer, parameters, x).run, Results)
    step = jitted(jax.value_and_grad(loss, has_aux=True), parameters, x, weights)
    return Contender(step.run, lambda value: Results(value[0][1], _state_dict(value[1])))


def _measure(row, training, options):
    shape, width = SMALL if options.small else FULL
    x, weights = normal(shape, (shape[0], CLASSES, *shape[2:]))
    weights = weights if training else None
    model = EquinoxUNet(_layers(EquinoxKit(), shape[1], width))
    twin = nnx.eval_shape(lambda: FlaxUNet(shape[1], width))
    load_torch(twin, _state_dict(model))

    contenders = {TWIN: steps.contender(twin, x, weights, around_model=steps.accelerated)}
    contenders |= {name: _contender(model, form, x, weights) for name, form in FORMS.items()}
    check_agreement(row, contenders)
    return take_turns(contenders, {}, rounds=options.rounds)[0]


def print_table(options):
    table = Table()
    for mode in steps.MODES:
        row = f"Equinox U-Net, {mode}"
        if re.search(options.pattern, row):
            times = _measure(row, mode == "training", options)
            gc.collect()
            cells = {f"{name}, ms": milliseconds(seconds) for name, seconds in times.items()}
            ratios = {f"{name} / {TWIN}": f"{times[name] / times[TWIN]:.2f}" for name in FORMS}
            table.print(row, cells | ratios)
