"""Trains a character model on a text file, chunk by chunk, then writes in its manner.

The text is cut into parallel streams. Each training step reads the next chunk of every stream, and
starts from the state that the last step left, so the model sees further back than one chunk.

    python examples/characters.py book.txt --prompt "It was "
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import layerkit
from layerkit.recurrent import generate, temperature_sampler

STREAMS = 32
CHUNK = 64
HELD_OUT = 0.05
FEWEST_CHARACTERS = STREAMS * (CHUNK + 1) * 2


class CharacterModel(nnx.Module):
    def __init__(self, symbols: int, hidden: int = 256, *, rngs: nnx.Rngs):
        self.embed = nnx.Embed(symbols, 32, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.lstm = layerkit.LSTM(32, hidden, recurrent_dropout_rate=0.2, rngs=rngs)
        self.predict = nnx.Linear(hidden, symbols, rngs=rngs)

    def __call__(self, tokens, state=None):
        outputs, state = self.lstm(self.embed(tokens), state)
        return self.predict(outputs), state


def bits_per_character(model: CharacterModel, tokens, state=None):
    logits, state = model(tokens[..., :-1], state)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[..., 1:])
    return losses.mean() / jnp.log(2), state


def train(model: CharacterModel, tokens: np.ndarray, steps: int) -> list[float]:
    """Returns the loss of every step, and leaves the model in eval mode."""
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer, chunk, state):
        differentiate = nnx.value_and_grad(bits_per_character, has_aux=True)
        (loss, state), gradients = differentiate(model, chunk, state)
        optimizer.update(model, gradients)
        return loss, state

    streams = tokens[: len(tokens) // STREAMS * STREAMS].reshape(STREAMS, -1)
    chunks = (streams.shape[1] - 1) // CHUNK
    losses, progress = [], trange(steps, desc="training")
    for step in progress:
        start = step % chunks * CHUNK
        if start == 0:
            state = model.lstm.initial_state(STREAMS)
        loss, state = update(model, optimizer, streams[:, start : start + CHUNK + 1], state)
        losses.append(float(loss))
        progress.set_postfix(bits=f"{loss:.2f}", refresh=False)
    model.eval()
    return losses


def continue_text(model: CharacterModel, prompt: np.ndarray, length: int, temperature: float, key):
    def step(state, token):
        logits, state = model(token[None], state)
        return state, logits[0]

    _, state = model(prompt[:-1])
    feedback = temperature_sampler(temperature)
    tokens, _ = generate(
        step, prompt[-1], state, length=length, feedback=feedback, key=key, time_axis=0
    )
    return np.asarray(tokens)


def draw(losses: list[float], held_out: float, path: Path) -> None:
    figure, axis = plt.subplots(figsize=(6, 3.2), layout="constrained")
    axis.plot(losses, linewidth=1, label="training chunks")
    axis.axhline(held_out, color="tab:red", linestyle="--", label="held-out text, after training")
    axis.set(xlabel="step", ylabel="bits per character", ylim=0)
    axis.legend()
    figure.savefig(path, dpi=90)
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--prompt", help="how the sample starts; by default, as the text does")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--length", type=int, default=400)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("characters.png"))
    options = parser.parse_args()

    try:
        text = options.file.read_text(encoding=options.encoding)
    except OSError as error:
        parser.error(str(error))
    except (UnicodeError, LookupError) as error:
        parser.error(f"cannot decode {options.file}: {error}. Name its encoding with --encoding.")
    if len(text) < FEWEST_CHARACTERS:
        parser.error(f"{options.file} has {len(text)} characters; {FEWEST_CHARACTERS} are needed.")
    if options.steps < 1 or options.length < 0 or not 0 <= options.temperature < np.inf:
        parser.error("--steps must be positive, and --length and --temperature not negative.")
    symbols = sorted(set(text))
    prompt = options.prompt or text[:20]
    if unknown := sorted(set(prompt) - set(symbols)):
        parser.error(f"the prompt has characters that {options.file} lacks: {unknown}")
    codes = {symbol: code for code, symbol in enumerate(symbols)}

    def encode(string: str) -> np.ndarray:
        return np.fromiter(map(codes.get, string), np.int32)

    tokens = encode(text)
    split = len(tokens) - min(int(HELD_OUT * len(tokens)), 20_000)
    model = CharacterModel(len(symbols), rngs=nnx.Rngs(options.seed))
    losses = train(model, tokens[:split], options.steps)
    held_out = float(bits_per_character(model, tokens[split:])[0])

    key = jax.random.key(options.seed)
    sample = continue_text(model, encode(prompt), options.length, options.temperature, key)
    print(prompt + "".join(symbols[code] for code in sample))
    draw(losses, held_out, options.output)
    print(f"\n{held_out:.2f} bits per character on held-out text. Wrote {options.output}.")


if __name__ == "__main__":
    main()
