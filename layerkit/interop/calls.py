"""A source in one mode as a pure function: for one shape, or for all that pass some guards."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.acceleration import accelerate, execution
from layerkit.interop import derivatives, steps, trees, widths
from layerkit.interop.program import Program, Step
from layerkit.interop.sizes import Formula, Shapes, Sizes


@dataclasses.dataclass(frozen=True)
class Call:
    """The source in one mode. It can be called once its program is `at` some sizes.

    Attributes:
      weight_names: the variables that are the program's first inputs.
      results: where its first outputs go.
      assigned_names: the variables that its other outputs replace.
      switched: the variables that it sets anew in every call. They keep their values.
      untrainable: for some variables, why it must not be differentiated by them.
      reads: the paths of the plain tensors that it holds as constants.
      leaves: the paths at which the source would leave an activation.
      refusal: why it must not be called, if it must not.
    """

    program: Program
    weight_names: Sequence[str]
    results: trees.Outline
    assigned_names: Sequence[str]
    switched: set[str]
    untrainable: Mapping[str, str]
    reads: set[str] = dataclasses.field(default_factory=set)
    leaves: set[str] = dataclasses.field(default_factory=set)
    refusal: str | None = None

    @property
    def is_random(self) -> bool:
        return self.program.is_random

    @functools.cached_property
    def only_constrains(self) -> bool:
        """Whether all that it writes to its variables comes from those alone, as a limit does."""
        first = len(self.weight_names)
        return not (self.assigned_names or self.program.writes_from(first, into=range(first)))

    def at(self, shapes: Shapes) -> "Call":
        return dataclasses.replace(self, program=self.program.at(Sizes(shapes)))

    def __call__(
        self, weights: Mapping[str, Any], inputs: Sequence[Any], key: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the source's result, and the new value of each variable that it changes."""
        outputs, updates = self._compiled([*map(weights.get, self.weight_names)], inputs, key)
        remaining = iter(outputs)
        result = trees.fill(self.results, remaining)
        updates |= dict(zip(self.assigned_names, remaining, strict=True))
        return result, {name: x for name, x in updates.items() if name not in self.switched}

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        program, names, untrainable = self.program, self.weight_names, self.untrainable
        kept = {index for index, name in enumerate(names) if name not in self.switched}

        def torch_module(weights: Sequence[Any], inputs: Sequence[Any], key: Any) -> Any:
            weights = list(map(derivatives.as_weight, weights, map(untrainable.get, names)))
            outputs, written = program([*weights, *inputs], key, kept)
            return outputs, {names[i]: widths.narrowed(x, names[i]) for i, x in written.items()}

        if any(isinstance(x, Step) and x.translation is steps.NO_BACKWARD for x in program.steps):
            # Such a step must raise even if no result reads it. Only the original form keeps it.
            return jax.jit(accelerate(torch_module))
        return execution.compiled(torch_module)


class General(NamedTuple):
    """A call that holds for every shape which passes its guards.

    Attributes:
      modes: `training` of each module.
      arguments: where the inputs go, and what else is passed.
      types: PyTorch's, of each input.
      example: the shapes that it was exported for.
    """

    modes: tuple[bool, ...]
    arguments: trees.Outline
    types: tuple[np.dtype, ...]
    example: Shapes
    guards: Sequence[Formula]
    call: Call

    def admits(self, shapes: Shapes) -> bool:
        has_ranks = list(map(len, shapes)) == list(map(len, self.example))
        return has_ranks and Sizes(shapes).satisfy(self.guards)


def is_array(value: Any) -> bool:
    """A tensor counts too. There can be none unless torch has been imported."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    return isinstance(value, (jax.Array, np.ndarray, tensor))


def as_input(slot: trees.Slot, array: Any, dtype: np.dtype) -> jax.Array:
    if isinstance(array, np.ndarray):
        array = widths.as_type(f"argument {argument_name(slot)}", array, dtype)
    return jnp.asarray(array, dtype)


def argument_name(slot: trees.Slot) -> str:
    return ".".join(map(str, slot.path[1:]))
