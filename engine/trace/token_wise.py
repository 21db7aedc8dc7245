"""Finds a block's children that treat each token by itself and are wide inside, as a feed-forward is.

Such a child gives the same result on its tokens in chunks, and needs a part of the memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import Code
from ..ir import execute, fakes
from ..ir.program import CALL_OUT, Op, Operand, tensor_operands
from ..ir.values import operands_of
from ..private import FakeTensor, tree_leaves
from .host import Host
from .refusal import Uncapturable
from .signature import Trace
from .tracer import Tracer, known_from

CHUNKS = 4
_WIDER = 2
# By an operator's name. These keep each row, and their sizes are those of the call.
_VIEWS = frozenset("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as".split())
_ELEMENTWISE = frozenset("to _to_copy type_as contiguous clone detach alias dropout quantize_fp8".split())
# Which argument has the rows. The others are weights.
_PRODUCTS = dict.fromkeys("linear mm matmul _scaled_mm _scaled_mm_v2 _int_mm int8_linear".split(), 0) | {"addmm": 1}
# Where the argument that names their dimension stands.
_ALONG = {"chunk": 2, "split": 2, "split_with_sizes": 2, "slice": 1, "narrow": 1, "cat": 1, "glu": 1}


def chunks_of(x: torch.Tensor) -> list[torch.Tensor]:
    tokens = x.size(-2)
    step = (tokens + CHUNKS - 1) // CHUNKS
    bounds = [*(step * number for number in range(CHUNKS)), tokens]
    return [x[..., bounds[number] : bounds[number + 1], :].contiguous() for number in range(CHUNKS)]


def parts_of(host: Host, module: torch.nn.Module, args: Any, kwargs: dict[str, Any], exact: Trace) -> list[str] | None:
    """Their paths. The answer holds for all calls that match `exact`. None if the weights could not be gathered."""
    prober = _Prober(host, module, args, kwargs, known_from(exact))
    try:
        prober.run(describing=False)
        return [path for path, child in module.named_modules() if path and id(child) in prober.found]
    except Uncapturable as ending:
        return None if (prober.recorder.refusal or ending.reason).code in (Code.OUT_OF_MEMORY, Code.HOST_FAILED) else []
    finally:
        prober.release()


def _written(op: Op) -> list[Operand]:
    name, args, kwargs = op
    declared = execute.operator(name)._schema.arguments
    named = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    written = (named.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write)
    return list(tensor_operands(("list", *written)))


class _Span(NamedTuple):
    """One call of a child."""

    layer: Any
    call: Callable[..., Any]
    x: Any
    result: Any
    positions: range


class _Prober(Tracer):
    def _call(self) -> Any:
        self.found: set[int] = set()
        self._spans: list[_Span] = []
        self.proxies.around_layer = lambda index, call: functools.partial(self._noted, self.reads.values[index], call)
        returned = super()._call()
        self.proxies.around_layer = None
        spans, refused = self._spans[::-1], set[int]()
        for span in spans:
            is_inside = any(
                id(each.layer) in self.found and each is not span and span.positions.start in each.positions
                for each in spans
            )
            (self.found if not is_inside and self._can_chunk(span) else refused).add(id(span.layer))
        self.found -= refused
        self._spans.clear()
        return returned

    def _noted(self, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start, before = len(self.recorder.ops), self._stored()
        result = call(*args, **kwargs)
        # What it stores would be the last chunk's.
        stores = list(map(id, before)) != list(map(id, self._stored()))
        x = args[0] if len(args) == 1 and not (kwargs or stores) else None
        self._spans.append(_Span(layer, call, x, result, range(start, len(self.recorder.ops))))
        return result

    def _stored(self) -> list[Any]:
        return self.recorder.unwatched(lambda: tree_leaves(self.proxies.changes()))  # type: ignore[no-any-return]

    def _can_chunk(self, span: _Span) -> bool:
        with self.recorder.paused():
            if not self._is_token_wise(span):
                return False
            steps = self._steps(span)
        # Its code may have looked at the number of tokens.
        for chunk in {each.size(-2): each for each in chunks_of(span.x)}.values():
            self._noted(span.layer, span.call, chunk)
            with self.recorder.paused():
                if not self._is_token_wise(other := self._spans[-1]) or self._steps(other) != steps:
                    return False
        return True

    def _tensor(self, operand: Operand) -> Any:
        return self.recorder.values[operand[1]] if operand[0] == "val" else self.recorder.inputs[operand[1]].tensor

    def _is_token_wise(self, span: _Span) -> bool:
        recorder, x, result = self.recorder, span.x, span.result
        if (
            type(x) is not FakeTensor
            or type(result) is not FakeTensor
            or "forward" in getattr(span.layer, "__dict__", ())
        ):
            return False
        if x.dim() < 2 or x.shape[:-1] != result.shape[:-1] or not x.numel():
            return False
        rows, with_rows, widest = x.numel() // x.size(-1), {recorder.operand(x)}, 0
        first = recorder.starts[span.positions.start]
        made_before = {fakes.storage_id(each) for each in (x, *recorder.values[:first]) if each is not None}
        for position in span.positions:
            if (op := recorder.ops[position])[0] == CALL_OUT:
                return False
            if any(
                each not in with_rows or fakes.storage_id(self._tensor(each)) in made_before for each in _written(op)
            ):
                return False
            if with_rows.isdisjoint(operands_of(op)):
                continue
            made = [("val", number) for number in range(*recorder.starts[position : position + 2])]
            results = list(map(self._tensor, made))
            if not all(each is not None and each.dim() and each.numel() == rows * each.size(-1) for each in results):
                return False
            if not self._keeps_rows_apart(op, with_rows):
                return False
            with_rows.update(made)
            widest = max([widest, *(each.size(-1) for each in results)])
        is_new = recorder.operand(result) in with_rows and fakes.storage_id(result) not in made_before
        return is_new and result.is_contiguous() and widest >= _WIDER * max(x.size(-1), result.size(-1))

    def _keeps_rows_apart(self, op: Op, with_rows: set[Operand]) -> bool:
        """For an op whose results have as many rows as its arguments."""
        (name, args, _), operator = op, execute.operator(op[0])
        short, operands = name.split(".")[1], list(operands_of(op))
        if short in _PRODUCTS:
            others = [each for each in operands if each != args[_PRODUCTS[short]]]
            # The first of the others is the matrix. A bias or a scale for each token would not fit a chunk.
            return with_rows.isdisjoint(others) and all(self._tensor(each).dim() <= 2 for each in others)
        if not all(each in with_rows or self._tensor(each).shape[:-1].numel() == 1 for each in operands):
            return False
        if short in ("layer_norm", "rms_norm"):
            return len(args[1]) == 2 and with_rows.isdisjoint(operands[1:])
        if short in _ALONG:
            dim = next(iter(args[_ALONG[short] :]), dict(op[2]).get("dim", 0))
            return dim in (-1, self._tensor(next(tensor_operands(args[0]))).dim() - 1)
        plain = getattr(getattr(torch.ops.aten, short.rstrip("_"), None), operator._overloadname, operator)
        return short in _VIEWS | _ELEMENTWISE or torch.Tag.pointwise in (*operator.tags, *plain.tags)

    def _steps(self, span: _Span) -> list[Any]:
        """Equal for two calls that compute the same function of a row."""
        recorder, x = self.recorder, self.recorder.operand(span.x)
        first = recorder.starts[span.positions.start]

        def named(operand: Operand) -> Any:
            if operand == x:
                return "x"
            match operand:
                case ("val", int(number)) if number >= first:
                    return "made", number - first
                case ("in", int(number)) if (literal := recorder.inputs[number].literal) is not None:
                    return literal.tolist()
            return tuple(map(named, operand)) if type(operand) is tuple else operand

        return [
            (name, named(args[0])) if name.split(".")[1] in _VIEWS else (name, named(args), named(kwargs))
            for name, args, kwargs in (recorder.ops[position] for position in span.positions)
        ]
