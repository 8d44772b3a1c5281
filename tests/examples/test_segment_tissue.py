"""The segmentation example's parts, on a small phantom. Running it shows its Dice."""

import chex
import nibabel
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


def test_a_saved_volume_has_the_geometry_of_the_scan_and_its_own_values(tmp_path):
    qform = np.array([[0, -2e-3, 0, 0.1], [1e-3, 0, 0, -0.2], [0, 0, 3e-3, 0.3], [0, 0, 0, 1]])
    sform = qform + np.eye(4, k=1) * 1e-4
    scan = nibabel.Nifti1Image(np.zeros((3, 4, 5), np.uint8), sform)
    scan.set_qform(qform, "scanner")
    scan.set_sform(sform, "mni")
    scan.header.set_xyzt_units("meter", "sec")
    volume = np.random.default_rng(0).normal(size=scan.shape).astype(np.float32)

    segment_tissue.save_like(volume, scan, tmp_path / "saved.nii.gz")
    saved = nibabel.load(tmp_path / "saved.nii.gz")
    np.testing.assert_array_equal(saved.get_fdata(), volume)
    np.testing.assert_allclose(saved.get_qform(), qform, atol=1e-7)
    np.testing.assert_allclose(saved.get_sform(), sform, atol=1e-7)
    assert (saved.header["qform_code"], saved.header["sform_code"]) == (1, 4)
    assert saved.header.get_xyzt_units() == ("meter", "sec")
