"""An accelerated Keras model is compared with a second model that was made in the same way."""

import copy
import os
import zipfile

import jax
import numpy as np
import pytest

from layerkit import accelerate
from layerkit.acceleration import report
from tests.acceleration.compare import count, lowered, replaced
from tests.support import assert_close, normal

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
layers, ops = keras.layers, keras.ops

X, Y = normal((4, 8, 3), (4, 2))
TOKENS = np.array([[3, 1, 0, 0], [2, 0, 0, 0]])


@pytest.fixture(autouse=True)
def _as_keras_needs():
    with jax.numpy_rank_promotion("allow"):
        yield


def stack():
    return [
        layers.Conv1D(
            4,
            3,
            use_bias=False,
            kernel_constraint=keras.constraints.MaxNorm(0.5),
            kernel_regularizer="l2",
            activity_regularizer="l1",
        ),
        layers.BatchNormalization(momentum=0.5),
        layers.ReLU(),
        layers.Dropout(0.3),
        layers.GlobalAveragePooling1D(),
        layers.Dense(2),
    ]


def sequential():
    return keras.Sequential([keras.Input(X.shape[1:]), *stack()])


def functional():
    y = x = keras.Input(X.shape[1:])
    for layer in stack():
        y = layer(y)
    return keras.Model(x, y)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """It is not built until its first call."""

    def __init__(self, **options):
        super().__init__(**options)
        self.parts = stack()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        x += keras.random.normal(x.shape, seed=self.seeds) if training else 0
        for layer in self.parts:
            x = layer(x)
        self.add_loss(ops.mean(x**2))
        return x


def nested(wrap):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layers.Dense(2)(wrap(sequential())(x)))


def seeded(make, *args):
    keras.utils.set_random_seed(0)
    return make(*args)


def state(model):
    return [variable.value for variable in model.variables]


def training(model):
    keras.utils.set_random_seed(1)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    history = model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0).history
    losses = np.array([*history["loss"], model.evaluate(X, Y, verbose=0)])
    return losses, model.predict(X, verbose=0), state(model)


def convolutions_left(model):
    """How many of XLA's own convolutions are in the programs of `fit` and of `predict`."""
    groups = model.trainable_variables, model.non_trainable_variables
    groups += model.optimizer.variables, model.metrics_variables
    values = tuple([variable.value for variable in group] for group in groups)
    programs = (
        lowered(lambda values: model.train_function(values, iter([(X, Y)])), values),
        lowered(lambda values: model.predict_function(values, iter([X])), values[:2]),
    )
    return sum(count("convolution", text) for text in programs)


@pytest.mark.parametrize(
    "make", [sequential, pytest.param(functional, marks=pytest.mark.slow), Subclassed]
)
def test_fit_evaluate_predict_and_save(make, tmp_path):
    expected = training(seeded(make))
    original = seeded(make)
    model = accelerate(original)
    assert isinstance(model, type(original))
    assert_close(training(model), expected)
    assert all(a is b for a, b in zip(model.variables, original.variables, strict=True))
    assert not convolutions_left(model)

    configs = []
    for each in (original, model):
        each.save(tmp_path / "model.keras")
        with zipfile.ZipFile(tmp_path / "model.keras") as archive:
            assert not any(b"layerkit" in archive.read(name) for name in archive.namelist())
            configs.append(archive.read("config.json"))
    assert configs[0] == configs[1]
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(original)
    assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_a_model_inside_another(tmp_path):
    model = seeded(nested, accelerate)
    assert_close(training(model), training(seeded(nested, lambda inner: inner)))
    assert not convolutions_left(model)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))


class OwnStep(keras.Model):
    """Its step passes `call` by."""

    def __init__(self):
        super().__init__()
        self.body = keras.Sequential([keras.Input(X.shape[1:]), layers.Conv1D(2, 8)])

    def call(self, x):
        return self.body(x)[:, 0]

    def train_step(self, state, data):
        def loss(weights):
            return ops.mean(
                (self.body.stateless_call(weights, [], data[0])[0][:, 0] - data[1]) ** 2
            )

        value, gradients = jax.value_and_grad(loss)(state[0])
        weights, slots = self.optimizer.stateless_apply(state[2], gradients, state[0])
        return {"loss": value}, (weights, state[1], slots, state[3])


