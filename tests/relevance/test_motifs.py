"""Explanations of networks that have learnt to find a planted motif, one for each operation."""

import functools

import jax
import numpy as np
import pytest

from layerkit.relevance import explain
from tests.relevance import motifs, zoo
from tests.support import assert_close

pytestmark = pytest.mark.slow


@functools.cache
def explained(library, network, seed):
    """The explanation of "there is a motif" in 100 new sequences that have one, and where it is."""
    is_burst = network is motifs.Spectrogram
    x, mask = motifs.draw(np.random.default_rng(100), np.ones(100, bool), is_burst)
    model = library(network, seed)
    result = jax.jit(lambda x: explain(model, x, target=1))(x)
    return np.asarray(result.output), np.asarray(result.relevance).sum(-1), mask


def check_peak(library, network, seed):
    output, relevance, mask = explained(library, network, seed)
    assert np.mean(output.argmax(1) == 1) >= 0.95
    assert np.take_along_axis(mask, relevance.argmax(1)[:, None], 1).mean() >= 0.9


@pytest.mark.parametrize("library", [motifs.in_flax, motifs.in_equinox, motifs.in_torch])
@pytest.mark.parametrize("network", motifs.NETWORKS)
def test_the_peak_lies_at_the_motif_in_every_library(network, library):
    assert_close(explained(library, network, 0)[0], explained(motifs.in_flax, network, 0)[0], 1e-4)
    check_peak(library, network, 0)


REFUSED = {"sinkhorn_attention": "log-softmax", "noisy_or": "'reduce_prod'"}


# With the suite's quick compiler, the training of `deformable_sampling` ends in NaN.
@pytest.mark.optimized
@pytest.mark.parametrize("network", zoo.FURTHER)
def test_further_networks(network, request):
    if operation := REFUSED.get(network.__name__):
        with pytest.raises(ValueError, match=operation):
            explained(motifs.in_flax, network, 0)
        return
    if network.__name__ == "kolmogorov_arnold":
        reason = "a spline's knots absorb their share, as a bias does"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    check_peak(motifs.in_flax, network, 0)
