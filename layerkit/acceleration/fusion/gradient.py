"""Gradient rules of the fused ops.

They save a norm's input and never its output: each kernel that needs the activated volume makes it
again as it reads. Every backward function is itself differentiable, on layerkit's kernels.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core import dispatch
from layerkit._core.autodiff import differentiable
from layerkit._graph.layers.activation import Activation
from layerkit.acceleration.fusion import definition, native
from layerkit.acceleration.fusion.definition import (
    ActivateSpec,
    Affine,
    FusedSpec,
    Operands,
)
from layerkit.conv3d.convolution import gradient as convolutions
from layerkit.norm.gradient import settled

Array = jax.Array


def _run(name: str, spec: ActivateSpec | FusedSpec, *args: Any, x: Array) -> Any:
    backend = (spec.conv if isinstance(spec, FusedSpec) else spec.norm).backend
    forms = getattr(definition, name), getattr(native, name)
    return dispatch.run(backend, *forms, spec, *args, samples=x.shape[0], takes_half_types=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate(spec: ActivateSpec, x: Array, affine: Affine | None) -> Array:
    """y = f(z), with z = (x − centre)·gain + shift.

    With dz = dy·f′(z), s = Σ dz and p = Σ dz·(x − centre):

        dx = dz·gain    dcentre = −s·gain    dgain = p    dshift = s
    """
    # A ReLU alone, or a map alone, is left to XLA, which joins it with its neighbours.
    if spec.activation.is_curve or (spec.activation and affine):
        return _run("activate", spec, x, affine, x=x)
    return definition.activate(spec, x, affine)


def _activate_backward(spec: ActivateSpec, inputs: Any, dy: Array) -> tuple[Array, Affine | None]:
    x, affine = inputs
    if spec.activation.is_curve:
        dy = _run("through_activation", spec, dy, x, affine, x=x)
        spec = dataclasses.replace(spec, activation=Activation())
    if affine is not None:
        affine = Affine(*settled(spec.norm, affine))
    # XLA joins this with what reaches `x` through the norm's statistics, in one pass.
    dx = definition.activate_backward(spec, dy, x, affine)
    if affine is None:
        return dx, None
    s, p = _run("gradient_sums", spec, dy, x, affine, x=x)
    return dx, Affine(-s * affine.gain, p, s)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused_conv(spec: FusedSpec, operands: Operands) -> Array:
    """y = conv(a, k) + bias + residual, with a = activate(x, affine).

        da = transpose(dy, k)    dk = kernel_grad(a, dy)    dbias = Σ dy    dresidual = dy

    A scale or an activation after that has a gradient which needs the sums before it. So where
    gradients are taken, those two are ops of their own.
    """
    return _run("fused_conv", spec, operands, x=operands.x)


def _in_two_steps(spec: FusedSpec, operands: Operands) -> Array:
    plain = dataclasses.replace(spec, after=Activation())
    if operands.scale is None:
        return activate(spec.of_output, fused_conv(plain, operands), None)
    if operands.residual is not None and operands.residual.dtype != operands.x.dtype:
        # The residual holds the other part's sums, which these may cancel.
        plain = dataclasses.replace(plain, is_partial=True)
    sums = fused_conv(plain, operands._replace(scale=None, bias=None, residual=None))
    zeros = jnp.zeros_like(operands.scale)
    affine = Affine(zeros, operands.scale, zeros if operands.bias is None else operands.bias)
    if operands.residual is None:
        return activate(spec.of_output, sums, affine)
    z = activate(plain.of_output, sums, affine) + operands.residual
    return activate(spec.of_output, z.astype(spec.output_type(operands.x)), None)


def _fused_conv_forward(spec: FusedSpec, operands: Operands) -> Any:
    if spec.after or operands.scale is not None:
        return jax.vjp(functools.partial(_in_two_steps, spec), operands)
    return fused_conv(spec, operands), operands


def _fused_conv_backward(spec: FusedSpec, saved: Any, dy: Array) -> tuple[Operands]:
    if not isinstance(saved, Operands):
        return saved(dy)
    x, affine, kernel, _, bias, residual = saved
    dy = dy.astype(x.dtype)
    adjoint = convolutions.conv if spec.transposed else convolutions.transpose
    da = adjoint(spec.conv, dy, kernel, None)
    dx, daffine = _activate_backward(spec.of_input, (x, affine), da)
    dkernel = _run("kernel_grad", spec, x, affine, dy, x=x)
    dbias = convolutions.bias_grad(spec.conv, bias, dy)
    dresidual = None if residual is None else dy.astype(residual.dtype)
    return (Operands(dx, daffine, dkernel, None, dbias, dresidual),)


activate = differentiable(_activate, definition.activate)
fused_conv = differentiable(_fused_conv, definition.fused_conv)

_activate.defvjp(lambda spec, *inputs: (activate(spec, *inputs), inputs), _activate_backward)
_fused_conv.defvjp(_fused_conv_forward, _fused_conv_backward)
