"""`freeze`: a model for inference, with all that depends on its weights alone done once."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import errors

from layerkit._core.capture import is_nnx
from layerkit._core.ordering import order_of, restore_order
from layerkit._core.recent import Recent
from layerkit.acceleration import torch_modules
from layerkit.acceleration.freezing import folding, references
from layerkit.acceleration.freezing.snapshot import Snapshot

_CHANGES_STATE = (
    "freeze: the model changes its own state, as batch norm and dropout do in training mode. "
    "Put it in inference mode, as with model.eval(), and freeze it again. To train it, use "
    "layerkit.accelerate."
)


def freeze(model: Callable[..., Any]) -> Callable[..., Any]:
    """Readies a model for inference, with its weights as they are now.

    The result is accelerated. It also does once whatever depends on the weights alone: their
    layouts, folded norms, and packing for the kernels. It compiles once for each shape, and needs
    no `jit`. Later changes to the model do not reach it.

    Args:
      model: whatever `accelerate` takes. The weights are those that it holds, or that the function
        refers to. Arrays among a call's arguments are inputs, and everything else is static.

    Returns:
      A callable with the same arguments and results. It raises `ValueError` if the model would
      change its state, and `TypeError` under `grad`.

    Examples:
      >>> from flax import nnx
      >>> frozen = freeze(nnx.Conv(1, 8, (3, 3, 3), rngs=nnx.Rngs(0)))
      >>> frozen(np.ones((2, 16, 16, 16, 1), np.float32)).shape
      (2, 16, 16, 16, 8)
    """
    if not callable(model):
        remedy = (
            "Pass partial(model.apply, params)." if hasattr(model, "apply") else "Pass a model."
        )
        raise TypeError(f"freeze: model must be callable, got {type(model).__name__}. {remedy}")
    torch_modules.refuse_module("freeze", model)
    return model if isinstance(model, Frozen) else Frozen(model)


class _Program(NamedTuple):
    run: Callable[..., list[jax.Array]]
    constants: list[jax.Array]
    # Puts the results' arrays in their places.
    finish: Callable[[Sequence[jax.Array]], Any]


class Frozen:
    """What `freeze` returns."""

    # For `sliding_window`, which then adds no `jit`.
    compiles_itself = True

    def __init__(self, model: Callable[..., Any]) -> None:
        self._snapshot = Snapshot(model)
        self._programs = Recent[Hashable, _Program]()
        # Programs for several shapes share the constants that come out equal.
        self._constants = weakref.WeakValueDictionary[Hashable, jax.Array]()
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        model = self._snapshot.model
        return f"freeze({getattr(model, '__name__', type(model).__name__)})"

    def __deepcopy__(self, memo: Any) -> "Frozen":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("freeze: a frozen model is a cache. Store the model, and freeze it again.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = [_native_order(leaf) for leaf in leaves if _is_array(leaf)]
        order = order_of((args, kwargs))
        key = tree, tuple(map(_describe, leaves)), repr(order), jax.config.read("jax_enable_x64")
        with self._lock:
            program = self._programs.get(key, lambda: self._compile(tree, leaves, order))
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            arrays = _without_gradient(arrays)
        return program.finish(program.run(program.constants, arrays))

    @jax.core.eval_context()
    def _compile(self, tree: Any, leaves: Sequence[Any], order: Any) -> _Program:
        model, finishers = self._snapshot.model, []
        self._snapshot.check_unchanged()

        def call(*arrays: jax.Array) -> list[jax.Array]:
            each = iter(arrays)
            given = [next(each) if _is_array(leaf) else leaf for leaf in leaves]
            args, kwargs = restore_order(jax.tree.unflatten(tree, given), order)
            modules = list(filter(is_nnx, jax.tree.leaves((args, kwargs), is_nnx)))
            before = list(map(id, jax.tree.leaves(modules)))
            with self._unchanged(), torch_modules.advising(model, (args, kwargs)):
                result = model(*args, **kwargs)
            torch_modules.refuse_call(model, (args, kwargs), result)
            if list(map(id, jax.tree.leaves(modules))) != before or self._snapshot.holds_tracer():
                raise ValueError(_CHANGES_STATE)
            finishers.append(_finisher(result))
            return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

        types = [
            jax.ShapeDtypeStruct(*_describe(x)[1:3], weak_type=_describe(x)[3])
            for x in leaves
            if _is_array(x)
        ]
        run, constants = folding.compile_frozen(jax.make_jaxpr(call)(*types))
        return _Program(run, [folding.shared(c, self._constants) for c in constants], finishers[0])

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Keras's variables read the values that they had, and no variable may be written."""
        pairs, keras = self._snapshot.keras_variables, sys.modules.get("keras")
        scope = keras.StatelessScope(pairs) if keras and pairs else contextlib.nullcontext()
        try:
            with scope:
                before = [id(variable.value) for variable, _ in pairs]
                yield
                after = [id(variable.value) for variable, _ in pairs]
        except errors.TraceContextError as error:
            raise ValueError(_CHANGES_STATE) from error
        if before != after:
            raise ValueError(_CHANGES_STATE)


def _is_array(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
    return is_numeric or isinstance(leaf, jax.Array)


def _native_order(array: Any) -> Any:
    """Scans are often stored big-endian, which JAX refuses."""
    is_foreign = isinstance(array, np.ndarray) and not array.dtype.isnative
    return array.astype(array.dtype.newbyteorder("=")) if is_foreign else array


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, jax.Array):
        return jax.Array, leaf.shape, leaf.dtype, jax.typeof(leaf).weak_type
    if _is_array(leaf):
        dtype = leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder("=")
        return jax.Array, leaf.shape, jax.dtypes.canonicalize_dtype(dtype), False
    if not isinstance(leaf, Hashable):
        raise TypeError(
            f"freeze: an argument is a {type(leaf).__name__}, which is neither an array nor "
            "hashable. Pass arrays, plain values, and tuples, lists or dicts of them."
        )
    if type(leaf).__hash__ is object.__hash__:
        # An object stays equal to itself when it changes, but its program may not.
        return type(leaf), leaf, references.contents(leaf, _is_data)
    # The two zeros are equal too.
    return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf


def _is_data(target: Any) -> bool:
    return references.is_weight(target) or isinstance(target, int | str | None)


def _own(leaf: Any) -> Any:
    """The caller may write to a NumPy array, which may be one of the weights."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _finisher(result: Any) -> Callable[[Sequence[jax.Array]], Any]:
    (leaves, tree), order = jax.tree.flatten(result), order_of(result)
    count = len(leaves)
    statics = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}

    def finish(arrays: Sequence[jax.Array]) -> Any:
        each = iter(arrays)
        filled = [_own(statics[i]) if i in statics else next(each) for i in range(count)]
        return restore_order(jax.tree.unflatten(tree, filled), order)

    return finish


@jax.custom_jvp
def _without_gradient(arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays


@_without_gradient.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise TypeError(
        "freeze: a frozen model has no gradient. Differentiate layerkit.accelerate(model), or put "
        "jax.lax.stop_gradient around the frozen model's inputs."
    )
