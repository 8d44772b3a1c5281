"""The formulas in NumPy, with every contribution formed, for the engine to be checked against."""

import jax
import numpy as np

from layerkit.relevance import explain


def stabilize(total, epsilon=1e-6):
    return total + np.where(total < 0, -epsilon, epsilon)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def share(parts, bias, relevance, epsilon=1e-6):
    """`parts` is `(inputs, units)`."""
    return (parts * (relevance / stabilize(parts.sum(0) + bias, epsilon))).sum(1)


def epsilon_rule(x, kernel, bias, relevance, epsilon=1e-6):
    """For each vector along the last axis."""
    rows = zip(x.reshape(-1, x.shape[-1]), relevance.reshape(-1, kernel.shape[1]), strict=True)
    return np.reshape([share(row[:, None] * kernel, bias, r, epsilon) for row, r in rows], x.shape)


def gamma_rule(x, kernel, bias, relevance, gamma=0.25):
    """For each row of a matrix. It favours the contributions that have their unit's sign."""

    def favoured(parts, sign):
        return parts + gamma * np.where(np.sign(parts) == sign, parts, 0)

    rows = zip(x, np.sign(x @ kernel + bias), relevance, strict=True)
    return np.array(
        [
            share(favoured(row[:, None] * kernel, s), favoured(bias, s), r * (s != 0))
            for row, s, r in rows
        ]
    )


def z_plus_rule(x, kernel, bias, relevance):
    """For each row of a matrix."""
    rows = zip(x, relevance, strict=True)
    return np.array([share((row[:, None] * kernel).clip(0), bias.clip(0), r) for row, r in rows])


def sum_rule(a, b, relevance):
    ratio = relevance / stabilize(a + b)
    return a * ratio, b * ratio


def whole_output(y):
    return y


def explained(model, x, *args, **options):
    """A jitted explanation, by default of the whole output, whose account is checked to balance."""
    if "target" not in options:
        options.setdefault("output_relevance", whole_output)
    result = jax.jit(lambda x: explain(model, x, *args, **options))(x)
    result = jax.tree.map(np.asarray, result)
    held = [*jax.tree.leaves(result.relevance), *(layer.absorbed for layer in result.layers)]
    size = sum(np.abs(a).sum() for a in (*held, *(layer.relevance for layer in result.layers)))
    error = abs(sum(a.sum() for a in held) - result.start.sum())
    assert error <= 8 * np.finfo(result.start.dtype).eps * size
    return result


def kinds(explanation):
    return [layer.kind for layer in explanation.layers]
