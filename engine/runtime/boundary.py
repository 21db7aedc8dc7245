"""The way back to the host, for whatever Kiln's own code raises."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import CompileError, GatherError, InternalError, KilnError, first_line
from ..report.reasons import without_addresses
from ..report.stats import log
from ..trace.host import Host

ResultT = TypeVar("ResultT")


def as_failure(host: Host, error: Exception) -> CompileError:
    """Raises a Cancel, and the errors that are meant for the user."""
    if host.is_cancel(error) or (isinstance(error, KilnError) and not isinstance(error, CompileError | GatherError)):
        raise error
    if isinstance(error, CompileError):
        return type(error)(str(error))
    log.debug("Kiln failed, and leaves the work to the host", exc_info=error)
    return InternalError(f"Kiln itself failed ({without_addresses(first_line(error))})")


def around(
    host: Host,
    kilns: Callable[[Callable[[], ResultT]], ResultT],
    hosts: Callable[[], ResultT],
    report: Callable[[CompileError], None],
) -> ResultT:
    """Calls `kilns`, which may call `hosts`. Wherever the first fails, the second runs once and has the last word."""
    ended: dict[str, Any] = {}

    def inner() -> ResultT:
        try:
            ended["result"] = hosts()
        except Exception as error:
            ended["error"] = error
            raise
        return ended["result"]  # type: ignore[no-any-return]

    try:
        try:
            return kilns(inner)
        except Exception as error:
            if "error" in ended:
                raise ended["error"] from ended["error"].__cause__
            failure = as_failure(host, error)
        harmlessly(report, failure)
        return ended["result"] if ended else hosts()  # type: ignore[no-any-return]
    finally:
        # A traceback holds this frame.
        ended.clear()


def harmlessly(work: Callable[..., None], *args: Any) -> None:
    """For what the image does not depend on, such as a report. With `on_failure: stop` that raises on purpose."""
    try:
        work(*args)
    except KilnError:
        raise
    except Exception:
        log.exception("Kiln failed in work that does not affect the image")
