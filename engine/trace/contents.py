"""The values in a trace's small tensors, found by running the ops that lead to them on the real inputs.

A block gets them for integers that it lists, as models do that keep their sizes in tensors, and the guard compares the
inputs' values at each call. A dry run gets all that can be found, because nothing rests on it.
"""

from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from ..callouts.candidates import stack
from ..errors import Code
from ..ir import execute, fakes
from ..ir.program import Operand
from ..private import FakeTensor, tree_leaves, tree_map_only

UNKNOWN = object()
_MAX_INTEGERS, _MAX_ELEMENTS = 1024, 2**18


class Contents:
    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        # The position of each op that writes, with the memory that it writes to.
        self._writes: list[tuple[int, int]] = []
        # Only in a dry run: the sizes that it has made up.
        self.guessed: set[int] | None = None

    def note_write(self, tensor: torch.Tensor) -> None:
        self._writes.append((len(self._recorder.ops), fakes.storage_id(tensor)))

    def read(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The answer of a method that takes values out of a tensor, or UNKNOWN."""
        recorder = self._recorder
        if self.guessed is not None:
            return self._call(function, args, kwargs, _is_small)
        # A fake's `tolist` asks for each item. Other single values, such as a step's number, tend to keep changing.
        if function.__name__ != "tolist" and not any(map(_is_listing, stack())):
            return UNKNOWN
        # A patch is called out to, and a call-out may change any tensor that it can reach.
        if recorder.watcher.candidates.around(stack(), Code.UNTRACEABLE):
            return UNKNOWN
        if recorder.has_called_out():
            return UNKNOWN
        return self._call(function, args, kwargs, _holds_sizes)

    def result(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator that fakes cannot give, or UNKNOWN."""
        recorder = self._recorder
        if self.guessed is None:
            return self.read(operator, args, kwargs)
        if (result := self._call(operator, args, kwargs, _is_small)) is not UNKNOWN:
            with recorder.paused():
                device = next(each.device for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
                return tree_map_only(torch.Tensor, lambda each: recorder._literal(each.to(device)), result)
        if operator is not torch.ops.aten.index.Tensor or [getattr(each, "dtype", 0) for each in args[1]] != [
            torch.bool
        ]:
            return UNKNOWN
        # The rows that a mask picks, as for an expert of a mixture. No other size is likely to be this one.
        tensor, (mask,) = args
        self.guessed.add(rows := mask.numel() + 1)
        shape = (rows, *tensor.shape[mask.dim() :])
        with recorder.paused():
            strides = torch.empty(shape, device="meta").stride()
        return recorder.made_elsewhere((shape, strides, tensor.dtype, tensor.device))

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any], allows: Callable[[Any], bool]) -> Any:
        recorder = self._recorder
        if recorder.packed:
            args, kwargs = recorder.packed.on_fakes(args, kwargs)
        given = tuple(map(recorder.operand, args)), tuple((key, recorder.operand(kwargs[key])) for key in kwargs)
        with recorder.paused():
            if (needed := self._needed(given, allows)) is None:
                return UNKNOWN
            inputs: Any = {number: self._real(recorder.inputs[number]) for number in needed[0]}
            if any(each is None for each in inputs.values()):
                return UNKNOWN
            values: Any = {}

            def resolved(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
                keywords = {key: execute.resolve(self._placed(each), {}, inputs, values) for key, each in kwargs}
                return [execute.resolve(self._placed(each), {}, inputs, values) for each in args], keywords

            for position in sorted(needed[1]):
                name, *operands = recorder.ops[position]
                results = execute.as_values(execute.call(name, *resolved(*operands)))
                values.update(enumerate(results, recorder.starts[position]))
            args, kwargs = resolved(*given)
            return function(*args, **kwargs)

    def _needed(self, given: Any, allows: Callable[[Any], bool]) -> tuple[set[int], set[int]] | None:
        """The inputs and the ops that lead to an op's operands, if each tensor on the way is allowed."""
        recorder = self._recorder
        bounds = enumerate(zip(recorder.starts, recorder.starts[1:], strict=False))
        makers = {number: position for position, (start, end) in bounds for number in range(start, end)}
        inputs, positions, waiting = set[int](), set[int](), list(_leaves(*given))
        while waiting:
            if isinstance(operand := waiting.pop(), torch.SymInt | torch.SymFloat):
                return None
            if type(operand) is not tuple:
                continue
            kind, number = operand
            if not allows(tensor := recorder.inputs[number].tensor if kind == "in" else recorder.values[number]):
                return None
            found = {position for position, storage in self._writes if storage == fakes.storage_id(tensor)}
            inputs.add(number) if kind == "in" else found.add(makers[number])
            for position in found - positions:
                name, *operands = recorder.ops[position]
                if not name.startswith("aten.") or ("empty" in name and self.guessed is None):
                    return None
                positions.add(position)
                waiting += _leaves(*operands)
        return inputs, positions

    def _real(self, source: Any) -> torch.Tensor | None:
        """A copy, since ops may write to it."""
        real = source.reads.values[source.read] if source.reads else source.literal
        if type(real) is not torch.Tensor or real.is_meta:
            return None
        if source.reads and self.guessed is None:
            index = source.reads.read(source.read, "test", _sizes_in)
            source.reads.expect(index, source.reads.values[index])
        return real.to(self._placed(real.device), copy=True)

    def _placed(self, operand: Any) -> Any:
        """Looking ahead works from guesses. A bad index is only an error on the CPU, and the end of a card's use."""
        is_ahead = self._recorder.watcher.namespaces.outside.is_ahead
        return torch.device("cpu") if is_ahead and type(operand) is torch.device else operand


def _leaves(args: Iterable[Operand], kwargs: Iterable[tuple[str, Operand]] = ()) -> Iterator[Operand]:
    for each in (*args, *(value for _, value in kwargs)):
        yield from _leaves(each[1:]) if type(each) is tuple and each[0] == "list" else (each,)


def _is_listing(frame: FrameType) -> bool:
    return frame.f_code.co_name == "tolist" and frame.f_globals.get("__name__") == FakeTensor.__module__


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= _MAX_ELEMENTS


def _holds_sizes(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and fakes.hint(tensor.numel()) <= _MAX_INTEGERS


def _sizes_in(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return tuple(tensor.flatten().tolist()) if _holds_sizes(tensor) else None
