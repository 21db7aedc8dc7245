"""Operators that may reach other processes. Each is a call-out, so that it is issued once however often its block runs.

Every rank then issues the host's collectives in the host's order, whatever Kiln decides on any one of them.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import ranks
from ..ir import execute, operators
from ..private import TorchDispatchMode, tree_leaves

Call = tuple[tuple[Any, ...], dict[str, Any]]
# The module of the wrapper around each of torch's collectives that work in place. Those are cut out as functions.
IN_PLACE = "torch.distributed.c10d_logger"
# Where a tensor keeps the error of its wait, which torch raises only once.
_FAILURE = "kiln_failure"


def issue(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """It may return before its results are there."""
    return execute.operator(name)(*args, **kwargs)


def works_in_place(function: Any) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__") == IN_PLACE)


def as_call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    """Of `issue`."""
    frozen = (tuple(each) if type(each) is list else each for each in args)
    return (f"{operator.namespace}.{operator.__name__}", *frozen), kwargs


def wait(*results: Any) -> None:
    for tensor in filter(torch.is_tensor, tree_leaves(results)):
        if failure := vars(tensor).get(_FAILURE):
            raise failure
        try:
            torch.ops._c10d_functional.wait_tensor(tensor)
        except Exception as error:
            vars(tensor)[_FAILURE] = error
            raise


class Answered(TorchDispatchMode):  # type: ignore[misc]
    """For the host's own block. `answer` gives the result of a call that has been made, or else `unknown`."""

    def __init__(self, answer: Callable[[Call], Any], unknown: object) -> None:
        super().__init__()
        self._answer, self._unknown = answer, unknown

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            # A distributed tensor turns the call into operators on its own part, which come back here.
            return NotImplemented
        kwargs = kwargs or {}
        is_cut = operators.is_collective(func) and (operators.is_torchs_collective(func) or ranks.has_others())
        result = self._answer(as_call(func, args, kwargs)) if is_cut else self._unknown
        return func(*args, **kwargs) if result is self._unknown else result
