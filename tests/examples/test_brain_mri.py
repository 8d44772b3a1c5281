"""The demo's handling of scans as people hold them. `make demo` shows its accuracy."""

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, ornt_transform

from examples import brain_mri


@pytest.fixture(scope="module")
def head():
    """Dim tissue around bright white matter, off centre so that every axis has a direction."""
    radius = np.linalg.norm(np.moveaxis(np.indices((40, 44, 42)), 0, -1) - (18, 23, 22), axis=-1)
    return np.select([radius < 11, radius < 16], [100.0, 60.0], 0.0)


def load(folder, image):
    nibabel.save(image, folder / "scan.nii.gz")
    return brain_mri.load_scan(folder / "scan.nii.gz")


def nifti(data):
    return nibabel.Nifti1Image(data, np.eye(4))


STORED = {
    "another orientation": lambda data: nifti(data).as_reoriented(
        ornt_transform(axcodes2ornt("RAS"), axcodes2ornt("PIL"))
    ),
    "int16 with an offset": lambda data: nifti(np.int16(30 * data - 1024)),
    "tiny values": lambda data: nifti(data * 1e-7),
    "NaN outside": lambda data: nifti(np.where(np.indices(data.shape)[0] == 0, np.nan, data)),
    "a fourth axis": lambda data: nifti(data[..., None]),
}


@pytest.mark.parametrize("how", STORED)
def test_scans_load_alike(how, head, tmp_path):
    t1, white = load(tmp_path, STORED[how](head))
    np.testing.assert_allclose(t1, head / 100, atol=0.01)
    assert white.sum() > 1000
    np.testing.assert_array_equal(head[white], 100)


@pytest.mark.parametrize(
    ("shape", "message"), [((8, 8, 8, 5), "single 3D volume"), ((8, 8, 8), "blank")]
)
def test_unusable_scans_are_named(shape, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, nifti(np.ones(shape)))


def test_training_and_test_patches_never_overlap():
    front, back = brain_mri.lesion_sites(np.ones((50, 110, 50), bool))
    t1, rng = np.ones((50, 110, 50)), np.random.default_rng(0)
    training, test = (brain_mri.draw_patches(t1, sites, 300, rng) for sites in (front, back))
    assert test.corners[:, 1].max() + brain_mri.PATCH <= training.corners[:, 1].min()
    ill = test.labels == 1
    assert brain_mri.hit_rate(-test.x[ill], test.centres[ill]) == 1
    np.testing.assert_array_equal(test.x[~ill], 0)
