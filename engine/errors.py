"""What can go wrong, by who has to deal with it."""


class KilnError(RuntimeError):
    """Something for the user to put right. The message names the cause and the remedy."""


class CompileError(KilnError):
    """A graph could not be built, loaded or trusted."""


class ToolchainError(CompileError):
    """No graph at all can be built for a device until the user installs something."""


class WorkerLostError(CompileError):
    """The compiler's process died or hung, which may not happen a second time."""


class GatherError(KilnError):
    """The host failed to hand over a block's weights, which is no fault of the graph."""


class GraphFileError(KilnError):
    """A saved graph file cannot be written or used."""


class Uncapturable(BaseException):
    """Ends a trace. Not an `Exception`, because model code catches those and takes another path."""


def first_line(error: BaseException) -> str:
    """An error in a form that fits on a node."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0][:300] if lines else ""
    return text if isinstance(error, KilnError | Uncapturable) else f"{type(error).__name__}: {text}"
