"""Sequences with a planted motif, and small networks that learn to find it.

Each network is written three times, as users of Flax, Equinox and PyTorch would write it. All take
the same five dense layers, so one training serves the three. An Equinox network sees one sample.
"""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerkit.interop import from_torch
from tests.support import F, normal, torch

LENGTH, FEATURES, WIDTH, EXPERTS = 16, 4, 8, 3
SIZES = {
    "embed": (FEATURES, WIDTH),
    **dict.fromkeys("qkv", (WIDTH, WIDTH)),
    "head": (WIDTH, 2),
}
MOTIF = np.float32([2, -2, 2, 2])
# A ring, in which each node hears itself and its two neighbours.
TO = np.repeat(np.arange(LENGTH), 3)
FROM = (TO + np.tile([-1, 0, 1], LENGTH)) % LENGTH
RING = np.zeros((LENGTH, LENGTH), np.float32)
RING[TO, FROM] = 1
SEGMENTS = np.arange(LENGTH) // 4
TURNS = np.complex64(np.exp(1j * np.outer(np.arange(LENGTH), 0.5 ** np.arange(WIDTH // 2))))
MODES = np.complex64(normal((9, WIDTH, WIDTH, 2)) @ [0.05, 0.05j] + np.eye(WIDTH))
PROTOTYPES = np.abs(normal((WIDTH, WIDTH)))
# To a spectrogram the sequence is 64 samples, and the motif a burst of 8.
FRAMES = np.arange(0, 57, 4)[:, None] + np.arange(8)
WINDOW = np.float32(np.hanning(9)[:8])


def draw(rng, has_motif, is_burst=False):
    """Noise, with a motif at one position, and that position's mask."""
    count = len(has_motif)
    places = rng.integers(1, LENGTH - 2, (count, 1))
    offsets = np.arange(LENGTH) - places
    mask = ((offsets == 0) | (offsets == is_burst)) & np.reshape(has_motif, (-1, 1))
    motif = np.float32([2, 0, -2, 0]) if is_burst else MOTIF
    x = 0.5 * rng.normal(size=(count, LENGTH, FEATURES)) + mask[..., None] * motif
    return np.float32(x), mask


def each(layer, x):
    return jax.vmap(layer)(x)


class ResponseNorm:
    def flax(m, x):
        h = nnx.gelu(m.embed(x))
        size = jnp.sqrt(jnp.sum(h**2, 1, keepdims=True))
        return m.head(nnx.relu(m.v(h * (size / (size.mean(-1, keepdims=True) + 1e-6)) + h)).mean(1))

    def equinox(m, x):
        h = jax.nn.gelu(each(m.embed, x))
        size = jnp.linalg.norm(h, axis=0)
        h = h * size[None] / (size.mean() + 1e-6) + h
        return m.head(jax.nn.relu(each(m.v, h)).mean(0))

    def torch(m, x):
        h = F.gelu(m.embed(x), approximate="tanh")
        size = torch.norm(h, p=2, dim=1, keepdim=True)
        h = h * (size / (size.mean(dim=-1, keepdim=True) + 1e-6)) + h
        return m.head(m.v(h).relu().mean(1))


class TopExperts:
    def flax(m, x):
        h = nnx.relu(m.embed(x))
        weights, chosen = jax.lax.top_k(nnx.softmax(m.q(h)[..., :EXPERTS]), 2)
        weights /= weights.sum(-1, keepdims=True)
        outputs = jnp.take_along_axis(jnp.stack([m.k(h), m.v(h), h], 2), chosen[..., None], 2)
        return m.head((weights[..., None] * outputs).sum(2).mean(1))

    def equinox(m, x):
        def token(x):
            h = jax.nn.relu(m.embed(x))
            weights = jax.nn.softmax(m.q(h)[:EXPERTS])
            weights *= jax.nn.one_hot(jnp.argsort(-weights)[:2], EXPERTS).sum(0)
            return ((weights * (1 / weights.sum()))[:, None] * jnp.stack([m.k(h), m.v(h), h])).sum(
                0
            )

        return m.head(each(token, x).mean(0))

    def torch(m, x):
        h = m.embed(x).relu()
        scores = m.q(h)[..., :EXPERTS].softmax(-1)
        weights, chosen = scores.topk(2)
        weights = weights / weights.sum(-1, keepdim=True)
        weights = torch.zeros_like(scores).scatter(-1, chosen, weights)
        return m.head((weights[..., None] * torch.stack([m.k(h), m.v(h), h], 2)).sum(2).mean(1))


class GraphAttention:
    def flax(m, x):
        h = nnx.relu(m.embed(x)).swapaxes(0, 1)
        scores = nnx.leaky_relu(m.q(h)[TO, :, :1] + m.k(h)[FROM, :, :1])
        raised = jnp.exp(scores - jax.ops.segment_max(scores, TO, LENGTH)[TO])
        weights = raised / jax.ops.segment_sum(raised, TO, LENGTH)[TO]
        return m.head(nnx.relu(jax.ops.segment_sum(weights * m.v(h)[FROM], TO, LENGTH)).mean(0))

    def equinox(m, x):
        h = jax.nn.relu(each(m.embed, x))
        weights = RING * jnp.exp(jax.nn.leaky_relu(each(m.q, h)[:, :1] + each(m.k, h)[:, :1].T))
        return m.head(jax.nn.relu(weights @ each(m.v, h) / weights.sum(1)[:, None]).mean(0))

    def torch(m, x):
        h, to, source = m.embed(x).relu(), torch.tensor(TO), torch.tensor(FROM)
        scores = F.leaky_relu(m.q(h)[:, to, :1] + m.k(h)[:, source, :1])
        zeros, index = torch.zeros_like(h[..., :1]), to[None, :, None].expand_as(scores)
        largest = zeros.scatter_reduce(1, index, scores.detach(), "amax", include_self=False)
        raised = (scores - largest.index_select(1, to)).exp()
        weights = raised / (zeros.scatter_add(1, index, raised) + 1e-16).index_select(1, to)
        messages = weights * m.v(h)[:, source]
        return m.head(torch.zeros_like(h).index_add(1, to, messages).relu().mean(1))


class LinearAttention:
    def flax(m, x):
        h = nnx.relu(m.embed(x))
        q, k = nnx.elu(m.q(h)) + 1, nnx.elu(m.k(h)) + 1
        total = jnp.einsum("nld,nd->nl", q, k.sum(1))[..., None] + 1e-6
        mixed = q @ jnp.einsum("nld,nle->nde", k, m.v(h)) / total
        return m.head(nnx.relu(mixed).mean(1))

    def equinox(m, x):
        h = jax.nn.relu(each(m.embed, x))
        scores = (jax.nn.elu(each(m.q, h)) + 1) @ (jax.nn.elu(each(m.k, h)) + 1).T
        weights = scores / (scores.sum(1, keepdims=True) + 1e-6)
        return m.head(jax.nn.relu(weights @ each(m.v, h)).mean(0))

    def torch(m, x):
        h = m.embed(x).relu()
        q, k = F.elu(m.q(h)) + 1, F.elu(m.k(h)) + 1
        inverse = 1 / (torch.einsum("nld,nd->nl", q, k.sum(1)) + 1e-6)
        memory = torch.einsum("nld,nle->nde", k, m.v(h))
        return m.head(torch.einsum("nld,nde,nl->nle", q, memory, inverse).relu().mean(1))


class MinMaxScaling:
    def flax(m, x):
        low, high = x.min((1, 2), keepdims=True), x.max((1, 2), keepdims=True)
        return m.head(nnx.relu(m.embed(8 * (x - low) / (high - low + 1e-8) - 4)).max(1))

    def equinox(m, x):
        return m.head(jax.nn.relu(each(m.embed, (x - x.min()) / jnp.ptp(x) * 8 - 4)).max(0))

    def torch(m, x):
        x = x - x.min(1, keepdim=True)[0].min(2, keepdim=True)[0]
        x = x / x.flatten(1).max(1)[0][:, None, None]
        return m.head(m.embed(8 * x - 4).relu().amax(1))


class LogSumExpPooling:
    def flax(m, x):
        return m.head(nnx.logsumexp(2 * nnx.relu(m.embed(x)), 1) / 2)

    def equinox(m, x):
        h = jax.nn.relu(each(m.embed, x))
        largest = jax.lax.stop_gradient(h.max(0))
        return m.head(largest + jnp.log(jnp.exp(2 * (h - largest[None])).sum(0)) / 2)

    def torch(m, x):
        return m.head(torch.logsumexp(2 * m.embed(x).relu(), 1) / 2)


class SegmentMax:
    def flax(m, x):
        h = nnx.relu(m.embed(x)).reshape(-1, WIDTH)
        segments = (4 * jnp.arange(len(x))[:, None] + SEGMENTS[None]).ravel()
        pooled = jax.ops.segment_max(h, segments, 4 * len(x)).reshape(len(x), 4, WIDTH)
        return m.head(pooled.mean(1))

    def equinox(m, x):
        return m.head(jnp.zeros((4, WIDTH)).at[SEGMENTS].max(each(m.embed, x)).mean(0))

    def torch(m, x):
        h = m.embed(x).relu()
        index = torch.tensor(SEGMENTS)[None, :, None].expand_as(h)
        empty = torch.zeros_like(h[:, :4])
        return m.head(empty.scatter_reduce(1, index, h, "amax", include_self=False).mean(1))


class Spectrogram:
    def flax(m, x):
        frames = x.reshape(len(x), -1)[:, FRAMES] * WINDOW[None, None]
        size = jnp.abs(jnp.fft.rfft(frames))[..., 1:]
        return m.head(nnx.relu(m.embed(jnp.log1p(size**2))).mean(1))

    def equinox(m, x):
        options = {"nperseg": 8, "noverlap": 4, "boundary": None, "padded": False}
        spectrum = 4 * jax.scipy.signal.stft(x.ravel(), **options)[2][1:].T
        power = spectrum.real**2 + spectrum.imag**2
        return m.head(jax.nn.relu(each(m.embed, jnp.log1p(power))).mean(0))

    def torch(m, x):
        options = {"window": torch.hann_window(8), "center": False, "return_complex": True}
        power = torch.stft(x.flatten(1), 8, 4, **options).abs().pow(2)
        return m.head(m.embed(power[:, 1:].mT.log1p()).relu().mean(1))


class FourierLayer:
    def flax(m, x):
        modes = jnp.einsum("nfi,fio->nfo", jnp.fft.rfft(m.embed(x), axis=1), MODES)
        return m.head(nnx.relu(jnp.fft.irfft(modes, LENGTH, 1)).mean(1))

    def equinox(m, x):
        spectrum = jnp.fft.rfft(each(m.embed, x).T).T[:, None]
        a, b = spectrum.real, spectrum.imag
        modes = (a @ MODES.real - b @ MODES.imag) + 1j * (a @ MODES.imag + b @ MODES.real)
        return m.head(jax.nn.relu(jnp.fft.irfft(modes[:, 0].T)).mean(1))

    def torch(m, x):
        spectrum = torch.fft.rfft(m.embed(x).mT)
        modes = torch.zeros_like(spectrum)
        modes[..., :9] = torch.einsum("nif,fio->nof", spectrum, torch.tensor(MODES))
        return m.head(torch.fft.irfft(modes, LENGTH).relu().mean(2))


class ComplexRotary:
    def flax(m, x):
        def turned(h):
            z = jax.lax.complex(h[..., ::2], h[..., 1::2]) * TURNS[None]
            return jnp.stack([z.real, z.imag], -1).reshape(h.shape)

        h = nnx.relu(m.embed(x))
        weights = nnx.softmax(turned(m.q(h)) @ turned(m.k(h)).mT / 3)
        return m.head((h + weights @ m.v(h)).mean(1))

    def equinox(m, x):
        h = jax.nn.relu(each(m.embed, x))
        q, k = (each(layer, h).view(jnp.complex64) * TURNS for layer in (m.q, m.k))
        weights = jax.nn.softmax((q @ k.conj().T).real / 3)
        return m.head((h + weights @ each(m.v, h)).mean(0))

    def torch(m, x):
        def turned(h):
            z = torch.view_as_complex(h.unflatten(-1, (-1, 2))) * torch.tensor(TURNS)
            return torch.view_as_real(z).flatten(2)

        h = m.embed(x).relu()
        mixed = F.scaled_dot_product_attention(turned(m.q(h)), turned(m.k(h)), m.v(h), scale=1 / 3)
        return m.head((h + mixed).mean(1))


class Prototypes:
    def flax(m, x):
        distances = ((nnx.relu(m.embed(x))[:, :, None] - PROTOTYPES[None, None]) ** 2).sum(-1)
        return m.head(4 * jnp.log((distances + 1) / (distances + 0.1)).max(1))

    def equinox(m, x):
        h = jax.nn.relu(each(m.embed, x))
        squares = (h * h).sum(1, keepdims=True) + (PROTOTYPES**2).sum(1)[None]
        nearest = jax.nn.relu(squares - 2 * h @ PROTOTYPES.T).min(0)
        return m.head(4 * jnp.log((nearest + 1) / (nearest + 0.1)))

    def torch(m, x):
        nearest = torch.cdist(m.embed(x).relu(), torch.tensor(PROTOTYPES)[None]).min(1)[0] ** 2
        return m.head(4 * torch.log((nearest + 1) / (nearest + 0.1)))


NETWORKS = [
    *(ResponseNorm, TopExperts, GraphAttention, LinearAttention, MinMaxScaling),
    *(LogSumExpPooling, SegmentMax, Spectrogram, FourierLayer, ComplexRotary, Prototypes),
]


class Flax(nnx.Module):
    def __init__(self, network, seed):
        self.network, rngs = network, nnx.Rngs(seed)
        for name, sizes in SIZES.items():
            setattr(self, name, nnx.Linear(*sizes, rngs=rngs))

    def __call__(self, x):
        return self.network.flax(self, x)


@functools.cache
def in_flax(network, seed):
    structure, parameters = nnx.split(Flax(network, seed))
    optimizer, labels = optax.adam(0.02), np.arange(300 * 32) % 2
    x, _ = draw(np.random.default_rng(seed), labels, network is Spectrogram)

    def loss(parameters, x, labels):
        logits = nnx.merge(structure, parameters)(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state, batch):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    batches = x.reshape(300, 32, *x.shape[1:]), labels.reshape(300, 32)
    (parameters, _), _ = jax.lax.scan(step, (parameters, optimizer.init(parameters)), batches)
    return nnx.merge(structure, parameters)


def _weights(network, seed):
    layers = ((name, getattr(in_flax(network, seed), name)) for name in SIZES)
    return {name: (layer.kernel[...].T, layer.bias[...]) for name, layer in layers}


def in_equinox(network, seed):
    layers = types.SimpleNamespace()
    for name, arrays in _weights(network, seed).items():
        layer = eqx.nn.Linear(*SIZES[name], key=jax.random.key(0))
        setattr(layers, name, eqx.tree_at(lambda each: (each.weight, each.bias), layer, arrays))
    return jax.vmap(functools.partial(network.equinox, layers))


def in_torch(network, seed):
    class Network(torch.nn.Module):
        forward = network.torch

    model = Network()
    for name, arrays in _weights(network, seed).items():
        layer = torch.nn.Linear(*SIZES[name])
        layer.weight.data, layer.bias.data = (torch.tensor(np.array(array)) for array in arrays)
        model.add_module(name, layer)
    return from_torch(model.eval(), torch.zeros(2, LENGTH, FEATURES))
