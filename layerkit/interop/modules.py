"""The NNX modules that `from_torch` makes: they hold the state, under PyTorch's names."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from flax import nnx
from flax.errors import TraceContextError

if TYPE_CHECKING:
    from layerkit.interop.exporting.exporter import Exporter
    from layerkit.interop.files.stored import Stored


_OWN_ATTRIBUTES = ("deterministic", "use_running_average", "rngs")


class Frozen(nnx.Variable):
    """A parameter that PyTorch does not train, since its `requires_grad` is False.

    `nnx.Param` does not select it, so no optimizer changes it. For all parameters, filter by
    `(nnx.Param, Frozen)`.
    """


class Buffer(nnx.Variable):
    """A buffer of PyTorch's that is no running statistic."""


class Unsaved(Buffer):
    """A buffer that PyTorch leaves out of its `state_dict`."""


class Submodule(nnx.Module):
    """The variables, children and mode of one PyTorch module. Index it as you would the original.

    PyTorch's `training` is the opposite of `use_running_average` in a norm that has running
    statistics, and of `deterministic` in any other module.
    """

    def __init__(self, *, training: bool | None, has_statistics: bool) -> None:
        if training is not None:
            setattr(
                self, "use_running_average" if has_statistics else "deterministic", not training
            )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "from_torch: only the whole model can be called. For a part, convert that part: "
            "from_torch(net.part, x)."
        )

    def __getitem__(self, key: int | str) -> Any:
        members = vars(self)
        if isinstance(key, int) and key < 0:
            key += sum(name.isdigit() for name in members)
        if str(key) not in members:
            raise (IndexError if isinstance(key, int) else KeyError)(key)
        return members[str(key)]

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Sets the mode for `nnx.view`.

        Args:
          deterministic: run as in eval mode, without dropout.
          use_running_average: normalise by the running statistics, and leave them unchanged.
        """
        flags = {"deterministic": deterministic, "use_running_average": use_running_average}
        for name, flag in flags.items():
            if flag is not None and name in vars(self):
                setattr(self, name, flag)


class TorchModule(Submodule):
    """A PyTorch model in JAX. See `from_torch`."""

    _exporter: "Exporter | Stored"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        exporter = self._exporter
        variables, modes = self._variables_and_modes()
        weights = {name: variable.get_value() for name, variable in variables.items()}
        call, inputs = exporter.prepare(modes, weights, args, kwargs)
        exporter.check(call)
        output, updates = call(weights, inputs, self._key() if call.is_random else None)
        for name, value in updates.items():
            try:
                variables[name].set_value(value)
            except TraceContextError:
                # EEGNet limits its weights at every call. That should not bar `jax.jit(model)`.
                is_parameter = isinstance(variables[name], nnx.Param | Frozen)
                if any(modes) or not (is_parameter and call.only_constrains):
                    raise
        return output

    def _variables_and_modes(self) -> tuple[dict[str, nnx.Variable], tuple[bool, ...]]:
        exporter = self._exporter
        variables = {name: self._find(name, nnx.Variable) for name in exporter.tensors}
        modules = {name: self._find(name, Submodule) for name in exporter.modules}
        for name, module in modules.items():
            _check_settings(name, module, exporter)
        return variables, tuple(map(_is_training, modules.values()))

    def _find(self, path: str, kind: type) -> Any:
        found: Any = self
        for name in path.split(".") if path else ():
            found = getattr(found, name, None)
        if not isinstance(found, kind):
            raise TypeError(
                f"from_torch: {path} is no longer a {kind.__name__}, but the module runs "
                "the source's own forward. Edit the PyTorch model, and convert it again."
            )
        return found

    def _key(self) -> Any:
        if not isinstance(stream := getattr(self, "rngs", None), nnx.RngStream):
            raise ValueError(
                "from_torch: this call draws random numbers, but the example's drew none, so the "
                "module has no stream. Pass from_torch(..., rngs=nnx.Rngs(seed))."
            )
        return stream()


def attach(module: Submodule, name: str, member: Any) -> None:
    if name in vars(module) or name.startswith("__"):
        raise ValueError(f"from_torch: NNX needs the attribute {name!r}. Rename it in the source.")
    setattr(module, name, member)


def _check_settings(path: str, module: Submodule, exporter: "Exporter | Stored") -> None:
    settings = exporter.settings(path)
    for name, value in vars(module).items():
        is_own = name in _OWN_ATTRIBUTES or isinstance(value, Submodule | nnx.Variable)
        if name in settings and not is_own:
            raise TypeError(
                f"from_torch: {name} was set to {value!r} on {path or 'the module'}, but it runs "
                "the source's own forward, which does not see that. For the mode, call train() or "
                "eval(). Set anything else on the PyTorch model, and convert it again."
            )


def _is_training(module: Submodule) -> bool:
    return not vars(module).get("use_running_average", vars(module).get("deterministic"))


def aliases(module: TorchModule) -> Iterator[tuple[str, nnx.Variable]]:
    """Each further key under which PyTorch saves a shared variable."""
    for alias, name in module._exporter.aliases.items():
        yield alias, module._find(name, nnx.Variable)
