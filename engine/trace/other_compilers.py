"""Notices torch.compile on a model. Kiln then steps aside, since Dynamo must not trace it."""

import types
from typing import Any

import torch
from torch import nn

from ..private import get_eval_frame_callback

STEPPED_ASIDE = "torch.compile runs this model, and Kiln has stepped aside. To use Kiln, leave the other out."
_SLOT = "_compiled_call_impl"


def _is_compiled(function: Any) -> bool:
    # Dynamo's wrappers for `torch.compiler.disable` have the first too.
    marks = vars(function) if type(function) is types.FunctionType else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def is_in_use(root: nn.Module) -> bool:
    """Whether the model or a part of it is compiled, in place, as a copy or through a method."""
    pending, seen = [root], {id(root)}
    while pending:
        # Not through its methods, which packs make a compiled module hand on to the one inside.
        own = vars(pending.pop())
        if own.get(_SLOT) or "_orig_mod" in own["_modules"] or any(map(_is_compiled, own.values())):
            return True
        pending += [child for child in own["_modules"].values() if child is not None and id(child) not in seen]
        seen.update(map(id, own["_modules"].values()))
    return False


def is_running() -> bool:
    """Whether this thread is inside a call of compiled code, in which Dynamo takes up each new frame."""
    return torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() not in (
        None,
        False,
    )