def test_a_train_step_of_its_own():
    model = accelerate(seeded(OwnStep))
    assert_close(training(model), training(seeded(OwnStep)))
    assert not convolutions_left(model)


def test_the_two_share_all_but_their_compiled_steps():
    original = keras.Sequential([keras.Input(X.shape[1:]), layers.Conv1D(2, 8), layers.Flatten()])
    model = accelerate(original)
    original.compile("sgd", "mse")
    for each in (original, model):
        each.train_on_batch(X, Y)
        each.make_predict_function()
    assert convolutions_left(original)
    assert not convolutions_left(model)
    original.compile("sgd", "mae")
    expected = np.abs(original(X) - Y).mean()
    assert model.train_on_batch(X, Y) == pytest.approx(expected)
    model.trainable = False
    assert not original.trainable_variables
    assert not count("convolution", lowered(copy.deepcopy(model), X))


def test_a_call_updates_statistics_seeds_and_losses():
    model, twin = accelerate(seeded(sequential)), seeded(sequential)
    for _ in range(2):
        assert_close(*((m(X, training=True), m.losses, state(m)) for m in (model, twin)))
    before = state(model)
    assert len(report(model, X, training=True)) > 2
    assert all(a is b for a, b in zip(state(model), before, strict=True))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_masks_go_in_and_come_out():
    def outputs(wrap):
        embed = wrap(keras.Sequential([layers.Embedding(4, 3, mask_zero=True), layers.Dense(3)]))
        mean = keras.Sequential([layers.Dense(3), layers.GlobalAveragePooling1D()])
        embedded = embed(TOKENS)
        return wrap(mean)(embedded), embedded._keras_mask, jax.jit(lambda t: mean(embed(t)))(TOKENS)

    ours = seeded(outputs, accelerate)
    assert_close(ours, seeded(outputs, lambda model: model))
    np.testing.assert_array_equal(ours[1], TOKENS > 0)


class Unusual(layers.Conv1D):
    def __call__(self, x):
        return 2 * super().__call__(x)

    def call(self, x):
        self.kernel.assign(ops.clip(self.kernel, -0.1, 0.1))
        self.features = super().call(x)
        return self.features + 1


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_casts_a_constraint_an_attribute_and_an_overridden_call(policy):
    def results(wrap):
        layer = wrap(Unusual(2, 3, dtype=policy))
        return layer(np.int32(4 * X) * 1.0), layer.features, layer.kernel.value

    ours, expected = seeded(results, accelerate), seeded(results, lambda layer: layer)
    assert [each.dtype for each in ours] == [each.dtype for each in expected]
    assert_close(ours, expected, 2e-5 if policy == "float32" else 2e-3)


class BuiltLate(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = layers.Conv1D(2, 3), layers.BatchNormalization()

    def build(self, _):
        pass

    def call(self, x):
        return self.encode(x)

    def encode(self, x):
        return self.norm(self.conv(x), training=True)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.encode])
def test_variables_that_a_call_makes(part):
    def results(wrap):
        model = BuiltLate()
        model.conv.kernel_initializer = keras.initializers.RandomNormal(seed=0)
        return [wrap(part(model))(X) for _ in range(2)], state(model)

    assert_close(results(accelerate), results(lambda function: function))


def test_run_eagerly_shows_a_call_its_values():
    class Branching(keras.Model):
        def call(self, x):
            return x if x.sum() > 0 else -x

    model = accelerate(Branching())
    model.compile(run_eagerly=True)
    assert_close(model.predict_on_batch(-np.abs(X)), np.abs(X))


def test_stateless_call():
    model = seeded(sequential)
    args = [
        [v.value for v in each]
        for each in (model.trainable_variables, model.non_trainable_variables)
    ]
    expected = model.stateless_call(*args, X, training=True, return_losses=True)
    for function in (accelerate(model.stateless_call), accelerate(model).stateless_call):

        def call(*args, function=function):
            return function(*args, training=True, return_losses=True)

        assert_close(jax.jit(call)(*args, X), expected)
        assert not count("convolution", lowered(call, *args, X))
        assert "convolution" in replaced(call, *args, X)
