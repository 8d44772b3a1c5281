"""A frozen model gives what the model gave when it was frozen, and prepares nothing twice."""

import dataclasses
import functools
import gc
import os
import pickle
import subprocess
import sys
import threading

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from flax import nnx

from layerkit import LSTM, accelerate, freeze
from layerkit.conv3d import conv3d, conv_transpose3d, sliding_window
from layerkit.interop import from_torch
from tests.core.hlo import kernel_calls
from tests.support import assert_close, normal

X, KERNEL = normal((2, 6, 9, 10, 4), (3, 3, 3, 4, 4))
WEIGHTS = {"kernel": jnp.asarray(KERNEL)}


def network():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(4, 20, (3, 3, 3), rngs=rngs),
        nnx.BatchNorm(20, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Conv(20, 3, (1, 1, 1), rngs=rngs),
    )
    model.layers[1].mean[...] += 0.3
    model.eval()
    return model


def compiled(frozen, *arrays):
    frozen(*arrays)
    program = frozen._programs.items()[-1][1]
    return program.run.lower(program.constants, list(arrays)).compile().as_text()


def test_a_call_is_its_convolutions_alone():
    model = network()
    frozen = freeze(model)
    assert_close(frozen(X), model(X))
    text = compiled(frozen, X)
    assert kernel_calls(text) == ["conv", "conv"]
    assert "fusion(" not in text


def test_a_pytorch_model_is_not_turned_round_in_a_call():
    net = torch.nn.Sequential(torch.nn.Conv3d(6, 128, 3), torch.nn.BatchNorm3d(128)).eval()
    frozen = freeze(from_torch(net, X))
    assert_close(frozen(X), net(torch.tensor(X)).detach().numpy())
    assert kernel_calls(compiled(frozen, X)) == ["conv"]


def test_training_donating_and_switching_mode_do_not_reach_it():
    model = network()
    expected, frozen = model(X), freeze(accelerate(model))
    for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)):
        leaf.delete()
    model.train()
    model.layers.pop()
    assert_close(frozen(X), expected)


def of_a_global(x):
    return conv3d(x, WEIGHTS["kernel"])


@dataclasses.dataclass
class Trainer:
    weights: dict
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def predict(self, x):
        return conv3d(x, self.weights["kernel"])


def with_a_rule(weights):
    function = jax.custom_vjp(lambda x: conv3d(x, weights["kernel"]))
    function.defvjp(lambda x: (function(x), None), lambda _, dy: (dy,))
    return function


