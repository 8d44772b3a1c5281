"""Shows the words behind a pretrained DistilBERT's verdict on a sentence.

The model is plain Flax, with the weights of distilbert-base-uncased-finetuned-sst-2-english (Sanh
et al. 2019), which are downloaded once (268 MB).

    python examples/explain_sentiment.py ["A sentence of your own." ...]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from layerkit.interop import load_torch
from layerkit.relevance import explain
from layerkit.relevance.plots import tokens_html

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS, POSITIONS, WIDTH, HEADS, DEPTH = 30522, 512, 768, 12, 6
SENTENCES = [
    "A warm, funny film with a wonderful cast.",
    "The plot is dull and the acting is terrible.",
    "It starts slowly, but the ending is brilliant.",
    "Despite the beautiful scenery, it was a waste of two hours.",
]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.sa_layer_norm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.lin1 = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.lin2 = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.output_layer_norm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.sa_layer_norm(x + self.attention(x, mask=mask[:, None, None, :]))
        return self.output_layer_norm(x + self.lin2(nnx.gelu(self.lin1(x), approximate=False)))


class DistilBert(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.word_embeddings = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.position_embeddings = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.LayerNorm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.layer = nnx.List([Block(rngs) for _ in range(DEPTH)])
        self.pre_classifier = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.classifier = nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        return self.from_embeddings(self.word_embeddings(tokens), mask)

    def from_embeddings(self, words: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.LayerNorm(words + self.position_embeddings(jnp.arange(words.shape[1])[None]))
        for block in self.layer:
            x = block(x, mask)
        return self.classifier(nnx.relu(self.pre_classifier(x[:, 0])))


def rename(key: str) -> str:
    """Drops the levels that this model lacks, and gives attention Flax's names."""
    wrappers = ("distilbert", "embeddings", "transformer", "ffn")
    names = {"q_lin": "query", "k_lin": "key", "v_lin": "value", "out_lin": "out"}
    return ".".join(names.get(part, part) for part in key.split(".") if part not in wrappers)


def load_model() -> DistilBert:
    model = nnx.eval_shape(lambda: DistilBert(nnx.Rngs(0)))
    load_torch(model, load_file(hf_hub_download(REPOSITORY, "model.safetensors")), rename=rename)
    model.eval()
    return model


def load_vocabulary() -> list[str]:
    return Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text("utf-8").split("\n")


def tokenize(sentences: list[str], vocabulary: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The padded token ids, and the mask of the real ones."""
    ids = {word: index for index, word in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    encodings = tokenizer.compile().encode_batch(sentences)
    rows = [[ids["[CLS]"], *each.ids[: POSITIONS - 2], ids["[SEP]"]] for each in encodings]
    longest = max(map(len, rows))
    tokens = np.array([row + [ids["[PAD]"]] * (longest - len(row)) for row in rows])
    return tokens, tokens != ids["[PAD]"]


@jax.jit
def explain_verdict(model: DistilBert, tokens: jax.Array, mask: jax.Array):
    # The difference of the two logits makes red mean positive, whatever the verdict.
    return explain(model, tokens, mask, output_relevance=lambda y: y * jnp.array([[-1.0, 1.0]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--output", type=Path, default=Path("explain_sentiment.html"))
    options = parser.parse_args()

    vocabulary = load_vocabulary()
    tokens, mask = tokenize(options.sentences, vocabulary)
    explanation = explain_verdict(load_model(), tokens, mask)

    page = ['<meta charset="utf-8"><body style="font-family:sans-serif">']
    page.append("<p>Red words speak for a positive review, and blue ones for a negative.</p>")
    positive = jax.nn.softmax(explanation.output)[:, 1]
    for index, chance in enumerate(positive):
        words = [vocabulary[token] for token in tokens[index, mask[index]]]
        scores = np.asarray(explanation.relevance)[index, mask[index]]
        verdict = f"positive, {chance:.1%}" if chance > 0.5 else f"negative, {1 - chance:.1%}"
        strongest = [f"{words[i]} {scores[i]:+.2f}" for i in np.argsort(-np.abs(scores))[:3]]
        print(f"{verdict}: {', '.join(strongest)}")
        page += [f"<b>{verdict}</b>", tokens_html(words, scores)]
    options.output.write_text("\n".join(page), encoding="utf-8")
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
