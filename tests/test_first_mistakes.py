"""What a newcomer gets wrong gives the right answer, or an error that names the remedy."""

import jax
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit.conv3d import conv3d, sliding_window
from layerkit.relevance import explain, perturbation_curve
from tests.support import assert_close, normal

SCANS, SERIES = normal((2, 4, 4, 4, 1), (3, 5, 4))


def network(*head, training=False):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        layerkit.Conv3D(1, 8, 3, rngs=rngs), layerkit.BatchNorm(8, rngs=rngs), nnx.relu, *head
    )
    (model.train if training else model.eval)()
    return model


def classifier(training=False):
    return network(layerkit.MaxPool3D(2), lambda x: x.mean(axis=(1, 2, 3)), training=training)


def lstm(*args, **options):
    return layerkit.LSTM(4, 6, rngs=nnx.Rngs(0))(*args, **options)


REMEDIES = {
    "channels first": (r"moveaxis\(x, 1, -1\)", lambda: network()(np.moveaxis(SCANS, -1, 1))),
    "no channel axis": (r"x\[..., None\]", lambda: network()(SCANS[..., 0])),
    "PyTorch's kernel": (r"kernel.transpose", lambda: conv3d(SCANS, np.ones((8, 1, 3, 3, 3)))),
    "PyTorch's GroupNorm": (
        r"GroupNorm\(num_features, num_groups\)",
        lambda: layerkit.GroupNorm(2, 8, rngs=nnx.Rngs(0)),
    ),
    "time last": (r"swapaxes", lambda: lstm(SERIES.swapaxes(1, 2))),
    "a mask with time first": (r"\(5, 3\).*\(3, 5\)", lambda: lstm(SERIES, mask=np.ones((5, 3)))),
    "explain before eval": (r"eval\(\)", lambda: explain(classifier(training=True), SCANS)),
    "a curve before eval": (
        r"(?s)perturbation_curve.*eval\(\)",
        lambda: perturbation_curve(classifier(training=True), SCANS, SCANS),
    ),
    "patches before eval": (r"eval\(\)", lambda: sliding_window(network(training=True), SCANS, 4)),
}


@pytest.mark.parametrize("mistake", REMEDIES)
def test_the_error_names_the_remedy(mistake):
    remedy, call = REMEDIES[mistake]
    with pytest.raises(ValueError, match=remedy):
        call()


@pytest.mark.parametrize(
    "rngs", [0, jax.random.key(0), nnx.Rngs(dropout=0)], ids=["seed", "key", "stream"]
)
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("Conv3D", (1, 2, 3)), ("BatchNorm", (2,)), ("InstanceNorm", (2,)), ("GRU", (2, 3))],
)
def test_rngs_of_the_wrong_kind(name, sizes, rngs):
    with pytest.raises(TypeError, match=r"rngs=nnx.Rngs\(seed\)"):
        getattr(layerkit, name)(*sizes, rngs=rngs)


@pytest.mark.parametrize("dtype", [np.float64, np.int16, np.uint8])
def test_stored_types_are_explained_alike(dtype):
    scans = np.abs(50 * SCANS).round()
    run = jax.jit(explain)
    assert_close(
        run(classifier(), scans.astype(dtype)).relevance, run(classifier(), scans).relevance
    )


def test_an_empty_batch_is_explained():
    assert explain(classifier(), SCANS[:0]).relevance.shape == (0, *SCANS.shape[1:])


def test_a_nan_in_the_relevance_spoils_only_its_own_curve():
    relevance = SCANS.copy()
    relevance[0, 1, 1, 1] = np.nan
    curve = perturbation_curve(classifier(), SCANS, relevance, steps=2)
    assert np.isnan(curve[0]).all()
    assert_close(curve[1], perturbation_curve(classifier(), SCANS, SCANS, steps=2)[1])
