"""The seconds that `accelerate` adds to the tracing of ResNets of growing depth."""

import functools
import gc
import re
import time

import jax
import numpy as np
from flax import nnx

from benchmarks.bench_explain import resnet
from benchmarks.networks import steps
from benchmarks.networks.printing import Table

FULL, SMALL = [(3, 4, 6, 3), (3, 4, 23, 3), (3, 24, 36, 3)], [(1, 1, 1, 1)]
INPUT, WEIGHTS = (jax.ShapeDtypeStruct(each, np.float32) for each in [(1, 224, 224, 3), (1, 1000)])


def _seconds(model, training, *, around_model=steps.as_it_is, around_step=steps.as_it_is):
    step, *state = steps.step_function(model, training=training, around_model=around_model)
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    jax.jit(around_step(step)).trace(*state, INPUT, WEIGHTS)
    return time.perf_counter() - start


def print_table(options):
    table = Table()
    for depths in SMALL if options.small else FULL:
        layers = 3 * sum(depths) + 2
        for mode, training in {"forward": False, "with gradients": True}.items():
            row = f"Tracing ResNet-{layers}, {mode}"
            # JAX's own time for a gradient grows with the square of the depth, and would hide ours.
            if not re.search(options.pattern, row) or (training and layers > 50):
                continue
            model = nnx.eval_shape(functools.partial(resnet, depths))
            seconds = functools.partial(_seconds, model, training)
            # The accelerated forms go first, so that whatever a process pays once counts as theirs.
            times = {"Accelerated": seconds(around_model=steps.accelerated)}
            if options.whole_step:
                times["Whole step"] = seconds(around_step=steps.accelerated)
            stock = seconds()
            cells = {"Stock, s": f"{stock:.2f}"}
            for name, total in times.items():
                cells[f"{name} adds, s"] = f"{total - stock:.2f}"
                cells[f"{name} adds for each layer, ms"] = f"{1e3 * (total - stock) / layers:.1f}"
            table.print(row, cells)
