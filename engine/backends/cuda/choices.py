"""The calls of a GPU graph that have several candidates. Generated code calls `Choices` by its methods' names."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ... import settings
from ...ir.distance import agree
from ...ir.execute import with_strides
from ...ir.program import ATTENTION_BACKENDS, Program
from ...private import addmm_activation, gelu_
from ..tuner import Tuner

Candidates = dict[str, Callable[..., Tensor]]

_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_MAX_LAYOUTS = 256


def offered_in(source: str, program: Program) -> str:
    """Inductor's code for a program, with those calls going through `choices`."""
    source = source.replace("torch.ops.kiln.linear_gelu.default(", "choices.linear_gelu(")
    if not leaves_attention_open(program):
        return source
    call = rf"torch\.ops\.aten\._scaled_dot_product_({'|'.join(_ATTENTION)})_attention\.default\("
    return re.sub(call, r"choices.attention('\1', ", source)


def leaves_attention_open(program: Program) -> bool:
    """False if the user has ruled out a kernel, or asked for one by name or for determinism."""
    wanted = {str(int(kind)) for kind in _ATTENTION.values()}
    allowed = [dict(kwargs).get(ATTENTION_BACKENDS, ()) for name, _, kwargs in program.ops if "attention" in name]
    return (
        bool(allowed)
        and not torch.version.hip
        and all(map(wanted.issubset, allowed))
        and not dict(program.flags).get("deterministic")
    )


class Choices:
    """Of one graph. A layout keeps its first choice for as long as the graph is loaded."""

    def __init__(self, tuner: Tuner, card: torch.device) -> None:
        # A graph may span cards, but the tuner's clock runs on one.
        self._tuner, self._card = tuner, card
        self._chosen: dict[Any, Callable[..., Tensor]] = {}

    def attention(self, own: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, ...]:
        if rest and isinstance(rest[0], Tensor):
            # With a mask.
            return _operator(own)(q, k, v, *rest, **named)  # type: ignore[no-any-return]
        key = own, q.dtype, q.shape, q.stride(), k.shape, k.stride(), v.shape, v.stride(), *rest, *named.items()
        if (chosen := self._chosen.get(key)) is None:
            kind = own, q.shape[-1], *map(_magnitudes, (q, k, v)), *rest, *named.items()
            chosen = self._choose(key, kind, _attention_kernels(own, q, k, v, rest, named), q, k, v)
        return (chosen(q, k, v),)

    def linear_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        key = x.dtype, x.shape, weight.shape
        chosen = self._chosen.get(key) or self._choose(
            key, (_magnitudes(x), weight.shape), _LINEAR_GELU, x, weight, bias
        )
        return chosen(x, weight, bias)

    def _choose(self, key: Any, kind: Any, candidates: Candidates, *tensors: Tensor) -> Callable[..., Tensor]:
        """Layouts of one kind share a measurement, so that a new size seldom needs one."""
        name = None
        if len(candidates) > 1 and "tuning" not in settings.disabled():
            name = self._tuner.recall(kind)
            if name not in candidates and self._tuner.is_allowed and tensors[0].device == self._card:
                calls = {name: functools.partial(each, *tensors) for name, each in candidates.items()}
                name = self._tuner.choose(kind, calls, _agrees)
        if len(self._chosen) >= _MAX_LAYOUTS:
            del self._chosen[next(iter(self._chosen))]
        return self._chosen.setdefault(key, candidates.get(name or "") or next(iter(candidates.values())))


def _magnitudes(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.is_contiguous(), *(size.bit_length() for size in tensor.shape)


def _agrees(result: Tensor, expected: Tensor) -> bool:
    # Each of the two has its own rounding.
    return agree(result, expected, roundings=2)


def _operator(kind: str) -> Any:
    return getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default


def _attention_kernels(own: str, q: Tensor, k: Tensor, v: Tensor, rest: Any, named: dict[str, Any]) -> Candidates:
    """They hold none of these tensors."""
    operator = _operator(own)
    candidates: Candidates = {f"{own} attention": lambda *tensors: operator(*tensors, *rest, **named)[0]}
    given = dict(zip((each.name for each in operator._schema.arguments[3:]), rest, strict=False)) | named
    if given.get("is_causal") or given.get("dropout_p") or q.shape[1] != k.shape[1]:
        return candidates
    blanks = (torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta") for each in (q, k, v))
    strides = operator(*blanks, *rest, **named)[0].stride()
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    for kind in _ATTENTION:
        if kind != own and getattr(torch.backends.cuda, f"can_use_{kind}_attention")(parameters):
            candidates[f"{kind} attention"] = functools.partial(_attend, kind, given.get("scale"), strides)
    return candidates


def _attend(kind: str, scale: float | None, strides: tuple[int, ...], *tensors: Tensor) -> Tensor:
    """The kernels that follow were built for the strides that the graph's own choice gives."""
    return with_strides(_operator(kind)(*tensors, *(() if kind == "flash" else (None, False)), scale=scale)[0], strides)


def gelu_afterwards(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return gelu_(torch.addmm(bias, x, weight.t()), approximate="tanh")  # type: ignore[no-any-return, attr-defined]


def _gelu_as_epilogue(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLASLt's, which is the tanh approximation."""
    return addmm_activation(bias, x, weight.t(), use_gelu=True)


_LINEAR_GELU: Candidates = {"a separate GELU": gelu_afterwards, "a GELU epilogue": _gelu_as_epilogue}
