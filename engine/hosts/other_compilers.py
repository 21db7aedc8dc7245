"""Notices torch.compile on a model. Kiln then steps aside, since Dynamo must not trace it."""

from typing import Any

import torch
from torch import nn

_SLOT = "_compiled_call_impl"


def _is_compiled(function: Any) -> bool:
    # Dynamo's wrappers for `torch.compiler.disable` have the first too.
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def is_in_use(root: nn.Module) -> bool:
    """Whether the model or a part of it is compiled, in place, as a copy or through its `forward`."""
    for module in root.modules():
        own = vars(module)
        if own.get(_SLOT) or "_orig_mod" in module._modules or _is_compiled(own.get("forward")):
            return True
    return False


def is_running() -> bool:
    """Whether this thread is inside a call of compiled code, in which Dynamo takes up each new frame."""
    return torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (
        None,
        False,
    )
