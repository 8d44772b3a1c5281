"""Random programs mean the same when they are accelerated, and their layers are replaced.

Only `accelerate`, its report and the program that JAX lowers are looked at.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from jax import lax

from layerkit import accelerate
from layerkit.acceleration import report
from tests.acceleration.compare import count, with_gradients
from tests.acceleration.programs import programs

# Relative to the largest entry: the error that is always allowed, and that of one step's rounding.
TOLERANCE, ROUNDING = 2e-5, 1e-6


def _two_of(tree):
    return jax.tree.map(lambda a: jnp.stack([a, jnp.flip(a)]), tree)


def scanned(function):
    def loop(x, weights):
        def step(x, weights):
            outputs = function(x, weights)
            return x + jnp.tanh(jax.tree.leaves(outputs)[0].mean()), outputs

        return lax.scan(step, x, _two_of(weights), length=2)

    return loop


TRANSFORMS = {
    "grad": with_gradients,
    "vmap": lambda f: lambda x, weights: jax.vmap(f, (0, None))(_two_of(x), weights),
    "vmap of weights": lambda f: lambda x, weights: jax.vmap(f)(*_two_of((x, weights))),
    "scan": scanned,
}
# Each lists its transformations from the inside out.
NESTINGS = [
    ("accelerate", "grad"),
    ("grad", "accelerate"),
    ("accelerate", "vmap", "grad"),
    ("accelerate", "scan", "grad"),
    ("accelerate",),
    ("vmap", "accelerate", "grad"),
    ("scan", "accelerate", "grad"),
    ("accelerate", "grad", "vmap of weights"),
    ("vmap of weights", "grad", "accelerate"),
    ("accelerate", "grad", "scan", "accelerate"),
    ("accelerate", "grad", "grad"),
]


def nest(function, nesting, in_place_of_accelerate):
    for name in nesting:
        function = TRANSFORMS.get(name, in_place_of_accelerate)(function)
    return function


def errors(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return np.array([np.abs(np.asarray(a) - np.asarray(b)).max() for a, b in pairs])


def effect_of_rounding(program, nesting, args, expected):
    """How far each result moves if the steps of the function itself round in other ways.

    That is far where a gradient cancels to zero, or where a value lies on the edge of a ReLU.
    """

    @jax.jit
    def disturbed(key, *args):
        def disturb(y, index):
            noise = jax.random.uniform(jax.random.fold_in(key, index), (2, *y.shape), minval=-1)
            largest = lax.stop_gradient(jnp.abs(y).max())
            return y + ROUNDING * (noise[0] * y + noise[1] * largest)

        return nest(program.function(disturb), nesting, lambda f: f)(*args)

    return np.max([errors(disturbed(jax.random.key(n), *args), expected) for n in range(8)], 0)


def check(program, nesting):
    function, args = program.function(), program.arguments()
    listed = (row.layer.partition(":")[0] for row in report(function, *args) if row.replaced)
    missing = program.layers - collections.Counter(listed)
    assert not missing, missing

    fast = jax.jit(nest(function, nesting, accelerate)).lower(*args)
    assert not count("convolution", fast.as_text())
    ours, expected = fast.compile()(*args), jax.jit(nest(function, nesting, lambda f: f))(*args)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, expected)
    # A few programs give NaN without `accelerate` too, and so have nothing to compare.
    assume(all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)))
    allowed = TOLERANCE * np.array([np.abs(leaf).max() for leaf in jax.tree.leaves(expected)])
    found = errors(ours, expected)
    assert np.isfinite(found).all()
    if (found > allowed).any():
        allowed += 4 * effect_of_rounding(program, nesting, args, expected)
    assert (found <= allowed).all(), (found, allowed)


@settings(max_examples=10)
@given(programs(most_steps=3), st.sampled_from(NESTINGS[:4]))
def test_a_few_programs(program, nesting):
    check(program, nesting)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(NESTINGS)), ids=map(", ".join, NESTINGS))
def test_many_programs(index):
    @seed(index)
    @settings(max_examples=20)
    @given(programs(most_steps=7))
    def check_each(program):
        check(program, NESTINGS[index])

    check_each()
    # Each compiled program holds memory mappings, of which a process may have only so many.
    jax.clear_caches()
