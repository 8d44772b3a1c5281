"""PyTorch's symbolic sizes, and what an export has assumed about them, as formulas."""

from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from layerkit.interop.sizes import SIZE, Formula

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool

# The classes of SymPy and of PyTorch for each of `sizes.OPERATORS`.
_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "abs": "Abs",
    "min": "Min",
    "max": "Max",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt",
    "round": "RoundToInt",
    "float": "ToFloat",
    "sqrt": "OpaqueUnaryFn_sqrt",
}
_OPERATORS = {kind: name for name, kinds in _CLASSES.items() for kind in kinds.split()}
_STEPWISE = {"floor", "ceil", "trunc", "round", "==", "!=", "<", "<=", ">", ">="}


def _is_exact(number: Any) -> bool:
    """SymPy joins the factors of `size * 0.1 * 3`, which then rounds otherwise than in Python."""
    return (float(number) * 2**20).is_integer()


class Formulas:
    """For an export whose inputs have these shapes. Make it before the source has run."""

    def __init__(self, shapes: Sequence[Sequence[Any]] = ()) -> None:
        self._axes = {
            Formula(SIZE, (index, axis)): size
            for index, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
        }
        free = {place: n for place, n in self._axes.items() if isinstance(n, torch.SymInt)}
        self._symbols = {size.node.expr: place for place, size in free.items()}
        self._known: dict[Any, Any] = dict(self._symbols)
        self._environment = next((size.node.shape_env for size in free.values()), None)

    def __call__(self, number: Any) -> Any:
        """A plain number stays one, as does a symbol that the export has pinned down."""
        if not isinstance(number, SYMBOLIC):
            return number
        found = self._convert(number.node.expr)
        if not isinstance(number, torch.SymFloat):
            return found
        return Formula("float", (found,)) if isinstance(found, Formula) else float(found)

    def keep_noting(self) -> None:
        """Once an export is done, PyTorch would drop what the translation assumes about sizes."""
        if self._environment is not None:
            self._environment.frozen = False

    def guards(self) -> list[Formula]:
        """Ask for them last, since every comparison of a symbolic size adds one."""
        sizes = ((place, self(size)) for place, size in self._axes.items())
        guards = [Formula("==", pair) for pair in sizes if pair[0] is not pair[1]]
        if (environment := self._environment) is None:
            return guards
        for symbol, place in self._symbols.items():
            bounds = environment.var_to_range[symbol]
            ends = ((">=", bounds.lower), ("<=", bounds.upper))
            guards += [Formula(op, (place, int(n))) for op, n in ends if type(n) is sympy.Integer]
            guards.append(Formula(">=", (place, 2)))
        deferred = (each for some in environment.deferred_runtime_asserts.values() for each in some)
        assumed = dict.fromkeys(each.expr for each in (*environment.guards, *deferred))
        return guards + [self._convert(each) for each in assumed if each is not sympy.true]

    def _convert(self, expression: Any) -> Any:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if isinstance(expression, sympy.Integer | sympy.Float):
            return int(expression) if expression.is_Integer else float(expression)
        if isinstance(expression, sympy.Rational):
            return Formula("ratio", (expression.p, expression.q))
        if expression not in self._known:
            if (operator := _OPERATORS.get(type(expression).__name__)) is None:
                raise NotImplementedError(f"the size {expression} has no formula")
            if operator in _STEPWISE and not all(map(_is_exact, expression.atoms(sympy.Float))):
                raise NotImplementedError(f"the size {expression} depends on rounding")
            self._known[expression] = Formula(operator, tuple(map(self._convert, expression.args)))
        return self._known[expression]
