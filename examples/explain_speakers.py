"""Shows which frames and coefficients made the LSTM of speakers.py name a speaker.

python examples/explain_speakers.py
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from speakers import COEFFICIENTS, SpeakerModel, Utterances, load_utterances, train

from layerkit.relevance import explain, perturbation_area, perturbation_curve
from layerkit.relevance.plots import plot_series


@jax.jit
def deletion_area(model: SpeakerModel, data: Utterances, scores: jax.Array) -> jax.Array:
    """How far the logit falls, on average, as the 35 most relevant values are set to the mean."""
    real = np.arange(data.frames.shape[1])[None, :, None] < data.lengths[:, None, None]
    scores = jnp.where(real, scores, -np.inf)
    curve = perturbation_curve(model, data.frames, scores, data.lengths, fraction=0.1, steps=7)
    return perturbation_area(curve).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--output", type=Path, default=Path("explain_speakers.png"))
    options = parser.parse_args()

    training, test = load_utterances()
    model = train(training, steps=options.steps)
    explanation = jax.jit(explain)(model, test.frames, test.lengths)
    relevance, named = np.asarray(explanation.relevance), np.asarray(explanation.output.argmax(-1))

    gradient = jax.grad(lambda frames: model(frames, test.lengths).max(-1).sum())(test.frames)
    orders = {
        "layerkit": relevance,
        "gradient × input": gradient * test.frames,
        "random": np.random.default_rng(0).random(relevance.shape),
    }
    for name, scores in orders.items():
        print(f"Area over the perturbation curve, {name}: {deletion_area(model, test, scores):.2f}")

    figure, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
    names = [f"c{index + 1}" for index in range(COEFFICIENTS)]
    for speaker, ax in enumerate(axes):
        index = np.argmax(test.speakers == speaker)
        spoken = index, slice(test.lengths[index])
        plot_series(relevance[spoken], test.frames[spoken], feature_names=names, ax=ax)
        ax.set_title(f"Speaker {speaker + 1}, named as {named[index] + 1}")
        ax.set(xlabel="frame", ylabel="cepstral coefficient")
    figure.savefig(options.output, dpi=80)
    print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main()
