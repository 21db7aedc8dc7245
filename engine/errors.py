"""What can go wrong, by who has to deal with it."""

import enum
import errno
import os
import re
import signal
import subprocess
from typing import Any


class Code(enum.Enum):
    """Why the host runs a block. Remedies are looked up by this, and never by a message's words."""

    FOREIGN_CODE = enum.auto()
    FOREIGN_WEIGHTS = enum.auto()
    NATIVE_CODE = enum.auto()
    UNTRACEABLE_CALL = enum.auto()
    UNTRACEABLE = enum.auto()
    NOTHING_TO_COMPUTE = enum.auto()
    CHANGING = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    HOST_FAILED = enum.auto()
    COMPILER = enum.auto()
    TOOLCHAIN = enum.auto()
    NOT_BUILT = enum.auto()
    UNSUPPORTED = enum.auto()
    WRONG_RESULT = enum.auto()
    AUDIT = enum.auto()
    SLOWER = enum.auto()
    INTERNAL = enum.auto()


class KilnError(RuntimeError):
    """Something for the user to put right. The message names the cause and the remedy."""


class CompileError(KilnError):
    """A graph could not be built, loaded or trusted."""

    code = Code.COMPILER


class RejectedError(CompileError):
    """The compiler failed on a program, and would again."""


class PassingError(CompileError):
    """The compiler failed for the state of the machine, such as a full disk."""


class ToolchainError(CompileError):
    """No graph at all can be built for a device until the user installs something."""

    code = Code.TOOLCHAIN


class NotBuiltError(CompileError):
    """A graph is missing, and the options forbid building it."""

    code = Code.NOT_BUILT


class UnsupportedError(CompileError):
    """Kiln cannot work with this device or this host, whatever is installed."""

    code = Code.UNSUPPORTED


class WrongResultError(CompileError):
    """A graph disagreed with the host's own block."""

    code = Code.WRONG_RESULT


class AuditError(CompileError):
    """A graph that had been verified, and has served calls, disagreed with the host's own block."""

    code = Code.AUDIT


class InternalError(CompileError):
    """Kiln's own code has raised, as it may on a torch that has moved something."""

    code = Code.INTERNAL


class WorkerLostError(CompileError):
    """The compiler's process died or hung, which may not happen a second time."""


class GatherError(KilnError):
    """The host failed to hand over a block's weights, which is no fault of the graph."""


class GraphFileError(KilnError):
    """A saved graph file cannot be written or used."""


# Torch's allocator on a CPU, Triton, cuBLAS and cuDNN raise a plain RuntimeError.
_NO_MEMORY = re.compile("DefaultCPUAllocator|out of memory|ALLOC(ATION)?_FAILED")
# A compiler's own process can only speak. These are beside what the system says of any error or signal.
_COMPILER_BROKE = ("fatal error", "internal compiler error")


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def is_passing(error: BaseException, device: Any) -> bool:
    """Whether a build for this device has failed for the state of the machine."""
    import torch

    signals = filter(None, map(signal.strsignal, signal.valid_signals()))
    words = (*_COMPILER_BROKE, *map(os.strerror, errno.errorcode), *signals)
    cause: BaseException | None = error
    while cause:
        # What a process has said is unknown if it was not captured.
        is_unexplained = isinstance(cause, subprocess.SubprocessError) and not getattr(cause, "output", None)
        if isinstance(cause, OSError | ImportError | torch.AcceleratorError) or is_out_of_memory(cause):
            return True
        if is_unexplained or any(each in str(cause) for each in words):
            return True
        cause = cause.__cause__ or cause.__context__
    try:
        # A driver that has failed, or a card that another process holds, fails this too.
        return not torch.ones(1, device=device).item()
    except Exception:
        return True


def first_line(error: BaseException) -> str:
    """An error in a form that fits on a node."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0][:300] if lines else ""
    return text if isinstance(error, KilnError) else f"{type(error).__name__}: {text}"
