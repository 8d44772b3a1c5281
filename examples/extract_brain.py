"""Strips the skull from a T1 scan with pretrained PyTorch networks, and without PyTorch.

The first run converts the networks and saves them. Later runs need only those files.

The networks and their preprocessing are deepbet's (Fisch et al. 2024, MIT licence), which ships
them as TorchScript. The default scan is the head that ships with PyDeface (MIT licence), an
average of real T1 scans. Only their data is used:

    pip install --no-deps deepbet==1.0.2 pydeface==2.1.0
"""

import argparse
import functools
import importlib.metadata
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import nibabel
import numpy as np
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from scipy import ndimage

# One network finds the brain in a coarse copy of the scan. The other outlines it in a fine crop.
COARSE, FINE = 128, 256
MARGIN = 0.1


def packaged(package: str, path: str) -> str:
    return str(importlib.metadata.distribution(package).locate_file(path))


def original(name: str) -> Any:
    """Each library is imported only where it is used, since that takes seconds."""
    import torch

    return torch.jit.load(packaged("deepbet", f"data/models/{name}.pt"), "cpu").eval()


def in_layerkit(folder: Path, name: str, x: np.ndarray) -> np.ndarray:
    from layerkit.interop import from_torch, load, save

    path = folder / f"{name}.safetensors"
    if not path.exists():
        print(f"Converting {name} into {path}", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        save(from_torch(original(name), x), path)
    return np.asarray(load(path)(x))


def in_pytorch(name: str, x: np.ndarray) -> np.ndarray:
    import torch

    with torch.inference_mode():
        return original(name)(torch.from_numpy(x)).numpy()


def resampled(volume: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each new voxel takes the old one under its centre."""
    pairs = zip(volume.shape, shape, strict=True)
    return volume[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]


def as_input(volume: np.ndarray, low: float, high: float) -> np.ndarray:
    """Clipped, with the mean and the deviation that the networks were trained on."""
    x = np.clip(volume, low, high)
    return np.float32(0.449 + 0.226 * (x - x.mean()) / x.std())[None, None]


def largest_part(mask: np.ndarray) -> np.ndarray:
    labels, count = ndimage.label(mask, np.ones((3, 3, 3)))
    if not count:
        raise ValueError("the network finds no brain in it. Pass a T1 of a whole head")
    return labels == 1 + np.bincount(labels[mask] - 1).argmax()


def box_around(mask: np.ndarray, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The box around a coarse mask, with a margin, in a volume of `shape`."""
    (tight,) = ndimage.find_objects(mask.astype(np.uint8))
    box = []
    for span, coarse, size in zip(tight, mask.shape, shape, strict=True):
        margin = MARGIN * (span.stop - span.start)
        start, stop = (
            round(end * size / coarse) for end in (span.start - margin, span.stop + margin)
        )
        box.append(slice(max(start, 0), min(stop, size)))
    return tuple(box)


def extract(t1: np.ndarray, run: Callable[[str, np.ndarray], np.ndarray]) -> np.ndarray:
    """The mask. `t1`'s axes point right, forward and up, and `run` applies a network by name."""
    coarse = resampled(t1, (COARSE,) * 3)
    low, high = map(float, np.quantile(coarse, [0.005, 0.995]))
    if low == high:
        raise ValueError("it is blank")
    found = run("bbox_model", as_input(coarse, low, high))[0, 1] > 0.5
    box = box_around(largest_part(found), t1.shape)
    brain = run("model", as_input(resampled(t1[box], (FINE,) * 3), low, high))[0, 1] > 0.5
    mask = np.zeros(t1.shape, bool)
    mask[box] = ndimage.binary_fill_holes(largest_part(resampled(brain, t1[box].shape)))
    return mask


def read_scan(path: str) -> tuple[np.ndarray, SpatialImage]:
    """The voxels, with axes that point right, forward and up, and the image as it is stored."""
    image = nibabel.load(path)
    if not isinstance(image, SpatialImage) or image.get_data_dtype().kind not in "iuf":
        raise ValueError("it is no volume of intensities. Pass the T1 itself")
    if len(image.shape) < 3 or np.prod(image.shape[3:]) != 1:
        raise ValueError(f"it has shape {image.shape}. Pass a single 3D volume")
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        raise ValueError("its affine is singular or not finite. Repair its sform and qform")
    t1 = np.nan_to_num(
        image.get_fdata(dtype=np.float32).reshape(image.shape[:3]), posinf=0, neginf=0
    )
    return orientations.apply_orientation(t1, nibabel.io_orientation(image.affine)), image


def mask_image(mask: np.ndarray, scan: SpatialImage) -> nibabel.Nifti1Image:
    """On the scan's own grid, with its units, qform and sform."""
    upright, stored = orientations.axcodes2ornt("RAS"), nibabel.io_orientation(scan.affine)
    voxels = orientations.apply_orientation(mask, orientations.ornt_transform(upright, stored))
    image = nibabel.Nifti1Image(voxels.astype(np.uint8), scan.affine, scan.header, dtype=np.uint8)
    image.header["cal_min"], image.header["cal_max"] = 0, 1
    return image


def draw(t1: np.ndarray, mask: np.ndarray, scan: SpatialImage, path: Path) -> None:
    order = np.argsort(nibabel.io_orientation(scan.affine)[:, 0])
    spacing = nibabel.affines.voxel_sizes(scan.affine)[order]
    figure, panels = plt.subplots(1, 3, figsize=(9, 3.4), facecolor="black", layout="constrained")
    for axis, (panel, centre) in enumerate(zip(panels, ndimage.center_of_mass(mask), strict=True)):
        across, up = np.delete(spacing, axis)
        plane, outline = (volume.take(round(centre), axis).T for volume in (t1, mask))
        panel.imshow(plane, "gray", origin="lower", aspect=up / across, vmax=np.quantile(t1, 0.995))
        panel.contour(outline, [0.5], colors="orangered", linewidths=1)
        panel.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--scan", help="a T1 of a whole head, as NIfTI")
    add("--output", type=Path, default=Path("brain"), help="a folder for the mask")
    add("--networks", type=Path, default=Path("brain/networks"), help="a folder for the networks")
    add("--in-pytorch", action="store_true", help="run the original networks, to compare")
    options = parser.parse_args()
    run = in_pytorch if options.in_pytorch else functools.partial(in_layerkit, options.networks)
    try:
        path = options.scan or packaged("pydeface", "pydeface/data/mean_reg2mean.nii.gz")
        t1, scan = read_scan(path)
        mask = extract(t1, run)
    except ModuleNotFoundError as error:
        alone = "" if error.name == "torch" else " --no-deps"
        parser.error(f"{error.name} is missing. Run: pip install{alone} {error.name}")
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError) as error:
        parser.error(f"cannot find the brain in {path}: {error}")

    options.output.mkdir(parents=True, exist_ok=True)
    nibabel.save(mask_image(mask, scan), options.output / "mask.nii.gz")
    draw(t1, mask, scan, options.output / "mask.png")
    print(f"Wrote mask.nii.gz and mask.png to {options.output}")


if __name__ == "__main__":
    main()
