"""Shows what a pretrained ResNet-18 looked at, and checks the answer by deleting pixels.

The model is plain Flax, with the weights of timm/resnet18.a1_in1k (Wightman et al. 2021), which
are downloaded once (47 MB). The photographs ship inside scikit-image: the coffee is by Rachel
Michetti and the cat by Stefan van der Walt, both CC0.

    python examples/explain_image.py [--image cat | FILE]
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import skimage.data
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from tqdm import tqdm

from layerkit.interop import load_torch
from layerkit.relevance import explain, perturbation_area, perturbation_curve
from layerkit.relevance.plots import plot_heatmap

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIZE, PATCH = 224, 8


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        stride = outputs // inputs
        self.conv1 = conv(inputs, outputs, 3, stride, rngs)
        self.bn1 = nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2 = conv(outputs, outputs, 3, 1, rngs)
        self.bn2 = nnx.BatchNorm(outputs, rngs=rngs)
        self.downsample = nnx.List()
        if stride > 1:
            self.downsample.append(conv(inputs, outputs, 1, stride, rngs))
            self.downsample.append(nnx.BatchNorm(outputs, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.List([Block(inputs, outputs, rngs), Block(outputs, outputs, rngs)])
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))


def load_model() -> ResNet18:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    load_torch(model, weights)
    model.eval()
    return model


def load_image(name: str) -> np.ndarray:
    """`(224, 224, 3)`, from 0 to 1."""
    if name in ("cat", "coffee"):
        image = Image.fromarray(getattr(skimage.data, name)())
    else:
        image = ImageOps.exif_transpose(Image.open(name)).convert("RGB")
    return np.asarray(ImageOps.fit(image, (SIZE, SIZE)), np.float32) / 255


@jax.jit
def deletion_curve(model: ResNet18, x: jax.Array, scores: jax.Array) -> jax.Array:
    """The logit as the most relevant patches turn grey, until half of the image is gone."""
    patches = nnx.avg_pool(scores.sum(-1, keepdims=True), (PATCH, PATCH), (PATCH, PATCH))
    pixels = patches.repeat(PATCH, 1).repeat(PATCH, 2)
    return perturbation_curve(model, x, pixels, fraction=0.5, steps=14)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", default="coffee", help="cat, coffee, or a file")
    parser.add_argument("--output", type=Path, default=Path("explain_image.png"))
    options = parser.parse_args()
    if options.image not in ("cat", "coffee") and not Path(options.image).is_file():
        parser.error(f"there is no file {options.image}")

    model, image = load_model(), load_image(options.image)
    x = ((image - MEAN) / DEVIATION)[None]
    explanation = jax.jit(explain)(model, x)
    label = int(explanation.output.argmax())
    print(f"ImageNet class {label}, probability {jax.nn.softmax(explanation.output).max():.0%}")

    gradient = jax.jit(jax.grad(lambda x, model: model(x)[0, label]))(x, model)
    orders = {
        "layerkit": explanation.relevance,
        "gradient × input": gradient * x,
        "random": jax.random.normal(jax.random.key(0), x.shape),
    }
    curves = {name: deletion_curve(model, x, s) for name, s in tqdm(orders.items(), "deleting")}

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    left.imshow(image)
    left.set(xticks=[], yticks=[], title=f"ImageNet class {label}")
    plot_heatmap(explanation.relevance[0], ax=middle)
    middle.set_title("Relevance")
    for name, curve in curves.items():
        print(f"Area over the perturbation curve, {name}: {perturbation_area(curve):.2f}")
        right.plot(np.linspace(0, 50, len(curve)), curve, label=name)
    right.set(xlabel="deleted, %", ylabel="logit", title="Most relevant first: lower is better")
    right.legend()
    figure.savefig(options.output, dpi=80)
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