HOLDERS = {
    "a closure": lambda w: lambda x: conv3d(x, w["kernel"]),
    "a default": lambda w: lambda x, w=w: conv3d(x, w["kernel"]),
    "a partial": lambda w: functools.partial(lambda w, x: conv3d(x, w["kernel"]), w),
    "a global": lambda _: lambda x: of_a_global(x),
    "a method": lambda w: Trainer(w).predict,
    "a jit": lambda w: jax.jit(lambda x: conv3d(x, w["kernel"])),
    "a custom derivative": with_a_rule,
    "a function in a module": lambda w: nnx.Sequential(lambda x: conv3d(x, w["kernel"])),
    "an accelerated function": lambda w: accelerate(lambda x: conv3d(x, w["kernel"])),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_it_keeps_the_weights_that_a_function_refers_to(name, monkeypatch):
    monkeypatch.setitem(WEIGHTS, "kernel", KERNEL.copy())
    frozen = freeze(HOLDERS[name](WEIGHTS))
    WEIGHTS["kernel"] *= 0
    assert_close(frozen(X), conv3d(X, KERNEL))


def test_it_keeps_a_weight_that_is_a_number():
    weights = {"a": 2.0, "b": np.float32(3)}
    frozen = freeze(lambda x: x * weights["a"] + weights["b"])
    weights.update(a=0.0, b=np.float32(0))
    assert frozen(np.ones(1)) == 5


class Scaled:
    factor = np.ones(1)

    def __call__(self, x):
        return self.convolve(x) * self.factor[0]

    def convolve(self, x):
        return of_a_global(x)


@pytest.mark.parametrize("changed", ["attribute", "global"])
def test_a_weight_in_a_class_is_kept_for_old_shapes_and_refused_for_new_ones(changed, monkeypatch):
    frozen = freeze(Scaled())
    expected = frozen(X)
    if changed == "attribute":
        monkeypatch.setattr(Scaled, "factor", np.zeros(1))
    else:
        monkeypatch.setitem(WEIGHTS, "kernel", 0 * KERNEL)
    assert_close(frozen(X), expected)
    with pytest.raises(ValueError, match="Freeze the model again"):
        frozen(X[:1])


def test_a_static_argument_that_changes_gets_a_new_program():
    class Settings:
        table = None

    settings, frozen = Settings(), freeze(lambda x, settings, s: x * settings.table[1000] / s)
    settings.table = np.ones(2000)
    for entry, divisor in [(1, 2.0), (5, 2.0), (1, 0.0), (1, -0.0)]:
        settings.table[1000] = entry
        assert frozen(np.ones(()), settings, divisor) == jnp.float32(entry) / divisor


def test_a_weight_that_is_returned_is_the_callers_own():
    weight = np.ones(2, np.float32)
    frozen = freeze(lambda x: (x * weight, weight))
    frozen(weight)[1][:] = 5
    assert_close(frozen(weight), (weight, weight))


def test_it_needs_no_torch():
    code = "import layerkit, numpy; assert layerkit.freeze(lambda x: 2 * x)(numpy.ones(())) == 2"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_haiku():
    network = hk.without_apply_rng(hk.transform(lambda x: hk.Conv3D(5, 3)(x)))
    apply = functools.partial(network.apply, network.init(jax.random.key(0), X))
    assert_close(freeze(apply)(X), apply(X))


def test_linen_and_equinox():
    layer = nn.Conv(5, (3, 3, 3))
    apply = functools.partial(layer.apply, layer.init(jax.random.key(0), X))
    assert_close(freeze(apply)(X), apply(X))
    module = eqx.nn.Conv3d(6, 5, 3, key=jax.random.key(0))
    assert_close(freeze(module)(X[0]), module(X[0]))


def test_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    layers = keras.layers.Conv3D(5, 3), keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    expected, frozen = model(X), freeze(model)
    model.set_weights([0 * each + 1 for each in model.get_weights()])
    assert_close(frozen(X), expected)
    with pytest.raises(ValueError, match="changes its own state"):
        frozen(X, training=True)
    assert all(np.all(each == 1) for each in model.get_weights())
    layers[1].epsilon = 0.5
    with pytest.raises(ValueError, match="setting of a Keras layer"):
        frozen(X[:1])
    with pytest.raises(ValueError, match="no weights yet"):
        freeze(keras.layers.Dense(2))


def test_a_recurrent_layer_with_lengths():
    layer, x = LSTM(4, 5, rngs=nnx.Rngs(0)), X[:, 0, :, 0]
    for lengths in ([9, 3], [2, 8]):
        options = {"lengths": np.array(lengths)}
        assert_close(freeze(layer)(x, **options), layer(x, **options))


def test_it_traces_once_for_each_shape_and_static_value():
    traced = []

    def function(inputs, *, power):
        traced.append(power)
        return {"z": jnp.concatenate(list(inputs.values())) ** power, "a": "text"}

    frozen = freeze(function)
    for size, first, power in [(2, 1, 2), (2, 5, 2), (3, 1, 2), (2, 1, 3), (2, 7, 2)]:
        result = frozen({"b": np.full(size, first), "a": np.zeros(1, int)}, power=power)
        assert list(result.items())[1] == ("a", "text")
        assert result["z"].tolist() == [first**power] * size + [0]
    assert traced == [2, 2, 3]


def test_shapes_share_their_weights_and_old_programs_go(monkeypatch):
    monkeypatch.setattr("layerkit._core.recent.MOST_KEPT", 3)
    frozen = freeze(lambda x: conv3d(x, KERNEL, precision="highest"))
    for width in range(5, 10):
        frozen(X[:, :, :, :width])
    gc.collect()
    programs = [program for _, program in frozen._programs.items()]
    assert len(programs) == 3
    assert len({tuple(map(id, program.constants)) for program in programs}) == 1


@pytest.mark.parametrize("strides", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_packed_weights_serve_vmap_and_data_that_is_not_finite(strides, instruction_set):
    x, kernel = normal((5, 1, 8, 12, 12, 24), (3, 3, 3, 24, 24))
    x[1, 0, 4, 4, 4] = np.nan

    def function(x, **options):
        return conv_transpose3d(conv3d(x, kernel, **options), kernel, strides=strides, **options)

    expected = jax.vmap(functools.partial(function, implementation="xla"))(x)
    np.testing.assert_allclose(
        jax.vmap(freeze(function))(x), expected, atol=4e-5 * np.nanmax(expected)
    )


def test_a_mask_that_is_only_a_broadcast_is_not_stored():
    frozen = freeze(lambda x: x * jnp.tri(500) + jnp.broadcast_to(KERNEL.ravel()[:1], (500, 500)))
    assert_close(frozen(np.ones((500, 500))), np.tri(500) + KERNEL.flat[0])
    ((_, program),) = frozen._programs.items()
    assert sum(each.size for each in program.constants) < 1000


def test_effects_run_in_every_call():
    seen = []
    frozen = freeze(lambda x: (jax.debug.callback(lambda v: seen.append(int(v)), jnp.ones(())), x))
    frozen(X), frozen(X), jax.effects_barrier()
    assert seen == [1, 1]


def test_sliding_window_takes_it():
    model = network()
    assert_close(sliding_window(freeze(model), X[0], 5), sliding_window(model, X[0], 5))


def test_data_as_scans_are_stored():
    frozen = freeze(network())
    assert_close(frozen(X.astype(">f8")), frozen(X))


@pytest.mark.parametrize("switch", [{"deterministic": False}, {"use_running_average": False}])
def test_a_model_that_changes_its_state_is_refused(switch):
    model = network()
    model.set_attributes(**switch)
    for call in (lambda: freeze(model)(X), lambda: freeze(lambda m, x: m(x))(model, X)):
        with pytest.raises(ValueError, match=r"changes its own state.*model\.eval"):
            call()


def test_a_plain_object_that_changes_its_state_is_refused():
    trainer = Trainer({"total": jnp.zeros(())})

    def counting(x):
        trainer.weights["total"] += x.sum()
        return x

    with pytest.raises(ValueError, match="changes its own state"):
        freeze(counting)(X)
    assert trainer.weights["total"] == 0


def test_what_it_refuses():
    frozen = freeze(network())
    for transformed in (
        jax.grad(lambda x: frozen(x).sum()),
        jax.grad(jax.jit(lambda x: frozen(x).sum())),
    ):
        with pytest.raises(TypeError, match="no gradient"):
            transformed(X)
    with pytest.raises(TypeError, match="outside jit and grad"):
        jax.grad(lambda k: freeze(lambda x: conv3d(x, k))(X).sum())(KERNEL)
    with pytest.raises(TypeError, match="from_torch"):
        freeze(torch.nn.ReLU())
    with pytest.raises(TypeError, match="callable, got Array"):
        freeze(jnp.ones(3))
    with pytest.raises(TypeError, match="Store the model"):
        pickle.dumps(frozen)
