"""Data and comparisons that several test files share."""

import collections
import pathlib

import chex
import jax
import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[1]


class _Peer:
    """A module that is imported at first use, so that just the tests that need it can skip."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


torch, F = _Peer("torch"), _Peer("torch.nn.functional")


def reference_cases(name):
    """The cases of `tests/data/<name>.npz`, as pytest parameters that are dicts of arrays."""
    cases = collections.defaultdict(dict)
    with np.load(ROOT / "tests" / "data" / f"{name}.npz") as arrays:
        for key in arrays:
            case, field = key.split("/")
            cases[case][field] = arrays[key]
    return [pytest.param(fields, id=case) for case, fields in cases.items()]


def normal(*shapes, seed=0, dtype=np.float32):
    """One seeded standard normal array for each shape."""
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def assert_close(actual, expected, tolerance=2e-5):
    """Compares two trees, with each leaf's error taken relative to its largest expected entry."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    chex.assert_trees_all_equal_shapes(actual, expected)
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def output_and_gradients(function, inputs, cotangent):
    """`function(*inputs)` and the gradients of its product with `cotangent`, in one compilation."""

    def run(inputs, cotangent):
        output, pullback = jax.vjp(function, *inputs)
        return output, pullback(cotangent)

    return jax.jit(run)(inputs, cotangent)
