"""Gradient rules of the three convolutions.

All three are partial derivatives of one form that is linear in each of `x`, `k` and `y`:

    F(x, k, y) = Σ x[n, o·stride + t·dilation − low, i] · k[t, i, c] · y[n, o, c]

    conv(x, k) = ∂F/∂y      transpose(y, k) = ∂F/∂x      kernel_grad(x, y) = ∂F/∂k

So each one's gradients are the other two, and derivatives of any order stay on these kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit.conv3d.convolution import definition, native, xla_cpu, xla_gpu
from layerkit.conv3d.convolution.definition import ConvSpec

Array = jax.Array

_run = functools.partial(dispatch.run, takes_half_types=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _conv(spec: ConvSpec, x: Array, kernel: Array, bias: Array | None) -> Array:
    """y = conv(x, k) + b;  dx = transpose(dy, k),  dk = kernel_grad(x, dy),  db = Σ dy."""
    forms, args = (definition.conv, native.conv), (x, kernel, bias)
    return _run(spec.backend, *forms, spec, *args, on_cpu=xla_cpu.conv, samples=x.shape[0])


def _conv_backward(spec: ConvSpec, inputs: Any, dy: Array) -> Any:
    x, kernel, bias = inputs
    return transpose(spec, dy, kernel, None), kernel_grad(spec, x, dy), bias_grad(spec, bias, dy)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _transpose(spec: ConvSpec, y: Array, kernel: Array, bias: Array | None) -> Array:
    """x = transpose(y, k) + b;  dy = conv(dx, k),  dk = kernel_grad(dx, y),  db = Σ dx."""
    return _run(
        spec.backend,
        definition.transpose,
        native.transpose,
        spec,
        y,
        kernel,
        bias,
        on_cpu=xla_cpu.transpose,
        on_gpu=xla_gpu.transpose,
        samples=y.shape[0],
    )


def _transpose_backward(spec: ConvSpec, inputs: Any, dx: Array) -> Any:
    y, kernel, bias = inputs
    return conv(spec, dx, kernel, None), kernel_grad(spec, dx, y), bias_grad(spec, bias, dx)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel_grad(spec: ConvSpec, x: Array, y: Array) -> Array:
    """k = kernel_grad(x, y);  dx = transpose(y, dk),  dy = conv(x, dk)."""
    return _run(
        spec.backend,
        definition.kernel_grad,
        native.kernel_grad,
        spec,
        x,
        y,
        on_cpu=xla_cpu.kernel_grad,
        on_gpu=xla_gpu.kernel_grad,
        samples=x.shape[0],
    )


def _kernel_grad_backward(spec: ConvSpec, inputs: Any, dk: Array) -> Any:
    x, y = inputs
    return transpose(spec, y, dk, None), conv(spec, x, dk, None)


def bias_grad(spec: ConvSpec, bias: Array | None, cotangent: Array) -> Array | None:
    if bias is None:
        return None
    forms = definition.bias_grad, native.bias_grad
    return _run(spec.backend, *forms, spec, cotangent, samples=cotangent.shape[0])


def _bilinear_op(
    rule: Callable[..., Array], definition: Callable[..., Array]
) -> Callable[..., Any]:
    """Wraps a rule whose tangent is op(da, b) + op(a, db) + dbias, on the same kernels."""

    def tangent(spec: ConvSpec, args: Any, tangents: Any) -> Array:
        (a, b, *_), (da, db, *dbias) = args, tangents
        pairs = [pair for pair in ((da, b), (a, db)) if all(each is not None for each in pair)]
        first, *others = pairs or [(jnp.zeros_like(a), jnp.zeros_like(b))]
        no_bias = [None] * len(dbias)
        return sum((op(spec, *pair, *no_bias) for pair in others), op(spec, *first, *dbias))

    op = differentiable(rule, definition, tangent=tangent)
    return op


conv = _bilinear_op(_conv, definition.conv)
transpose = _bilinear_op(_transpose, definition.transpose)
kernel_grad = _bilinear_op(_kernel_grad, definition.kernel_grad)

_conv.defvjp(lambda spec, *inputs: (conv(spec, *inputs), inputs), _conv_backward)
_transpose.defvjp(lambda spec, *inputs: (transpose(spec, *inputs), inputs), _transpose_backward)
_kernel_grad.defvjp(
    lambda spec, *inputs: (kernel_grad(spec, *inputs), inputs), _kernel_grad_backward
)
