"""Attention, dense layers and layer norm in stock JAX under `accelerate`, against PyTorch."""

import functools

import jax
import torch
import torch.nn.functional as F
from flax import linen as nn

from benchmarks.timing import Contender, Row
from benchmarks.torch_peer import jax_step, normal
from layerkit import accelerate


def row(name, stock, theirs, *shapes):
    def build():
        inputs = normal(*shapes)
        (cotangent,) = normal(jax.eval_shape(stock, *inputs).shape, seed=1)
        tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
        weights = torch.tensor(cotangent)

        def run():
            output = theirs(*tensors)
            return output, *torch.autograd.grad(output, tensors, weights)

        peers = {
            "PyTorch": Contender(run, lambda results: [r.detach().numpy() for r in results]),
            "JAX": jax_step(stock, inputs, cotangent),
        }
        return jax_step(accelerate(stock), inputs, cotangent), peers

    return Row(f"transformer, {name}", build)


def attention(batch, tokens, heads, width, *, is_causal=False, has_bias=False, shared=1):
    def theirs(q, k, v, bias=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": is_causal, "enable_gqa": shared > 1}
        return F.scaled_dot_product_attention(q, k, v, bias, **options).transpose(1, 2)

    shapes = [(batch, tokens, n, width) for n in (heads, heads // shared, heads // shared)]
    shapes += [(1, heads, tokens, tokens)] * has_bias
    kind = (
        "causal " * is_causal + "grouped " * (shared > 1) + "attention" + " with a bias" * has_bias
    )
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
    return row(f"{kind}: {batch}, {tokens}, {heads}×{width}", stock, theirs, *shapes)


def dense(rows, inputs, outputs):
    shapes = (rows, inputs), (outputs, inputs), (outputs,)
    return row(f"dense: {rows}, {inputs}→{outputs}", lambda x, w, b: x @ w.T + b, F.linear, *shapes)


def layer_norm(rows, width):
    return row(
        f"layer norm: {rows}, {width}",
        lambda x, scale, bias: nn.LayerNorm().apply({"params": {"scale": scale, "bias": bias}}, x),
        lambda x, scale, bias: F.layer_norm(x, [width], scale, bias, 1e-6),
        *[(rows, width), (width,), (width,)],
    )


ROWS = [
    attention(8, 197, 6, 64),
    attention(64, 343, 3, 8, has_bias=True),
    attention(1, 1024, 8, 64, is_causal=True, shared=4),
    dense(788, 384, 1536),
    dense(32768, 48, 192),
    layer_norm(6272, 96),
]
