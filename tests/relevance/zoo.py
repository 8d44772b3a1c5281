"""Further networks for the task of `motifs`, none of which has a treatment of its own."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.relevance.motifs import LENGTH, PROTOTYPES, RING, WIDTH


def hidden(m, x):
    return nnx.relu(m.embed(x))


def unit(h):
    return h / jnp.sqrt((h**2).sum(-1, keepdims=True) + 1e-6)


def capsules(m, x):
    def squash(s):
        size = (s**2).sum(-1, keepdims=True)
        return size / (1 + size) * s / jnp.sqrt(size + 1e-8)

    votes = m.v(squash(hidden(m, x))).reshape(len(x), LENGTH, 2, -1)
    agreement = jnp.zeros(votes.shape[:3])
    for _ in range(2):
        output = squash((nnx.softmax(agreement)[..., None] * votes).sum(1))
        agreement += (votes * output[:, None]).sum(-1)
    return m.head(output.reshape(len(x), -1))


def net_vlad(m, x):
    h = hidden(m, x)
    residuals = h[:, :, None] - PROTOTYPES[None, None, :2]
    pooled = (nnx.softmax(m.q(h)[..., :2])[..., None] * residuals).sum(1)
    return m.head(4 * unit(unit(pooled).sum(1)))


def generalised_mean(m, x):
    return m.head((hidden(m, x).clip(1e-6) ** 3.0).mean(1) ** (1 / 3))


def slot_attention(m, x):
    h, slots = hidden(m, x), jnp.broadcast_to(PROTOTYPES[:2], (len(x), 2, WIDTH))
    for _ in range(2):
        weights = nnx.softmax(m.q(slots) @ m.k(h).mT / 3, 1) + 1e-8
        slots += weights / weights.sum(-1, keepdims=True) @ m.v(h)
    return m.head(nnx.relu(slots).mean(1))


def sinkhorn_attention(m, x):
    h = hidden(m, x)
    scores = m.q(h) @ m.k(h).mT / 3
    for axis in (2, 1, 2):
        scores -= nnx.logsumexp(scores, axis, keepdims=True)
    return m.head(nnx.relu(jnp.exp(scores) @ m.v(h)).mean(1))


def sparsemax_pooling(m, x):
    h = hidden(m, x)
    scores = m.q(h)[..., 0] / LENGTH
    thresholds = (jnp.cumsum(-jnp.sort(-scores), 1) - 1) / jnp.arange(1, LENGTH + 1)[None]
    weights = nnx.relu(scores - thresholds.max(1, keepdims=True))
    return m.head((weights[..., None] * h).sum(1))


def hyperbolic(m, x):
    def onto_ball(v):
        size = jnp.sqrt((v**2).sum(-1, keepdims=True) + 1e-6)
        return jnp.tanh(size) * v / size

    a, b = onto_ball(hidden(m, x) / 8), PROTOTYPES[None, None, 0] / 20
    ab, aa, bb = ((u * v).sum(-1, keepdims=True) for u, v in ((a, b), (a, a), (b, b)))
    moved = ((1 + 2 * ab + bb) * a + (1 - aa) * b) / (1 + 2 * ab + aa * bb)
    return m.head(nnx.relu(m.v(8 * moved)).mean(1))


def kolmogorov_arnold(m, x):
    knots, h = np.float32(np.arange(-3, 8)).reshape(1, 1, 1, -1), m.embed(x)[..., :4, None]
    bases = ((h >= knots[..., :-1]) & (h < knots[..., 1:])).astype(h.dtype)
    for k in (1, 2):
        rising = (h - knots[..., : -k - 1]) / k * bases[..., :-1]
        bases = rising + (knots[..., k + 1 :] - h) / k * bases[..., 1:]
    return m.head(m.v(bases.sum(2)).max(1))


def energy_normalisation(m, x):
    def smooth(level, energy):
        return (0.9 * level + 0.1 * energy,) * 2

    energy = m.embed(x).swapaxes(0, 1) ** 2
    levels = jax.lax.scan(smooth, jnp.ones_like(energy[0]), energy)[1]
    return m.head((jnp.sqrt(energy / (1e-6 + levels) ** 0.5 + 2) - 2**0.5).max(0))


def bilinear_pooling(m, x):
    h = hidden(m, x)
    pooled = jnp.einsum("nli,nlj->nij", h[..., :4], h[..., 4:6]).reshape(len(x), -1)
    return m.head(4 * unit(jnp.sign(pooled) * jnp.sqrt(jnp.abs(pooled) + 1e-6)))


def noisy_or(m, x):
    absent = 1 - nnx.sigmoid(m.v(hidden(m, x)) - 4)
    return m.head(1 - absent.prod(1))


def neighbourhood_moments(m, x):
    h = hidden(m, x)
    mean = RING[None] @ h / 3
    spread = jnp.sqrt(nnx.relu(RING[None] @ h**2 / 3 - mean**2) + 1e-5)
    top = jnp.where(RING[None, :, :, None] > 0, h[:, None], -jnp.inf).max(2)
    return m.head(nnx.relu(m.q(mean) + m.k(spread) + m.v(top)).mean(1))


def deformable_sampling(m, x):
    h = hidden(m, x)
    places = jnp.arange(LENGTH)[None] + jnp.tanh(m.q(h)[..., 0])

    def sample(column, places):
        return jax.scipy.ndimage.map_coordinates(column, [places], 1)

    return m.head(jax.vmap(jax.vmap(sample, (1, None), 1))(h, places).max(1))


def neural_ode(m, x):
    def slope(h):
        return jnp.tanh(m.v(h))

    def step(_, h):
        return h + 0.25 * slope(h + 0.125 * slope(h))

    return m.head(nnx.relu(jax.lax.fori_loop(0, 4, step, m.embed(x))).mean(1))


FURTHER = [
    type(function.__name__, (), {"flax": function})
    for function in (
        *(capsules, net_vlad, generalised_mean, slot_attention, sinkhorn_attention),
        *(sparsemax_pooling, hyperbolic, kolmogorov_arnold, energy_normalisation),
        *(bilinear_pooling, noisy_or, neighbourhood_moments, deformable_sampling, neural_ode),
    )
]
