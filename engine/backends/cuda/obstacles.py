"""What keeps a program from being captured.

Trying would not tell. Work that escapes a capture leaves a result behind that passes for the first replay's, or it
touches memory that the graph does not have yet, which ends the process.
"""

import re

import torch

from ...ir.program import Program
from . import int8_attention

# Solvers read their status back.
_WAITS = re.compile(r"aten\.(linalg_(?!\w*norm|cross|vecdot|matmul)|p?inverse|cholesky|svd|qr|lu_|det\.|(s?log)det)")
# Their operators launch on the current stream. Many an extension takes the default one.
_FOLLOW_THE_STREAM = frozenset("aten prim prims comfy_kitchen flash_attn torchao torchvision".split())


def first_in(program: Program) -> str | None:
    """For one whose inputs are all on its card."""
    if dict(program.flags).get(int8_attention.FLAG) == int8_attention.SAGE:
        return "SageAttention's kernels cannot be captured"
    card = program.device
    for name, args, kwargs in program.ops:
        if _WAITS.match(name):
            return f"{name} waits for the device"
        if name.partition(".")[0] not in _FOLLOW_THE_STREAM:
            return f"{name} is not known to be fit for a capture"
        for device in (each for each in (*args, *dict(kwargs).values()) if isinstance(each, torch.device)):
            if device.type != card.type or device.index not in (None, card.index):
                return f"part of it is computed on {device}"
    return None
