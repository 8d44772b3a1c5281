"""`explain` as an NNX module."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from layerkit.relevance.composites import Composite, as_composite
from layerkit.relevance.explanation import Explanation
from layerkit.relevance.functions import explain
from layerkit.relevance.rules import Rule
from layerkit.relevance.start import OutputRelevance


class LRP(nnx.Module):
    """A model that returns its own `Explanation`, as `layerkit.relevance.explain` does.

    It shares the model's parameters, so `nnx.grad` and `eval()` reach them, and has none itself.

    Args:
      model: the model to explain.
      rules: a `Composite`, or one rule for every weighted layer. By default as in `explain`.

    Examples:
      >>> import jax.numpy as jnp
      >>> lrp = LRP(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
      >>> lrp(jnp.ones((2, 4)), target=1).relevance.shape
      (2, 4)
    """

    def __init__(
        self, model: Callable[..., jax.Array], rules: Composite | Rule | None = None
    ) -> None:
        self.model = model
        self.rules = as_composite("LRP", rules)

    def __call__(
        self,
        x: Any,
        *args: Any,
        target: ArrayLike | None = None,
        output_relevance: OutputRelevance | None = None,
        **options: Any,
    ) -> Explanation:
        return explain(
            self.model,
            x,
            *args,
            target=target,
            output_relevance=output_relevance,
            rules=self.rules,
            **options,
        )
