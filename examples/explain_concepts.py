"""Shows what a pretrained ResNet-18 saw: its five most relevant channels, and what each stands for.

Each row has one channel's part of the explanation, and then the patches of other photographs that
are most relevant to that channel (concept relevance propagation, Achtibat et al. 2023).

The model is that of `explain_image.py`. The photographs ship inside scikit-image. CC0: the coffee
by Rachel Michetti, the cat by Stefan van der Walt, the cameraman by Lav Varshney, the retina by
Mikael Häggström, the grass by linolafett, and the brick and gravel from CC0Textures. Public domain:
the astronaut and the galaxies by NASA, and the rocket by SpaceX. No known restrictions: the coins
from the Brooklyn Museum, and the tissue from the Center for Microscopy and Molecular Imaging.

    python examples/explain_concepts.py [--image cat | FILE] [--layer layer3/1/conv1]
"""

import argparse
import functools
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import skimage.data
from explain_image import DEVIATION, MEAN, SIZE, load_image, load_model
from flax import nnx
from PIL import Image, ImageOps
from tqdm import tqdm

from layerkit.relevance import explain
from layerkit.relevance.plots import plot_heatmap

PHOTOGRAPHS = [
    *("astronaut", "brick", "camera", "cat", "coffee", "coins", "grass", "gravel"),
    *("hubble_deep_field", "immunohistochemistry", "retina", "rocket"),
]
CONCEPTS, PATCHES = 5, 4
PATCH, STRIDE = 64, 8


def normalised(image: np.ndarray) -> np.ndarray:
    return ((image - MEAN) / DEVIATION)[None]


def load_photograph(name: str) -> np.ndarray:
    image = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
    return np.asarray(ImageOps.fit(image, (SIZE, SIZE)), np.float32) / 255


@functools.partial(jax.jit, static_argnames="layer")
def find_concepts(model: nnx.Module, x: jax.Array, layer: str) -> tuple[jax.Array, ...]:
    """The predicted class, the most relevant channels, their relevance, and a map for each."""
    at_layer = explain(model, x, stop_at=layer)
    totals, channels = jax.lax.top_k(at_layer.relevance.sum((0, 1, 2)), CONCEPTS)
    maps = jax.vmap(lambda c: explain(model, x, through={layer: c}).relevance[0])(channels)
    return at_layer.output.argmax(), channels, totals, maps


@functools.partial(jax.jit, static_argnames="layer")
def score_patches(model: nnx.Module, x: jax.Array, channels: jax.Array, layer: str) -> jax.Array:
    """`(channels, rows, columns)`: each patch's mean relevance to where a channel is active."""

    def relevance_to(channel: jax.Array) -> jax.Array:
        options = {"start_at": layer, "output_relevance": nnx.relu, "through": {layer: channel}}
        return explain(model, x, **options).relevance[0].sum(-1, keepdims=True)

    return nnx.avg_pool(jax.vmap(relevance_to)(channels), (PATCH, PATCH), (STRIDE, STRIDE))[..., 0]


def best_patch(photograph: np.ndarray, scores: np.ndarray) -> np.ndarray:
    top, left = STRIDE * np.array(np.unravel_index(scores.argmax(), scores.shape))
    return photograph[top : top + PATCH, left : left + PATCH]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", default="coffee", help="cat, coffee, or a file")
    parser.add_argument("--layer", default="layer3/1/conv1", help="a convolution's name")
    parser.add_argument("--output", type=Path, default=Path("explain_concepts.png"))
    options = parser.parse_args()
    if options.image not in ("cat", "coffee") and not Path(options.image).is_file():
        parser.error(f"there is no file {options.image}")

    model, image, layer = load_model(), load_image(options.image), options.layer
    label, channels, totals, maps = find_concepts(model, normalised(image), layer)
    others = {name: load_photograph(name) for name in PHOTOGRAPHS if name != options.image}
    scores = {
        name: np.asarray(score_patches(model, normalised(photograph), channels, layer))
        for name, photograph in tqdm(others.items(), "searching")
    }

    figure = plt.figure(figsize=(9.5, 8), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[1, 2.1])
    left.suptitle(f"ImageNet class {label}: {layer}", fontsize="medium")
    right.suptitle("Each channel's most relevant patches in other photographs", fontsize="medium")
    rows = zip(left.subplots(CONCEPTS), right.subplots(CONCEPTS, PATCHES), strict=True)
    for row, (map_axes, patch_axes) in enumerate(rows):
        plot_heatmap(maps[row], image, ax=map_axes)
        map_axes.set_ylabel(f"channel {channels[row]}\nrelevance {totals[row]:.2f}")
        names = sorted(others, key=lambda name: -scores[name][row].max())[:PATCHES]
        print(f"Channel {channels[row]}, relevance {totals[row]:.3f}: {', '.join(names)}")
        for axes, name in zip(patch_axes, names, strict=True):
            axes.imshow(best_patch(others[name], scores[name][row]), interpolation="bicubic")
            axes.set(xticks=[], yticks=[])
    figure.savefig(options.output, dpi=80)
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
