"""Suites that run ComfyUI in their own process, where all contenders share one copy of the weights."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

from devkit.host import import_host
from devkit.models import FAMILIES, Case, load_case
from devkit.paths import import_kiln

from . import scale

# Full depth and the least width that the host allows, so that Python is the whole cost.
_NARROW = {
    "sd15": dict(model_channels=32, channel_mult=[1] * 4, context_dim=32),
    "sdxl": dict(model_channels=64, channel_mult=[1] * 3, context_dim=32),
    "flux": dict(
        hidden_size=32, num_heads=2, axes_dim=[4, 6, 6], context_in_dim=32, depth=19, depth_single_blocks=38
    ),
}  # fmt: skip


def isolated(suite: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """In a new process, with empty caches."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_with_host, folder, suite, *args).result()


def _with_host(folder: str, suite: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    os.environ.update(KILN_CACHE_DIR=f"{folder}/cache", KILN_KEY_FILE=f"{folder}/key", TORCHINDUCTOR_CACHE_DIR=folder)
    import_kiln()
    import_host(args=("--cpu", "--use-pytorch-cross-attention"))
    return suite(*args)


def variant(family: str, dtype: Any = None, **changes: Any) -> Case:
    """Built without a file unless it is quantised: on a CPU the host's loader would compute half precision in fp32."""
    name = f"{family}_{changes.get('quantisation', 'variant')}"
    FAMILIES[name] = replace(FAMILIES[family], has_file="quantisation" in changes, **changes)
    return load_case(name, dtype=dtype)


def narrow(family: str) -> Case:
    if scale.choose(False, True):
        return load_case(family)
    config = FAMILIES[f"{family}_full"].config | _NARROW[family]
    return variant(f"{family}_full", config=config, text_width=32, tokens=8)


def compiled(model: Any, mode: str = "default", precision: str = "exact") -> Any:
    from kiln.engine.hosts.comfy.display import Display
    from kiln.engine.hosts.comfy.model import patch
    from kiln.engine.options import Options
    from kiln.engine.runtime.engine import Setup

    return patch(model.clone(), Setup(Options(mode, sizes="per-resolution", precision=precision)), Display())


def step_seconds(case: Case, model: Any, steps: int, **settings: Any) -> float:
    ticks: list[float] = []
    case.sample(model, steps=steps, callback=lambda *_: ticks.append(time.perf_counter()), **settings)
    return (ticks[-1] - ticks[0]) / (steps - 1)


def require_graphs() -> None:
    """Blocks that fell back would be timed as if they were Kiln's."""
    import kiln

    status = kiln.status()
    # One that was set aside for being slower counts as Kiln's, since users get that too.
    if any(row["code"] != "slower" for row in status["fallbacks"]) or not status["counters"]["graph_calls"]:
        raise RuntimeError(f"Some blocks did not run through graphs: {status['fallbacks']}")
