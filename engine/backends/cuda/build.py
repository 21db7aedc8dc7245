"""Builds a GPU graph: Inductor's Python wrapper, and each of its Triton kernels with the cubins.

Torch's own artifact unpacks into the temporary folder, and tunes and assembles again wherever that is gone.
"""

import pickle
import re
from pathlib import Path
from typing import Any

from ...ir.program import Program
from ...ir.sizes import Expr
from ...private import AsyncCompile, PyCodeCache, config
from .. import wrapper
from ..cpu import toolchain
from ..inductor import FxGraph
from .choices import offered_in
from .load import StoredKernel

_CONFIG = {
    # A kernel's name becomes a file's, and one that lists its operators can pass Windows' 260 characters.
    "triton.descriptive_names": False,
    # Each rounding counts as two operators. At the default of 30, a norm with its rotation would be cut in two.
    "realize_opcount_threshold": 100,
}
_AUTOTUNING = (
    "max_autotune",
    "coordinate_descent_tuning",
    "triton.autotune_pointwise",
    "triton.autotune_at_compile_time",
)


def build(program: Program, autotune: bool) -> tuple[dict[str, Any], list[Expr]]:
    fx, settings = FxGraph(program), _CONFIG | dict.fromkeys(_AUTOTUNING, autotune)
    source, constants = fx.lower(settings)
    source = re.sub(r"torch\.ops\.kiln\.(joined_linear|int8_attention)\.default\(", r"\1(", source)
    parts = wrapper.split(offered_in(source, program))
    with config.patch(settings | {"compile_threads": 1}):
        kernels = {name: tuple(_built(*arguments)) for name, arguments in parts.triton.items()}
    code = {
        "wrapper": parts.wrapper,
        # A block on a GPU may still do some arithmetic on the CPU.
        "functions": parts.functions,
        "libraries": {"graph": toolchain.graph_library(parts.cpp)} if parts.functions else {},
        "constants": pickle.dumps(constants),
        "kernels": kernels,
        "sizes": len(program.symbols),
    }
    return code, fx.assumptions()


def _built(name: str, source: str, device: str) -> StoredKernel:
    kernel = getattr(PyCodeCache.load(source), name)
    if not kernel.launchers:
        AsyncCompile().triton(name, source, device)
    # What max-autotune has settled on may be none of the settings that it started from.
    settled = [launcher.config for launcher in kernel.launchers]
    if settled != [result.config for result in kernel.compile_results]:
        kernel.compile_results = [kernel._precompile_config(each) for each in settled]
    kernel.inductor_meta["coordinate_descent_tuning"], kernel.save_cache_hook = False, None
    binaries = list(map(_binary, kernel.compile_results))
    before = kernel.prepare_for_pickle()
    try:
        return StoredKernel(name, source, pickle.dumps(kernel), binaries)
    finally:
        kernel.restore_after_unpickle(before)


def _binary(result: Any) -> bytes | None:
    """Torch's launcher reads it from a file. Triton's own, which few kernels need, has it in the pickle."""
    if not hasattr(result, "reload_cubin_path"):
        return None
    result.reload_cubin_path()
    return Path(result.kernel.cubin_path).read_bytes()
