"""Trains a 3D network to spot lesions in brain MRI, and shows what it looked at.

The lesions are synthetic: small dark blobs, planted in the deep white matter of half of the
patches, so that the right explanation is known. This is no diagnostic tool.

The scan is the MNI152 T1 template that ships with nilearn (Fonov et al. 2009; copyright Louis
Collins, McConnell Brain Imaging Centre, Montreal Neurological Institute, McGill University), or
your own T1 with --scan.
"""

import argparse
import zlib
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import nibabel
import nibabel.processing
import numpy as np
import optax
from flax import nnx
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nilearn import datasets
from scipy import ndimage
from tqdm import trange

import layerkit
from layerkit.relevance import explain, pointing_game
from layerkit.relevance.plots import plot_slices

PATCH = 24
# A lesion's centre stays this far from the faces of its patch.
MARGIN = 4
TOLERANCE = 2
# By NIfTI's code for the unit of length: metres and microns. Any other is taken as millimetres.
MILLIMETRES = {1: 1e3, 3: 1e-3}


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def block(inputs: int, outputs: int) -> list:
            conv = layerkit.Conv3D(inputs, outputs, 3, use_bias=False, rngs=rngs)
            # The default momentum of 0.99 would lag in so short a run.
            return [conv, layerkit.BatchNorm(outputs, momentum=0.9, rngs=rngs), nnx.relu]

        pool = layerkit.MaxPool3D(2)
        self.features = nnx.Sequential(*block(1, 8), pool, *block(8, 16), pool, *block(16, 32))
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.features(x).max(axis=(1, 2, 3)))


class Patches(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    # Where each patch starts in the scan.
    corners: np.ndarray
    # Where in each patch its lesion is, or would have been.
    centres: np.ndarray


def load_template() -> tuple[np.ndarray, np.ndarray]:
    """Returns the T1, with white matter near 1, and a mask of the white matter."""
    t1 = datasets.load_mni152_template().get_fdata(dtype=np.float32)
    white = datasets.load_mni152_wm_template().get_fdata() > 0.9
    return t1 / np.median(t1[white]), white


def read_volume(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a file's one volume, and its affine in millimetres."""
    image = nibabel.load(path)
    if not isinstance(image, SpatialImage):
        raise ValueError(f"it is a {type(image).__name__}, not a volume. Pass the T1 itself")
    if image.get_data_dtype().kind not in "iuf":
        raise ValueError("its voxels are RGB or complex. Pass a scan with one intensity for each")
    if len(image.shape) < 3 or np.prod(image.shape[3:]) != 1:
        raise ValueError(f"it has shape {image.shape}. Pass a single 3D volume")
    # In float32, as NIfTI stores it, so that 0.001 m becomes exactly 1 mm.
    affine = image.affine.astype(np.float32)
    if isinstance(image.header, nibabel.Nifti1Header):
        affine[:3] *= MILLIMETRES.get(image.header["xyzt_units"] % 8, 1.0)
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3], rtol=1e-5) < 3:
        raise ValueError(
            "its affine is singular or not finite. Repair the header's sform and qform"
        )
    return image.get_fdata(dtype=np.float32).reshape(image.shape[:3]), affine


def load_scan(path: str) -> tuple[np.ndarray, np.ndarray]:
    """As `load_template`, for a T1 in any orientation, voxel size and intensity range."""
    t1, affine = read_volume(path)
    known = np.isfinite(t1)
    if not known.any() or np.ptp(t1[known]) == 0:
        raise ValueError("it is blank")
    extent = nibabel.affines.voxel_sizes(affine) * t1.shape
    if extent.min() < PATCH or extent.max() > 1000:
        spans = " × ".join(f"{length:.4g}" for length in extent)
        raise ValueError(f"it spans {spans} mm, as no head does. Check the header's units")
    t1 = np.where(known, t1 - np.percentile(t1[known], 1), 0)
    # 1 mm voxels, with axes that point right, forward and up, as the template's.
    image = nibabel.as_closest_canonical(nibabel.Nifti1Image(t1, affine))
    t1 = nibabel.processing.resample_to_output(image, 1.0, order=1).get_fdata(dtype=np.float32)

    # White matter is the brightest tissue well inside the head, away from the fat of the scalp.
    smooth = ndimage.gaussian_filter(t1, 1.0)
    head = ndimage.binary_closing(np.pad(smooth > smooth.mean(), 8), iterations=8)
    depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(head))[8:-8, 8:-8, 8:-8]
    inner = depth > 0.3 * depth.max()
    level = np.percentile(smooth[inner], 80)
    return t1 / level, inner & (np.abs(smooth / level - 1) < 0.08)


