"""Lets a graph that is built for any size serve a size of one too.

Torch asks at every turn whether a size is one, to skip its stride, and would make each answer a condition of the graph.
The path that it takes for a larger size is right for one as well, but for `squeeze` and the operators named here.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..private import tree_leaves
from .program import Program

_SPECIAL_AT_ONE = re.compile(r"aten\.(l(in|og)space|_?upsample_(?!nearest)|(affine_)?grid_)")


def pin(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    """After an op on fakes. The sizes that it treats otherwise at one have to stay above that."""
    sizes: Sequence[Any] = ()
    if name.startswith("aten.squeeze"):
        dims = [*args[1:], *kwargs.values()]
        sizes = [args[0].size(dim) for dim in tree_leaves(dims)] if dims and args[0].dim() else args[0].shape
    elif _SPECIAL_AT_ONE.match(name):
        tensors = (each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor))
        # But for the batch.
        sizes = [size for each in tensors for size in each.shape[each.dim() > 1 :]]
    for size in sizes:
        bool(size >= 2)


def may_squeeze_batch(program: Program) -> bool:
    return any(
        name.startswith("aten.squeeze") and {0} >= {*tree_leaves(args[1:])} - {"list"} for name, args, _ in program.ops
    )


class DownToOne(ShapeEnv):
    """Its symbols start at one. `waived` has the answers that are no conditions, so that a check can follow them."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False, specialize_zero_one=False)
        self.waived: dict[Any, None] = {}
        self.hints: dict[Any, int] = {}
        self._answers: dict[Any, Any] = {}

    def create_symbol(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        symbol = super().create_symbol(value, *args, **kwargs)
        self.constrain_symbol_range(symbol, 1, self.var_to_range[symbol].upper)
        self.hints[symbol] = sympy.Integer(value)
        return symbol

    def evaluate_expr(self, expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(expr, sympy.logic.boolalg.Boolean)
            and not expr.is_Symbol
            and expr.free_symbols <= self.hints.keys()
        ):
            # Torch names the answer whose path is right for all sizes, where there is one.
            if (answer := expr.xreplace(self.hints)) is sympy.sympify(kwargs.get("fallback_value")):
                self.waived[expr if answer else ~expr] = None
                return answer
            expr = expr.xreplace({each: self._answer(each) for each in expr.atoms(sympy.Rel)})
            if not expr.free_symbols:
                return expr
        return super().evaluate_expr(expr, hint, *args, **kwargs)

    def _answer(self, question: Any) -> Any:
        """The question itself, unless its answer can change only where a size is one, or two strides tie."""
        if question not in self._answers:
            answer = question.xreplace(self.hints)
            if is_waived := self._fails_only_at_a_tie(fact := question if answer else ~question):
                self.waived[fact] = None
            self._answers[question] = answer if is_waived else question
        return self._answers[question]

    def _fails_only_at_a_tie(self, fact: Any) -> bool:
        if not isinstance(fact, sympy.Ne | sympy.Lt | sympy.Gt):
            return False
        smaller, larger = sorted(fact.args, key=lambda side: side.xreplace(self.hints))
        # Each symbol, and each size that is computed by more than products and sums, as what it has above its least.
        least = {
            each: self.bound_sympy(each).lower for each in fact.atoms(sympy.Symbol, sympy.core.function.Application)
        }
        shifted = {each: sympy.Dummy(nonnegative=True) + low for each, low in least.items() if low.is_Integer}
        is_ordered = sympy.expand((larger - smaller).xreplace(shifted)).is_nonnegative
        return bool(is_ordered or (smaller == 1 and isinstance(fact, sympy.Ne)))
