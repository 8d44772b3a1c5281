"""`explain` as a Linen module."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax.typing import ArrayLike

from layerkit.relevance.composites import Composite
from layerkit.relevance.explanation import Explanation
from layerkit.relevance.functions import explain
from layerkit.relevance.keywords import options_of
from layerkit.relevance.rules import Rule
from layerkit.relevance.start import OutputRelevance


class LRP(nn.Module):
    """`layerkit.LRP` for Linen. Its variables are the model's, under the name `model`.

    Examples:
      >>> import jax.numpy as jnp
      >>> model, x = nn.Dense(3), jnp.ones((2, 4))
      >>> params = model.init(jax.random.key(0), x)["params"]
      >>> LRP(model).apply({"params": {"model": params}}, x, target=1).relevance.shape
      (2, 4)
    """

    model: Callable[..., jax.Array]
    rules: Composite | Rule | None = None

    def __call__(
        self,
        x: Any,
        *args: Any,
        target: ArrayLike | None = None,
        output_relevance: OutputRelevance | None = None,
        **options: Any,
    ) -> Explanation:
        model = self.model
        if isinstance(model, nn.Module):
            # Linen cannot make variables inside the trace that `explain` takes.
            if self.is_initializing():
                own = options_of(explain)
                model(x, *args, **{key: each for key, each in options.items() if key not in own})
            module, variables = model.unbind()
            # Mutable and with a key, so that training mode gets our error and not Flax's.
            lenient: dict[str, Any] = {"mutable": True, "rngs": jax.random.key(0)}

            @functools.wraps(module.__call__, updated=())
            def model(*inputs: Any, **keywords: Any) -> Any:
                return module.apply(variables, *inputs, **lenient | keywords)[0]

        return explain(
            model,
            x,
            *args,
            target=target,
            output_relevance=output_relevance,
            rules=self.rules,
            **options,
        )