def lesion_sites(white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Voxels deep in the white matter, at the front and at the back.

    A brain is nearly symmetric from left to right, so that split would test on training data.
    No patch around a site at the front overlaps one at the back.
    """
    sites = np.argwhere(ndimage.binary_erosion(white, iterations=3))
    reach = PATCH - MARGIN
    sites = sites[np.all((sites >= reach) & (sites < np.array(white.shape) - reach), axis=1)]
    middle = np.median(sites[:, 1]) if len(sites) else 0
    front, back = sites[sites[:, 1] >= middle + reach], sites[sites[:, 1] <= middle - reach]
    if min(len(front), len(back)) < 100:
        raise ValueError("it shows too little deep white matter. Pass a T1 of a whole adult brain")
    return front, back


def region(corner: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(at, at + PATCH) for at in corner)


def draw_patches(
    t1: np.ndarray, sites: np.ndarray, count: int, rng: np.random.Generator
) -> Patches:
    """Cuts patches around random sites, and plants a lesion in every other one."""
    labels = np.arange(count) % 2
    centres = rng.integers(MARGIN, PATCH - MARGIN, (count, 3))
    corners = sites[rng.integers(len(sites), size=count)] - centres
    x = np.stack([t1[region(corner)] for corner in corners])
    grid = np.moveaxis(np.indices((PATCH,) * 3), 0, -1)
    for index in np.flatnonzero(labels):
        radius, contrast = rng.uniform(1.2, 2.0), rng.uniform(0.4, 0.6)
        squared_distance = np.sum((grid - centres[index]) ** 2, axis=-1)
        x[index] *= 1 - contrast * np.exp(-squared_distance / (2 * radius**2))
    # Relevance is a share of input × weight. Uncentred, the darker a voxel, the less it could get.
    x -= x.mean(axis=(1, 2, 3), keepdims=True)
    return Patches(x[..., None], labels, corners, centres)


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, x: jax.Array, labels: jax.Array):
    def loss_of(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def predict_and_explain(model: Network, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    explanation = explain(model, x, target=1)
    return explanation.output.argmax(axis=-1), explanation.relevance


def hit_rate(scores: np.ndarray, centres: np.ndarray) -> float:
    """How often the highest score lies within TOLERANCE voxels of the lesion's centre."""
    marks = np.zeros(scores.shape[:4], bool)
    marks[np.arange(len(marks)), *centres.T] = True
    return pointing_game(scores, marks, tolerance=TOLERANCE).mean().item()


def draw(t1: np.ndarray, patches: Patches, relevance: np.ndarray, path: str) -> None:
    """Three orthogonal slices through the first lesion: in the brain, and under its relevance."""
    first = np.argmax(patches.labels)
    patch, corner, centre = patches.x[first, ..., 0], patches.corners[first], patches.centres[first]
    brain = t1.copy()
    brain[region(corner)] = patch + (brain[region(corner)] - patch).min()

    figure, (above, below) = plt.subplots(2, 3, figsize=(9.5, 6), layout="constrained")
    plot_slices(relevance[first], patch, center=centre, limit=relevance[first].max(), axes=below)
    for axis, view in enumerate(["Sagittal", "Coronal", "Axial"]):
        plane = brain.take(corner[axis] + centre[axis], axis).T
        above[axis].imshow(plane, cmap="gray", vmin=0, vmax=1.15, origin="lower")
        outline = np.delete(corner, axis) - 0.5, PATCH, PATCH
        above[axis].add_patch(plt.Rectangle(*outline, fill=False, color="C1"))
        above[axis].set(title=view, xticks=[], yticks=[])
        below[axis].set_title("Relevance in the patch")
    figure.suptitle("A test patch with a synthetic lesion, and what the network looked at")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", metavar="FILE", help="a T1-weighted NIfTI file")
    # The template needs 300. One person's scan has sharper, darker folds, which take longer.
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", metavar="FILE", default="brain_mri.png")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}. Pass 1 or more")

    try:
        t1, white = load_scan(options.scan) if options.scan else load_template()
        front, back = lesion_sites(white)
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError) as error:
        parser.error(f"cannot use {options.scan}: {error}")
    print("The lesions are synthetic. Training on the front of the brain, testing on the back.")

    rng = np.random.default_rng(options.seed)
    model = Network(nnx.Rngs(options.seed))
    optimizer = nnx.Optimizer(
        model,
        optax.adam(optax.cosine_decay_schedule(3e-3, options.steps, alpha=0.1)),
        wrt=nnx.Param,
    )
    for _ in (progress := trange(options.steps, desc="Training")):
        batch = draw_patches(t1, front, 16, rng)
        # The back of the brain runs in other directions than the front, so turn the patches.
        x = np.flip(batch.x, 1 + np.flatnonzero(rng.random(3) < 0.5))
        loss = train_step(
            model, optimizer, x.transpose(0, *1 + rng.permutation(3), 4), batch.labels
        )
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    model.eval()
    test = draw_patches(t1, back, 600, rng)
    results = [predict_and_explain(model, part) for part in np.split(test.x, 20)]
    predictions, relevance = map(np.concatenate, zip(*results, strict=True))
    ill = test.labels == 1
    print(f"Test accuracy on {len(ill)} patches: {np.mean(predictions == test.labels):.1%}")
    print(f"Within {TOLERANCE} voxels of the lesion, in the {ill.sum()} that have one:")
    print(f"  the peak of the relevance: {hit_rate(relevance[ill], test.centres[ill]):.1%}")
    print(f"  the darkest voxel:         {hit_rate(-test.x[ill], test.centres[ill]):.1%}")

    draw(t1, test, relevance, options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
