"""The cache of programs drops the least recently used, and with them JAX's traces."""

import itertools

import jax
import numpy as np

from layerkit._core import recent


def test_it_keeps_the_most_recently_used(monkeypatch):
    monkeypatch.setattr(recent, "MOST_KEPT", 2)
    monkeypatch.setattr(recent, "_dropped", itertools.count(1))
    programs, made = recent.Recent(), itertools.count(1)
    assert [programs.get(key, made.__next__) for key in "abacab"] == [1, 2, 1, 3, 1, 4]


def test_jax_forgets_the_shapes_of_dropped_programs(monkeypatch):
    monkeypatch.setattr(recent, "MOST_KEPT", 2)
    monkeypatch.setattr(recent, "_dropped", itertools.count(1))
    programs, traced = recent.Recent(), []
    layer = jax.jit(lambda x: traced.append(len(x)) or x)
    for size in (1, 2, 3, 1, 4, 5):
        programs.get(size, lambda size=size: layer.eval_shape(np.ones(size)))
    layer.eval_shape(np.ones(2))
    assert traced == [1, 2, 3, 4, 5, 2]
