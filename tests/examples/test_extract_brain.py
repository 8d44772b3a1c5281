"""The brain extraction example: its files on a phantom, and the whole job on a real head."""

import importlib.metadata
import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest

from examples import extract_brain
from tests.support import ROOT


def test_the_mask_lies_on_the_scans_own_grid(tmp_path):
    voxels = np.random.default_rng(0).integers(100, size=(4, 5, 6, 1), dtype=np.int16)
    affine = np.array([[0, 0, -2e-3, 0], [1e-3, 0, 0, 0], [0, -1e-3, 0, 0], [0, 0, 0, 1]])
    stored = nibabel.Nifti1Image(voxels, affine)
    stored.set_qform(affine, "scanner")
    stored.header.set_xyzt_units("meter")
    nibabel.save(stored, tmp_path / "t1.nii")
    t1, scan = extract_brain.read_scan(tmp_path / "t1.nii")
    assert np.array_equal(t1, nibabel.as_closest_canonical(scan).get_fdata()[..., 0])

    nibabel.save(extract_brain.mask_image(t1 > 50, scan), tmp_path / "mask.nii")
    mask = nibabel.load(tmp_path / "mask.nii")
    assert np.array_equal(mask.get_fdata(), voxels[..., 0] > 50)
    for field in ("xyzt_units", "qform_code", "sform_code", "quatern_b", "srow_x"):
        assert np.array_equal(mask.header[field], scan.header[field])


@pytest.mark.parametrize(
    ("voxels", "message"),
    [(np.ones((3, 3, 3, 2)), "single 3D volume"), (np.ones((3, 3, 3), np.complex64), "the T1")],
)
def test_a_file_that_is_no_scan(voxels, message, tmp_path):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / "t1.nii")
    with pytest.raises(ValueError, match=message):
        extract_brain.read_scan(tmp_path / "t1.nii")


@pytest.mark.slow
def test_a_real_head(tmp_path):
    try:
        importlib.metadata.version("deepbet"), importlib.metadata.version("pydeface")
    except importlib.metadata.PackageNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")

    def masked(name, *options, **environment):
        script, folder = ROOT / "examples" / "extract_brain.py", tmp_path / name
        command = [sys.executable, script, "--output", folder, *options]
        subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | environment)
        return nibabel.load(folder / "mask.nii.gz")

    first, theirs = masked("first").get_fdata(), masked("pytorch", "--in-pytorch").get_fdata()
    assert 2 * (first * theirs).sum() / (first.sum() + theirs.sum()) >= 0.999
    (tmp_path / "torch.py").write_text("raise ImportError('torch is not installed')")
    mask = masked("later", PYTHONPATH=str(tmp_path))
    assert np.array_equal(mask.get_fdata(), first)
    litres = mask.get_fdata().sum() * np.prod(mask.header.get_zooms()) / 1e6
    assert 1.0 < litres < 2.2
    assert (tmp_path / "later" / "mask.png").read_bytes().startswith(b"\x89PNG")
