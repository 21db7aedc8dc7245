"""Decides whether the engine may run on this torch and this Python. Light enough to import at the host's start."""

import functools
import importlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import private
from .errors import first_line
from .report import prerequisites
from .report.stats import log

# The releases that `dev.py test` or `dev.py stack` has passed on.
TESTED = {"torch": ("2.11", "2.16"), "Python": ("3.10", "3.13", "3.14")}


def _releases() -> dict[str, str]:
    import torch

    return {"torch": ".".join(str(torch.__version__).split(".")[:2]), "Python": "{}.{}".format(*sys.version_info)}


def is_tested() -> bool:
    return all(release in TESTED[name] for name, release in _releases().items())


@functools.cache
def problem(always: bool = False) -> str | None:
    """Why the host has to run everything, if it has to. On a tested stack only the imports are tried."""
    try:
        importlib.import_module(".api", __package__)
        if always or not is_tested():
            # On a thread that has none of the caller's modes.
            with ThreadPoolExecutor(1, "kiln-self-test") as thread:
                thread.submit(_try_engine).result()
    except Exception as error:
        log.debug("Kiln's self-test failed", exc_info=True)
        stack = " and ".join(f"{name} {release}" for name, release in _releases().items())
        return (
            f"Kiln's self-test failed on {stack} ({first_line(error)}), so models run as usual. "
            f"Update Kiln, or use torch {TESTED['torch'][-1]}."
        )
    return None


def examine() -> tuple[dict[str, str], list[str]]:
    """For the doctor."""
    found = None if prerequisites.missing_packages() else problem(always=True)
    result = "not run" if prerequisites.missing_packages() else "failed" if found else "passed"
    return {"Self-test": f"{result}, on {'a tested' if is_tested() else 'an untested'} stack"}, [found] if found else []


def _forward(block: Any, x: Any, patch: Any) -> Any:
    y = block.layer(block.norm(x)) * block.gain + SETTINGS["shift"]  # type: ignore[name-defined] # noqa: F821
    x += patch(y).tanh()
    return x


def _pure(y: Any) -> Any:
    return y.sin()


def _patch(y: Any) -> Any:
    return y * float(y.abs().max())


def _try_engine() -> None:
    """A graph has to run, and to follow each kind of change. The interpreter serves it, so this needs no compiler."""
    import torch
    from torch import nn

    from .ir import flags
    from .options import Options
    from .runtime.engine import Engine, Setup
    from .runtime.runner import Runner
    from .trace.host import Host

    private.check("cuda" if torch.cuda.is_available() else "cpu")
    if flags.global_hooks():
        # No block would be traced, on any torch.
        return
    # Kiln does not follow its own code, so these functions get a module of their own.
    namespace: dict[str, Any] = {"__name__": "kiln_self_test", "SETTINGS": {"shift": 1}}
    forward, pure, patch = (types.FunctionType(each.__code__, namespace) for each in (_forward, _pure, _patch))
    kind = type("Block", (nn.Module,), {"forward": forward, "__module__": "kiln_self_test"})
    generator = torch.Generator()

    def noise(*shape: int) -> Any:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    block = kind()
    block.norm, block.layer, block.gain = nn.LayerNorm(8, dtype=torch.float32), nn.Linear(8, 8, device="meta"), 0.5
    block.layer.weight, block.layer.bias = nn.Parameter(noise(8, 8)), None
    call: list[Any] = [noise(3, 8), pure]
    changes = {
        "a first call": lambda: None,
        "another weight": lambda: setattr(block.layer, "weight", nn.Parameter(noise(8, 8))),
        "another setting": lambda: setattr(block.norm, "eps", 1.0),
        "another global": lambda: namespace["SETTINGS"].update(shift=2),
        "another size": lambda: call.__setitem__(0, noise(5, 8)),
        "a call-out": lambda: call.__setitem__(1, patch),
    }
    run = Runner(Host(), block, Setup(Options(sizes="per-resolution"), engine=Engine(), is_trial=True))
    with torch.no_grad():
        for name, change in changes.items():
            change()
            # The third call has a quick guard.
            for _ in range(3):
                with run.step("self-test", torch.device("cpu")):
                    actual = block(call[0].clone(), call[1])
                if run.summary.eager_calls or not run.summary.graph_calls:
                    raise RuntimeError(f"no graph ran for {name}. {run.summary}")
                if not torch.allclose(actual, block(call[0].clone(), call[1]), atol=1e-4):
                    raise RuntimeError(f"a graph gave a wrong result after {name}")
