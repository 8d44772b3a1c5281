"""Shows the words that lead a pretrained DistilGPT-2 to its next one.

The model is plain Flax, with the weights of distilbert/distilgpt2 (Sanh et al. 2019), which are
downloaded once (353 MB).

    python examples/explain_next_word.py ["The start of a sentence of your" ...]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from layerkit.interop import load_torch
from layerkit.relevance import explain

REPOSITORY = "distilbert/distilgpt2"
WORDS, POSITIONS, WIDTH, HEADS, DEPTH = 50257, 1024, 768, 12, 6
PROMPTS = [
    "She packed her bags and flew to New York",
    "The shop is open from Monday to",
    "He was elected president of the United",
    "It was late, so I brushed my teeth and went to",
]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.ln_1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.c_fc = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.ln_1(x), mask=nnx.make_causal_mask(jnp.ones(x.shape[:2])))
        return x + self.c_proj(nnx.gelu(self.c_fc(self.ln_2(x))))


class DistilGpt2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.wte = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.List([Block(rngs) for _ in range(DEPTH)])
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        """The logits of the token that follows each prompt."""
        return self.from_embeddings(self.wte(tokens), lengths)

    def from_embeddings(self, words: jax.Array, lengths: jax.Array) -> jax.Array:
        x = words + self.wpe(jnp.arange(words.shape[1])[None])
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x[jnp.arange(len(x)), lengths - 1]))


def as_linear_layers(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """GPT-2 stores its matrices transposed, and the query's, key's and value's as one."""
    layers = {}
    for key, array in weights.items():
        key = key.replace("attn.c_proj", "attn.out").replace("mlp.", "")
        if "c_attn" in key:
            for name, part in zip(("query", "key", "value"), np.split(array.T, 3), strict=True):
                layers[key.replace("c_attn", name)] = part
        else:
            layers[key] = array.T if ".h." in key else array
    return layers


def load_model() -> DistilGpt2:
    weights = as_linear_layers(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    model = nnx.eval_shape(lambda: DistilGpt2(nnx.Rngs(0)))
    # `attn.bias` is the causal mask, which the model makes for itself.
    load_torch(model, weights, prefix="transformer", ignore="*.attn.bias")
    model.eval()
    return model


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def tokenize(prompts: list[str], tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The token ids, padded at the end, where no earlier token sees it, and their numbers."""
    rows = [list(each.ids[-POSITIONS:]) for each in tokenizer.encode_batch(prompts)]
    lengths = np.array([len(row) for row in rows])
    return np.array([row + [0] * (lengths.max() - len(row)) for row in rows]), lengths


@jax.jit
def explain_next_word(model: DistilGpt2, tokens: jax.Array, lengths: jax.Array):
    # The outputs are a vocabulary's, so what is explained is the word's lead over the mean logit.
    return explain(model, tokens, lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--output", type=Path, default=Path("explain_next_word.png"))
    options = parser.parse_args()
    if not all(options.prompts):
        parser.error("a prompt is empty")

    tokenizer = load_tokenizer()
    tokens, lengths = tokenize(options.prompts, tokenizer)
    explanation = explain_next_word(load_model(), tokens, lengths)

    size = max(7, 0.8 * lengths.max()), 1.5 * len(tokens)
    figure, axes = plt.subplots(len(tokens), figsize=size, squeeze=False, layout="constrained")
    for index, (ax, length) in enumerate(zip(axes.flat, lengths, strict=True)):
        words = [tokenizer.decode([token]).strip() for token in tokens[index, :length].tolist()]
        scores = np.asarray(explanation.relevance)[index, :length]
        chances = jax.nn.softmax(explanation.output[index])
        verdict = f"{tokenizer.decode([int(chances.argmax())]).strip()!r}, {chances.max():.0%}"
        strongest = [f"{words[i]} {scores[i]:+.2f}" for i in np.argsort(-np.abs(scores))[:3]]
        print(f"{verdict}: {', '.join(strongest)}")
        ax.bar(range(length), scores, color=np.where(scores > 0, "tab:red", "tab:blue"))
        ax.set_xticks(range(length), words, parse_math=False)
        ax.set_title(f"Next: {verdict}", loc="left", parse_math=False)
        ax.set(xlim=(-0.6, lengths.max() - 0.4), ylabel="relevance")
    figure.savefig(options.output, dpi=80)
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
