"""Prints whether `rank_rules` chooses rules that find a burst planted in simulated EEG.

For each seed a network learns whether a trial holds a burst. `rank_rules` then sees trials but not
where their bursts are, and every candidate plays the pointing game on other trials.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scipy import signal

import layerkit
from layerkit.relevance import Composite, Ranking, explain, pointing_game, rank_rules

RATE, STEPS, CHANNELS = 128, 256, 8
BURST_STEPS, BURST_HERTZ, AMPLITUDE = 32, 12, 2.0
TOPOGRAPHY = np.exp(-((np.arange(CHANNELS) - 2.5) ** 2) / 4)
UPDATES, BATCH = 300, 32
RANKED, TESTED, SEEDS = 100, 500, range(5)


def draw_trials(rng: np.random.Generator, has_burst: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`(N, T, C)` of coloured noise that neighbouring channels share, and the burst's steps."""
    count, channels = len(has_burst), np.arange(CHANNELS)
    noise = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(count, STEPS, CHANNELS)), axis=1)
    mixing = 0.5 ** np.abs(channels[:, None] - channels)
    since = np.arange(STEPS) - rng.integers(0, STEPS - BURST_STEPS, (count, 1))
    during = (since >= 0) & (since < BURST_STEPS) & has_burst[:, None]
    phase = 2 * np.pi * (BURST_HERTZ * since / RATE + rng.random((count, 1)))
    burst = AMPLITUDE * during * np.sin(np.pi * since / BURST_STEPS) * np.sin(phase)
    x = noise @ (mixing / np.linalg.norm(mixing, axis=0)) + burst[..., None] * TOPOGRAPHY
    return np.float32(x), during


def pool(x: jax.Array) -> jax.Array:
    return nnx.avg_pool(x, (4, 1), (4, 1))


class Network(nnx.Module):
    """An EEGNet (Lawhern et al. 2018) whose features a bidirectional LSTM reads."""

    def __init__(self, rngs: nnx.Rngs):
        conv = functools.partial(nnx.Conv, use_bias=False, rngs=rngs)
        norm = functools.partial(nnx.BatchNorm, momentum=0.9, rngs=rngs)
        self.features = nnx.Sequential(
            *(conv(1, 8, (33, 1)), norm(8)),
            *(conv(8, 16, (1, CHANNELS), padding="VALID", feature_group_count=8), norm(16)),
            *(nnx.elu, pool),
            *(conv(16, 16, (9, 1), feature_group_count=16), conv(16, 16, (1, 1)), norm(16)),
            *(nnx.elu, pool),
        )
        self.lstm = layerkit.LSTM(16, 16, bidirectional=True, rngs=rngs)
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        outputs, _ = self.lstm(self.features(x[..., None])[:, :, 0])
        return self.head(outputs.mean(1))


ADAM = optax.adam(optax.cosine_decay_schedule(1e-2, UPDATES))


@nnx.jit
def update(model: Network, optimizer: nnx.Optimizer, x: jax.Array, labels: jax.Array) -> None:
    def loss_of(model: Network) -> jax.Array:
        logits = layerkit.accelerate(model)(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


def train(seed: int) -> Network:
    model, rng = Network(nnx.Rngs(seed)), np.random.default_rng(seed)
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    has_burst = np.arange(BATCH) % 2 == 1
    for _ in range(UPDATES):
        update(model, optimizer, draw_trials(rng, has_burst)[0], np.int32(has_burst))
    model.eval()
    return model


@functools.partial(jax.jit, static_argnames="rules")
def hit_rates(model: Network, x: jax.Array, during: jax.Array, rules: Composite) -> jax.Array:
    """How often the peak lies in the burst, and in its core: its middle half on two channels."""
    relevance = explain(model, x, target=1, rules=rules).relevance
    middle = jnp.roll(during, BURST_STEPS // 4, 1) & jnp.roll(during, -BURST_STEPS // 4, 1)
    core = middle[..., None] & (TOPOGRAPHY.max() == TOPOGRAPHY)[None, None]
    return 100 * jnp.stack([pointing_game(relevance, mask).mean() for mask in (during, core)])


class Outcome(NamedTuple):
    """The accuracy and each candidate's hit rates are in percent."""

    accuracy: float
    ranking: Ranking
    hits: dict[str, list[float]]


def run(seed: int) -> Outcome:
    model, rng = train(seed), np.random.default_rng([seed, 1])
    ranking = rank_rules(model, draw_trials(rng, np.ones(RANKED, bool))[0], target=1)
    x, during = draw_trials(rng, np.ones(TESTED, bool))
    hits = {
        n: hit_rates(model, x, during, rules).tolist() for n, rules in ranking.candidates.items()
    }
    labels = np.arange(TESTED) % 2 == 1
    logits = jax.jit(Network.__call__)(model, draw_trials(rng, labels)[0])
    return Outcome(100 * float(jnp.mean(logits.argmax(-1) == labels)), ranking, hits)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks bursts", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=SEEDS)
    seeds = parser.parse_args(arguments).seeds
    outcomes = []
    for seed in seeds:
        outcomes.append(outcome := run(seed))
        print(f"Seed {seed}, accuracy {outcome.accuracy:.0f}%\n{outcome.ranking}\n", flush=True)

    print("The peak lies in the burst / in its core, %. What is ranked first is in bold.\n")
    print(f"| Seed | {' | '.join(map(str, seeds))} |\n|---|{'---:|' * len(seeds)}")
    for name in outcomes[0].hits:
        marks = ["**" * (next(iter(each.hits)) == name) for each in outcomes]
        rates = ["{:.0f} / {:.0f}".format(*each.hits[name]) for each in outcomes]
        cells = [mark + rate + mark for mark, rate in zip(marks, rates, strict=True)]
        is_default = outcomes[0].ranking.candidates[name] == outcomes[0].ranking.default
        print(f"| {'No options' if is_default else f'`{name}`'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
