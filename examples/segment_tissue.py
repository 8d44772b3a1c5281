"""Segments grey and white matter in a noisy brain MRI with a 3D U-Net, and explains one region.

The scan is the MNI152 T1 template, and the labels are the tissue maps that ship with it in nilearn
(Fonov et al. 2009; copyright Louis Collins, McConnell Brain Imaging Centre, Montreal Neurological
Institute, McGill University). The network trains on the front half and is tested on the back.

    python examples/segment_tissue.py    # run it again to resume from the last checkpoint
"""

import argparse
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import nibabel
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from nilearn import datasets
from tqdm import trange

import layerkit
from layerkit.conv3d import sliding_window
from layerkit.relevance import explain
from layerkit.relevance.plots import plot_heatmap

TISSUES = {"grey matter": 1, "white matter": 2}
PATCH, BATCH, WIDTH = 32, 2, 16
# A ball in the white matter at the back, in millimetres of the template's space.
REGION_CENTRE, REGION_RADIUS = (24, -78, 14), 3


def block(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        layerkit.Conv3D(inputs, outputs, 3, stride, use_bias=False, rngs=rngs),
        layerkit.InstanceNorm(outputs, rngs=rngs),
        nnx.leaky_relu,
    )


class UNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def stage(inputs: int, outputs: int, stride: int = 1) -> nnx.Sequential:
            return nnx.Sequential(
                block(inputs, outputs, stride, rngs), block(outputs, outputs, 1, rngs)
            )

        self.top = stage(1, WIDTH)
        self.bottom = stage(WIDTH, 2 * WIDTH, stride=2)
        self.up = layerkit.ConvTranspose3D(2 * WIDTH, WIDTH, 2, strides=2, rngs=rngs)
        self.merge = stage(2 * WIDTH, WIDTH)
        self.head = layerkit.Conv3D(WIDTH, 1 + len(TISSUES), 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        skip = self.top(x)
        return self.head(self.merge(jnp.concatenate([skip, self.up(self.bottom(skip))], -1)))


def load_brain(noise: float) -> tuple[np.ndarray, np.ndarray, nibabel.Nifti1Image]:
    """The T1 from 0 to 1 with noise added, each voxel's likeliest tissue, and the T1's file."""
    image = datasets.load_mni152_template()
    grey = datasets.load_mni152_gm_template().get_fdata()
    white = datasets.load_mni152_wm_template().get_fdata()
    t1 = image.get_fdata() + np.random.default_rng(0).normal(0, noise, image.shape)
    return np.float32(t1), np.argmax([1 - grey - white, grey, white], axis=0), image


def save_like(volume: np.ndarray, scan: nibabel.Nifti1Image, path: Path) -> None:
    """Copies the scan's geometry alone: its data type and display range do not suit `volume`."""
    image = nibabel.Nifti1Image(volume, scan.affine)
    image.set_qform(scan.get_qform(), int(scan.header["qform_code"]))
    image.set_sform(scan.get_sform(), int(scan.header["sform_code"]))
    image.header.set_xyzt_units(*scan.header.get_xyzt_units())
    nibabel.save(image, path)


def box_around(centre: np.ndarray, shape: tuple[int, ...]) -> tuple[slice, ...]:
    corner = np.clip(centre - PATCH // 2, 0, np.subtract(shape, PATCH))
    return tuple(slice(at, at + PATCH) for at in corner)


def draw_batch(t1: np.ndarray, labels: np.ndarray, sites: np.ndarray, step: int):
    """A batch that depends on the step alone, so that a resumed run sees the same ones."""
    rng = np.random.default_rng(step)
    centres = rng.choice(sites, BATCH)
    # Instance norm stretches the noise in a patch of air to full contrast, so the network has to
    # see such patches too.
    centres[0] = rng.integers(t1.shape)
    boxes = [box_around(centre, t1.shape) for centre in centres]
    flipped = 1 + np.flatnonzero(rng.random(3) < 0.5)
    x, y = (np.flip([volume[box] for box in boxes], flipped) for volume in (t1, labels))
    return x[..., None], y


@nnx.jit
def train_step(model: UNet, optimizer: nnx.Optimizer, x: jax.Array, labels: jax.Array):
    def loss_of(model: UNet) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(t1: np.ndarray, labels: np.ndarray, steps: int, folder: Path) -> UNet:
    model, sites = UNet(nnx.Rngs(0)), np.argwhere(labels > 0)
    schedule = optax.cosine_decay_schedule(3e-3, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    both = nnx.Dict(model=model, optimizer=optimizer)
    keep = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder.resolve(), options=keep) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            print(f"Resuming from step {done}. To start anew, delete {folder}.")
            nnx.update(
                both, checkpoints.restore(done, args=ocp.args.StandardRestore(nnx.state(both)))
            )
        for step in (progress := trange(done + 1, steps + 1, desc="Training")):
            loss = train_step(model, optimizer, *draw_batch(t1, labels, sites, step))
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if step % 100 == 0 or step == steps:
                checkpoints.save(step, args=ocp.args.StandardSave(nnx.state(both)))
    return model


def best_thresholds(t1: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The two intensities that tell the three classes apart with the fewest errors."""
    edges = np.linspace(t1.min(), t1.max(), 200)
    below = [np.histogram(t1[labels == label], edges)[0].cumsum() for label in range(3)]
    return edges[[1 + np.argmax(dark - bright) for dark, bright in itertools.pairwise(below)]]


def dice(found: np.ndarray, truth: np.ndarray) -> float:
    return 2 * np.sum(found & truth) / (found.sum() + truth.sum())


def explain_region(model: UNet, t1: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Which voxels speak for white matter, and not grey, in the ball around `centre`."""
    box = box_around(centre, t1.shape)
    ball = np.linalg.norm(np.moveaxis(np.mgrid[box], 0, -1) - centre, axis=-1) <= REGION_RADIUS
    contrast = ball[None, ..., None] * np.float32([0, -1, 1])
    run = jax.jit(lambda m, x: explain(m, x, output_relevance=lambda y: y * contrast))
    relevance = np.zeros_like(t1)
    relevance[box] = run(model, t1[box][None, ..., None]).relevance[0, ..., 0]
    return relevance


def draw(t1, maps: dict[str, np.ndarray], relevance, centre, middle: int, path: Path) -> None:
    """An axial slice through the region, with the front of the head at the top."""
    figure, axes = plt.subplots(1, 5, figsize=(13, 3.4), layout="constrained")
    for ax, (title, volume) in zip(axes, ({"Scan": t1} | maps).items(), strict=False):
        ax.imshow(volume[..., centre[2]].T, cmap="gray", origin="lower", interpolation="none")
        ax.axhline(middle, color="C1", linestyle="--")
        ax.set(title=title, xticks=[], yticks=[])
    box = *box_around(centre, t1.shape)[:2], centre[2]
    axes[0].add_patch(plt.Rectangle((box[0].start, box[1].start), PATCH, PATCH, fc="none", ec="C1"))
    plot_heatmap(relevance[box].T[::-1], t1[box].T[::-1], ax=axes[4])
    axes[4].set_title("Relevance in the square")
    figure.suptitle("Trained above the dashed line, and tested below it")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--noise", type=float, default=0.1, help="its standard deviation")
    parser.add_argument("--output", type=Path, default=Path("segment_tissue"), help="a folder")
    options = parser.parse_args()
    if options.steps < 1 or options.noise < 0:
        parser.error("--steps must be 1 or more, and --noise 0 or more")

    t1, labels, scan = load_brain(options.noise)
    middle = t1.shape[1] // 2
    front, back = np.s_[:, middle:], np.s_[:, :middle]
    brain = t1[front][labels[front] > 0]
    t1 = (t1 - brain.mean()) / brain.std()
    checkpoints = options.output / "checkpoints" / f"noise_{options.noise}"
    model = train(t1[front], labels[front], options.steps, checkpoints)

    print("Segmenting the whole volume.")
    logits = sliding_window(model, t1[..., None], PATCH, overlap=0.25, batch_size=BATCH)
    found = {
        "Two thresholds": np.digitize(t1, np.sort(best_thresholds(t1[front], labels[front]))),
        "U-Net": np.argmax(logits, axis=-1),
    }
    for name, tissue in found.items():
        scores = [
            f"{t} {dice(tissue[back] == i, labels[back] == i):.3f}" for t, i in TISSUES.items()
        ]
        print(f"Dice on the back half, {name}: {', '.join(scores)}")

    to_voxels = np.linalg.inv(scan.affine)
    centre = np.rint(nibabel.affines.apply_affine(to_voxels, REGION_CENTRE)).astype(int)
    relevance = explain_region(model, t1, centre)
    for name, volume in {"tissue": np.uint8(found["U-Net"]), "relevance": relevance}.items():
        save_like(volume, scan, options.output / f"{name}.nii.gz")
    maps = {"Tissue maps": labels} | found
    draw(t1, maps, relevance, centre, middle, options.output / "segment_tissue.png")
    print(f"Wrote tissue.nii.gz, relevance.nii.gz and segment_tissue.png to {options.output}.")


if __name__ == "__main__":
    main()
