"""ViT-B/16 (Dosovitskiy et al. 2021) in plain Flax, with google/vit-base-patch16-224's weights."""

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from layerkit.interop import load_torch

REPOSITORY = "google/vit-base-patch16-224"
PATCH, PATCHES, WIDTH, HEADS, DEPTH = 16, 196, 768, 12, 12
MEAN, DEVIATION = 0.5, 0.5


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.layernorm_before = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.layernorm_after = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.intermediate = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.output = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.layernorm_before(x))
        hidden = nnx.gelu(self.intermediate(self.layernorm_after(x)), approximate=False)
        return x + self.output(hidden)


class ViT(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.projection = nnx.Conv(3, WIDTH, (PATCH, PATCH), PATCH, padding="VALID", rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, WIDTH)))
        self.position_embeddings = nnx.Param(jnp.zeros((1, 1 + PATCHES, WIDTH)))
        self.layer = nnx.List([Block(rngs) for _ in range(DEPTH)])
        self.layernorm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.classifier = nnx.Linear(WIDTH, 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        patches = self.projection(images).reshape(len(images), PATCHES, WIDTH)
        token = jnp.broadcast_to(self.cls_token[...], (len(images), 1, WIDTH))
        x = jnp.concatenate([token, patches], axis=1) + self.position_embeddings[...]
        for block in self.layer:
            x = block(x)
        return self.classifier(self.layernorm(x[:, 0]))


def rename(key: str) -> str:
    """Drops the levels that this model lacks, and gives attention Flax's names."""
    key = key.replace("attention.attention", "attention")
    key = key.replace("attention.output", "attention.out")
    wrappers = ("vit", "embeddings", "patch_embeddings", "encoder", "dense")
    return ".".join(part for part in key.split(".") if part not in wrappers)


def load_model() -> ViT:
    model = nnx.eval_shape(lambda: ViT(nnx.Rngs(0)))
    load_torch(model, load_file(hf_hub_download(REPOSITORY, "model.safetensors")), rename=rename)
    model.eval()
    return model
