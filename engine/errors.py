"""What can go wrong, by who has to deal with it."""

import enum
import errno
import os
import signal
import subprocess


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


_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "ALLOCATION_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Torch and its libraries have no one class for it."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


# Beside what the system itself says of any error or signal.
_PASSING = (
    *_NO_MEMORY, "memory exhausted", "out of heap space", "not enough space", "internal compiler error", "fatal error",
    "CUDA error", "CUDA driver", "CUDA-capable", "HIP error",
)  # fmt: skip


def _systems_words() -> list[str]:
    signals = (signal.strsignal(number) for number in signal.valid_signals())
    return [*map(os.strerror, errno.errorcode), *filter(None, signals)]


def is_passing(error: BaseException) -> bool:
    """Whether a build has failed for the state of the machine. A compiler's own process can only say so in words."""
    cause: BaseException | None = error
    while cause:
        # What a process has said is unknown if it was not captured.
        is_unexplained = isinstance(cause, subprocess.SubprocessError) and not getattr(cause, "output", None)
        if isinstance(cause, OSError | ImportError) or is_unexplained or is_out_of_memory(cause):
            return True
        if any(words in str(cause) for words in (*_PASSING, *_systems_words())):
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def first_line(error: BaseException) -> str:
    """An error in a form that fits on a node."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0][:300] if lines else ""
    return text if isinstance(error, KilnError) else f"{type(error).__name__}: {text}"
