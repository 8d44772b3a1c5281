"""Every module through Orbax, and the stored checkpoints that each release must open.

A stored checkpoint holds a module's variables with its outputs, so a new gate order fails as a new
name does. Never write one again. For a new module, `python -m tests.test_checkpoints` adds its own.
"""

import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx

import layerkit
from layerkit import linen
from tests.support import assert_close, normal

STORED = pathlib.Path(__file__).parent / "data" / "checkpoints"
VOLUME, SEQUENCE = (
    np.sin(np.arange(72.0)).reshape(1, 2, 3, 3, 4),
    np.cos(np.arange(24.0)).reshape(2, 3, 4),
)
STACKED = {"num_layers": 2, "bidirectional": True, "learn_initial_state": True}

# The arguments that follow the number of input features. Each option that adds a variable is on.
MODULES = {
    "Conv3D": ((2, (1, 2, 3)), {"feature_group_count": 2}),
    "ConvTranspose3D": ((2, (1, 2, 3), 2), {"feature_group_count": 2}),
    "ConvTranspose3D-transpose_kernel": ((2, (1, 2, 3), 2), {"transpose_kernel": True}),
    "BatchNorm": ((), {"use_running_average": True}),
    "GroupNorm": ((2,), {}),
    "InstanceNorm": ((), {}),
    "RNN": ((2,), STACKED),
    "LSTM": ((2,), {**STACKED, "peepholes": True, "dropout_rate": 0.5, "deterministic": True}),
    "GRU": ((2,), STACKED),
    "NTM": ((2,), {"memory_shape": (4, 2), "read_heads": 2}),
    "NTM-gru": ((2,), {"memory_shape": (4, 2), "controller": "gru"}),
    "NTM-dense": ((2,), {"memory_shape": (4, 2), "controller": "dense"}),
    "LRP": ((), {}),
}
WITHOUT_VARIABLES = {"MaxPool3D", "AvgPool3D"}


def build(case, flavour):
    """The shapes of a module's variables, and its output as a function of them."""
    name, (args, options) = case.split("-")[0], MODULES[case]
    x = np.float32(SEQUENCE if name in ("RNN", "LSTM", "GRU", "NTM") else VOLUME)
    if flavour == "linen":
        module = linen.LRP(nn.Dense(2)) if name == "LRP" else getattr(linen, name)(*args, **options)
        shapes = jax.eval_shape(module.init, jax.random.key(0), x)
        return shapes, lambda variables: jax.tree.leaves(module.apply(variables, x))[0]

    def create():
        if name == "LRP":
            return layerkit.LRP(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
        return getattr(layerkit, name)(4, *args, **options, rngs=nnx.Rngs(0))

    graph, shapes = nnx.split(nnx.eval_shape(create))
    return shapes, lambda state: jax.tree.leaves(nnx.merge(graph, state)(x))[0]


def filled(shapes):
    leaves, tree = jax.tree.flatten(shapes)

    def fill(seed, leaf):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(seed)
        return jnp.asarray((0.5 + 0.2 * normal(leaf.shape, seed=seed)).astype(leaf.dtype))

    return jax.tree.unflatten(tree, [fill(*each) for each in enumerate(leaves)])


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, like):
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    target = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=here), like)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def test_every_module_is_listed():
    names = {case.split("-")[0] for case in MODULES} | WITHOUT_VARIABLES
    assert names == set(layerkit.__all__) - {"accelerate", "freeze"} == set(linen.__all__)


@pytest.mark.parametrize("flavour", ["nnx", "linen"])
@pytest.mark.parametrize("case", MODULES)
def test_stored_checkpoint_opens_and_saves_again(case, flavour, tmp_path):
    shapes, run = build(case, flavour)
    run = jax.jit(run)
    like = {"variables": shapes, "output": run.eval_shape(shapes)}
    stored = restore(STORED / f"{case}-{flavour}", like)
    assert_close(run(stored["variables"]), stored["output"])
    save(tmp_path / "again", stored)
    chex.assert_trees_all_equal(restore(tmp_path / "again", like), stored)


@pytest.mark.parametrize("name", sorted(WITHOUT_VARIABLES))
def test_pools_add_nothing_to_a_checkpoint(name):
    assert not nnx.state(getattr(layerkit, name)(2))
    assert not getattr(linen, name)(2).init(jax.random.key(0), VOLUME)


def test_a_renamed_variable_would_fail():
    shapes, run = build("Conv3D", "linen")
    renamed = {"params": {"weight": shapes["params"]["kernel"], "bias": shapes["params"]["bias"]}}
    with pytest.raises(ValueError, match="weight"):
        restore(
            STORED / "Conv3D-linen", {"variables": renamed, "output": jax.eval_shape(run, shapes)}
        )


if __name__ == "__main__":
    for case in MODULES:
        for flavour in ("nnx", "linen"):
            if not (path := STORED / f"{case}-{flavour}").exists():
                shapes, run = build(case, flavour)
                variables = filled(shapes)
                save(path, {"variables": variables, "output": jax.jit(run)(variables)})
                # Orbax notes the absolute path here.
                (path / "commit_success.txt").write_text("")
