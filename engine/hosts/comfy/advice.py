"""Remedies that hold only for some ways of starting the host."""

from comfy.cli_args import args

from ...errors import Code
from ...report.reasons import Reason

_CHUNKED_ATTENTION = ("use_split_cross_attention", "use_quad_cross_attention")


def remedy(reason: Reason) -> str | None:
    flag = next((name for name in _CHUNKED_ATTENTION if getattr(args, name, False)), None)
    if reason.code is Code.UNTRACEABLE_CALL and flag and not reason.pack:
        return f"Start ComfyUI without --{flag.replace('_', '-')} to compile this block."
    return None
