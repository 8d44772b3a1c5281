"""Strips the skull from a T1 scan with a pretrained PyTorch network, run by `from_torch`.

The networks and their preprocessing are deepbet's (Fisch et al. 2024, MIT licence), which ships
them as TorchScript. The default scan is the head that ships with PyDeface (MIT licence), an
average of real T1 scans. Only their data is used:

    pip install --no-deps deepbet==1.0.2 pydeface==2.1.0

The same job then runs in PyTorch, to compare the masks, the times and the memory.
"""

import argparse
import importlib.metadata
import multiprocessing
import resource
import sys
import time
import timeit
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import nibabel
import numpy as np
import psutil
import torch
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from scipy import ndimage
from tqdm import tqdm

# One network finds the brain in a coarse copy of the scan. The other outlines it in a fine crop.
COARSE, FINE = 128, 256
MARGIN = 0.1

Network = Callable[[np.ndarray], np.ndarray]


class Outcome(NamedTuple):
    mask: np.ndarray
    # Of the fine network: its first call, with any conversion and compilation, and a later one.
    first_seconds: float
    seconds: float
    network_bytes: int
    # With the libraries themselves. layerkit's process holds both JAX and PyTorch.
    process_bytes: int


def packaged(package: str, path: str) -> str:
    return str(importlib.metadata.distribution(package).locate_file(path))


def in_layerkit(script: torch.nn.Module, example: np.ndarray) -> Network:
    # Imported here, so that JAX does not count towards PyTorch's memory.
    from layerkit.interop import from_torch

    model = from_torch(script, example)
    return lambda x: np.asarray(model(x))


def in_pytorch(script: torch.nn.Module, example: np.ndarray) -> Network:
    return torch.inference_mode()(lambda x: script(torch.from_numpy(x)).numpy())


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


def extract(t1: np.ndarray, convert: Callable[..., Network]) -> Outcome:
    """`t1`'s axes point right, forward and up."""
    finder, outliner = (
        torch.jit.load(packaged("deepbet", f"data/models/{name}.pt"), "cpu").eval()
        for name in ("bbox_model", "model")
    )
    coarse = resampled(t1, (COARSE,) * 3)
    low, high = map(float, np.quantile(coarse, [0.005, 0.995]))
    if low == high:
        raise ValueError("it is blank")
    x = as_input(coarse, low, high)
    box = box_around(largest_part(convert(finder, x)(x)[0, 1] > 0.5), t1.shape)

    x = as_input(resampled(t1[box], (FINE,) * 3), low, high)
    start = time.perf_counter()
    network = convert(outliner, x)
    brain = network(x)[0, 1] > 0.5
    first_seconds = time.perf_counter() - start
    seconds = min(timeit.repeat(lambda: network(x), number=1, repeat=2))

    mask = np.zeros(t1.shape, bool)
    mask[box] = ndimage.binary_fill_holes(largest_part(resampled(brain, t1[box].shape)))
    unit = 1 if sys.platform == "darwin" else 1024
    process_bytes = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Outcome(mask, first_seconds, seconds, peak_growth(lambda: network(x)), process_bytes)


def peak_growth(call: Callable[[], object]) -> int:
    """The most bytes that a call adds to the resident memory."""
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(call)
        while not wait([running], timeout=0.002).done:
            peak = max(peak, process.memory_info().rss)
    return max(peak, process.memory_info().rss) - before


def in_own_process(t1: np.ndarray, convert: Callable[..., Network]) -> Outcome:
    """So that each library's peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(extract, t1, convert).result()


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
    parser.add_argument("--scan", help="a T1 of a whole head, as NIfTI")
    parser.add_argument("--output", type=Path, default=Path("brain"), help="a folder")
    options = parser.parse_args()
    try:
        packaged("deepbet", "")
        path = options.scan or packaged("pydeface", "pydeface/data/mean_reg2mean.nii.gz")
        t1, scan = read_scan(path)
        libraries = tqdm([in_layerkit, in_pytorch], "Extracting", unit="library")
        ours, theirs = (in_own_process(t1, convert) for convert in libraries)
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is missing. Run: pip install --no-deps {error.name}")
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError) as error:
        parser.error(f"cannot use {path}: {error}.")

    options.output.mkdir(parents=True, exist_ok=True)
    nibabel.save(mask_image(ours.mask, scan), options.output / "mask.nii.gz")
    draw(t1, ours.mask, scan, options.output / "mask.png")
    for name, outcome in (("layerkit", ours), ("PyTorch", theirs)):
        print(
            f"{name}: the network takes {outcome.seconds:.2f} s and at most "
            f"{outcome.network_bytes / 1e6:.0f} MB. Its first call took "
            f"{outcome.first_seconds:.1f} s, and the whole process at most "
            f"{outcome.process_bytes / 1e6:.0f} MB"
        )
    dice = 2 * (ours.mask & theirs.mask).sum() / (ours.mask.sum() + theirs.mask.sum())
    print(f"Dice against PyTorch's mask: {dice:.6f}")
    print(f"Wrote mask.nii.gz and mask.png to {options.output}")


if __name__ == "__main__":
    main()
