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


def nifti(data, spacing=(1, 1, 1), unit="unknown"):
    image = nibabel.Nifti1Image(data, None)
    image.header.set_sform(np.diag([*spacing, 1]))
    image.header.set_xyzt_units(unit, "sec")
    return image


STORED = {
    "another orientation": lambda data: nibabel.Nifti1Image(data, np.eye(4)).as_reoriented(
        ornt_transform(axcodes2ornt("RAS"), axcodes2ornt("PIL"))
    ),
    "int16 with an offset": lambda data: nifti(np.int16(30 * data - 1024)),
    "tiny values": lambda data: nifti(data * 1e-7),
    "NaN outside": lambda data: nifti(np.where(np.indices(data.shape)[0] == 0, np.nan, data)),
    "metres": lambda data: nifti(data, [1e-3] * 3, "meter"),
    "microns": lambda data: nifti(data, [1e3] * 3, "micron"),
    "a fourth axis": lambda data: nifti(data[..., None]),
}


@pytest.mark.parametrize("how", STORED)
def test_scans_load_alike(how, head, tmp_path):
    t1, white = load(tmp_path, STORED[how](head))
    np.testing.assert_allclose(t1, head / 100, atol=0.01)
    assert white.sum() > 1000
    np.testing.assert_array_equal(head[white], 100)


RGB = np.dtype([(colour, "u1") for colour in "RGB"])
UNUSABLE = {
    "single 3D volume": lambda _: nifti(np.ones((8, 8, 8, 5))),
    "blank": lambda _: nifti(np.ones((8, 8, 8))),
    "RGB": lambda data: nifti(np.zeros(data.shape, RGB)),
    "complex": lambda data: nifti(np.complex64(data)),
    "not a volume": lambda _: nibabel.GiftiImage(),
    "singular": lambda data: nifti(data, (1, 0, 1)),
    "not finite": lambda data: nifti(data, (1, np.nan, 1)),
    "spans 4e+04 ×": lambda data: nifti(data, unit="meter"),
    "spans 0.04 ×": lambda data: nifti(data, unit="micron"),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_unusable_scans_get_a_message(message, head, tmp_path, monkeypatch, capsys):
    image = UNUSABLE[message](head)
    monkeypatch.chdir(tmp_path)
    path = "scan.gii" if isinstance(image, nibabel.GiftiImage) else "scan.nii"
    nibabel.save(image, path)
    monkeypatch.setattr("sys.argv", ["brain_mri.py", "--scan", path])
    with pytest.raises(SystemExit):
        brain_mri.main()
    assert message in capsys.readouterr().err


def test_training_and_test_patches_never_overlap():
    front, back = brain_mri.lesion_sites(np.ones((50, 110, 50), bool))
    t1, rng = np.ones((50, 110, 50)), np.random.default_rng(0)
    training, test = (brain_mri.draw_patches(t1, sites, 300, rng) for sites in (front, back))
    assert test.corners[:, 1].max() + brain_mri.PATCH <= training.corners[:, 1].min()
    ill = test.labels == 1
    assert brain_mri.hit_rate(-test.x[ill], test.centres[ill]) == 1
    np.testing.assert_array_equal(test.x[~ill], 0)
