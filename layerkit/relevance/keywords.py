"""Hands a model the keywords that are not layerkit's, unless one is layerkit's misspelt."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

# `centred` and `traget` are this like our names. `rngs`, `train` and `start_pos` are less so.
_MISSPELT = 0.8


def options_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def with_keywords(
    caller: Callable[..., Any], model: Callable[..., Any], keywords: Mapping[str, Any]
) -> Callable[..., Any]:
    """`model` with `keywords` filled in, which `caller` got beyond its own options."""
    if not keywords:
        return model
    op, options = caller.__name__, options_of(caller)
    named, takes_any = _parameters(model)
    for key in (key for key in keywords if key not in named):
        if not takes_any:
            near = difflib.get_close_matches(key.lower(), [*options, *named], n=1, cutoff=0.5)
            remedy = f"Did you mean {near[0]!r}?" if near else f"Its options are {options}."
            raise TypeError(
                f"{op}: got an unexpected keyword argument {key!r}, which the model does not "
                f"take either. {remedy}"
            )
        if near := difflib.get_close_matches(key.lower(), options, n=1, cutoff=_MISSPELT):
            raise TypeError(
                f"{op}: got an unexpected keyword argument {key!r}. Did you mean {near[0]!r}? "
                f"If it is the model's, pass functools.partial(model, {key}=...)."
            )

    # A `partial` of a `partial` would merge the two, and with that lose the names of its arrays.
    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    return functools.partial(call, **keywords)


def _parameters(model: Callable[..., Any]) -> tuple[list[str], bool]:
    """The keywords that it names, and whether it may take others too."""
    try:
        parameters = inspect.signature(model, follow_wrapped=False).parameters.values()
        # A wrapper such as `jax.jit` or `jax.vmap` shows only `**kwargs` itself.
        inner = inspect.signature(model).parameters.values()
    except (TypeError, ValueError):
        return [], True
    by_name = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    named = [each.name for each in (*parameters, *inner) if each.kind in by_name]
    return named, any(each.kind is each.VAR_KEYWORD for each in parameters)
