"""What takes a kernel's place while two ways to run a step are compared, so that the kernel gets no extra call."""

import zlib
from typing import Any

import torch

from ..private import tree_leaves
from . import calling
from .callees import CallOut
from .outcomes import Outcome


def exists_for(call_out: CallOut) -> bool:
    """A function has to be a kernel that only returns new tensors of floats. An operator may be called again."""
    if not (call_out.callee and (outcome := call_out.outcome)):
        return not call_out.callee
    does_more = outcome.edits or outcome.keeps or outcome.writes_elsewhere or outcome.form[0] == "raises"
    gives_floats = bool(outcome.types) and all(dtype.is_floating_point for _, _, dtype, _ in outcome.types)
    return call_out.callee.is_native and gives_floats and not does_more


def result(outcome: Outcome, call: Any) -> Any:
    """It depends on every number and tensor that is passed, so a wrong argument shows in what follows."""
    if not calling.has_only_tensors(call):
        raise TypeError("a kernel is passed more than tensors and plain values")
    leaves = tree_leaves([call[0], sorted(call[1].items())])
    plain = zlib.crc32(repr([each for each in leaves if not isinstance(each, torch.Tensor)]).encode()) / 2**32
    made = []
    for shape, strides, dtype, device in outcome.types:
        total = torch.full(shape, plain, dtype=dtype, device=device)
        for number, tensor in enumerate(each for each in leaves if isinstance(each, torch.Tensor) and total.numel()):
            for part in tensor.flatten().split(total.numel()):
                total.view(-1)[: len(part)].add_(part.to(total).tanh(), alpha=1 / (number + 1))
        made.append(total.new_empty_strided(shape, strides).copy_(total))
    return outcome.result(made, call)
