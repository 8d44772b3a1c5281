"""What the contenders compute, and the check that they agree."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import Contender

# Errors are relative, in the L2 norm of each array.
TOLERANCE = 1e-3
# Rounding flips a few ReLUs, and each flip changes a path's whole gradient: flipping one in 10⁴
# makes an error of 1%.
GRADIENT_TOLERANCE = 5e-2
# A bias before a norm has no gradient but rounding noise. So a gradient's error is relative to at
# least this share of the largest gradient.
GRADIENT_FLOOR = 1e-2


class Results(NamedTuple):
    """The output, and in training the parameters' gradients and the new running statistics.

    All have PyTorch's names and order of axes.
    """

    output: Any
    state: Mapping[str, Any] = {}


def check_agreement(row: str, contenders: Mapping[str, Contender]) -> None:
    """Runs each contender once, which also warms it up, and compares it with the first."""
    results = ((name, each.results(each.run())) for name, each in contenders.items())
    first, expected = next(results)
    for name, actual in results:
        for what, error, tolerance in _errors(actual, expected):
            if not error <= tolerance:
                raise AssertionError(f"{row}: {name} and {first} differ by {error:.1e} in {what}.")


def _errors(actual: Results, expected: Results):
    yield "the output", _error(actual.output, expected.output), TOLERANCE
    # The running variances are left out: PyTorch's are unbiased, and Flax's are not.
    means = [key for key in expected.state if key.endswith("running_mean")]
    for key in means:
        yield key, _error(actual.state[key], expected.state[key]), TOLERANCE
    gradients = {key: each for key, each in expected.state.items() if "running_" not in key}
    floor = GRADIENT_FLOOR * max(map(np.linalg.norm, gradients.values()), default=0)
    for key, gradient in gradients.items():
        error = _error(actual.state[key], gradient, floor)
        yield f"the gradient of {key}", error, GRADIENT_TOLERANCE


def _error(actual: Any, expected: Any, floor: float = 0) -> float:
    difference = np.ravel(actual) - np.ravel(expected)
    return np.linalg.norm(difference) / max(np.linalg.norm(expected), floor)
