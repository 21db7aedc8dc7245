"""The Python API where the engine has failed its self-test. Models run as usual, and one warning says why."""

import functools
from collections.abc import Iterable
from typing import Any

from . import self_test, settings
from .errors import Code, KilnError
from .hosts.diffusers import arguments
from .report import text as reporting
from .report.reasons import Reason
from .report.stats import Stats, log
from .store import cache

__all__ = ["KilnError"]


@functools.cache
def _warn() -> None:
    log.warning("%s", self_test.problem())


def _left_alone(given: Any, options: arguments.GivenOptions) -> Any:
    if (chosen := arguments.read(options)) and chosen.on_failure == "stop":
        raise KilnError(f"{self_test.problem()} Set on_failure to 'fall back' to run without Kiln.")
    _warn()
    return given


def compile_module(module: Any, *, options: arguments.GivenOptions = None) -> Any:
    return _left_alone(module, options)


def compile_pipe(pipe: Any, *, options: arguments.GivenOptions = None, **unused: Any) -> Any:
    return _left_alone(pipe, options)


def load_pipe(pipe: Any, *folder: Any, **unused: Any) -> Any:
    return _left_alone(pipe, None)


def save_pipe(pipe: Any, *folder: Any, **unused: Any) -> None:
    _warn()


def wait_until_built(timeout: float | None = None) -> bool:
    return True


def uncompile_module(module: Any) -> Any:
    return module


def uncompile_pipe(pipe: Any) -> Any:
    return pipe


def free_cache(*, disk: bool = False) -> dict[str, int]:
    return {"pool_bytes": 0, "graphs": 0, "disk_bytes": cache.clear() if arguments.switch("disk", disk) else 0}


def status() -> dict[str, Any]:
    stats = Stats()
    stats.record_fallback("every model", Reason(Code.UNSUPPORTED, str(self_test.problem())), "")
    state = {"counters": stats.counters(), "fallbacks": stats.fallbacks(), "pool": {"bytes": 0, "devices": {}}}
    disk = {"path": str(settings.cache_dir()), "bytes": cache.size()}
    return (
        state
        | stats.alerts()
        | {"evictions": 0, "disk": disk, "graphs": [], "gains": [], "int8": [], "shares": [], "compiling": 0}
    )


def report(recent_runs: Iterable[str] = ()) -> str:
    return reporting.report(status(), recent_runs)
