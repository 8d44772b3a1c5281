"""The segmentation example's parts, on a small phantom. Running it shows its Dice."""

import chex
import numpy as np
import pytest
from flax import nnx

from examples import segment_tissue


@pytest.fixture
def phantom(monkeypatch):
    monkeypatch.setattr(segment_tissue, "PATCH", 8)
    monkeypatch.setattr(segment_tissue, "WIDTH", 4)
    labels = np.random.default_rng(0).integers(3, size=(12, 14, 13))
    return np.float32(labels), labels


def test_an_interrupted_run_resumes_to_the_same_weights(phantom, monkeypatch, tmp_path, capsys):
    whole = segment_tissue.train(*phantom, 103, tmp_path / "whole")
    draw_batch = segment_tissue.draw_batch

    def interrupted(t1, labels, sites, step):
        if step == 102:
            raise KeyboardInterrupt
        return draw_batch(t1, labels, sites, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(segment_tissue, "draw_batch", interrupted)
        segment_tissue.train(*phantom, 103, tmp_path / "parts")
    resumed = segment_tissue.train(*phantom, 103, tmp_path / "parts")
    assert "Resuming from step 100" in capsys.readouterr().out
    chex.assert_trees_all_equal(nnx.state(resumed), nnx.state(whole))


def test_the_thresholds_separate_clean_tissues(phantom):
    t1, labels = phantom
    found = np.digitize(t1, segment_tissue.best_thresholds(t1, labels))
    np.testing.assert_array_equal(found, labels)
