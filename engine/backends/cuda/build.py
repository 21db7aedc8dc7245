"""Builds a GPU graph: Inductor's Python wrapper, and each of its Triton kernels with the cubins.

Torch's own artifact unpacks into the temporary folder, and tunes and assembles again wherever that is gone.
"""

import math
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from ...ir.fakes import hints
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
_AUTOTUNING = ("max_autotune", "coordinate_descent_tuning", "triton.autotune_at_compile_time")
# Each launch setting to try is one more kernel to build. Under this many elements a kernel takes microseconds.
_WORTH_TUNING = 2**20
_LARGE = 2**26
_IMAGES_PER_WEIGHT = 2


def settings_for(program: Program, fx: FxGraph, autotune: bool) -> dict[str, Any]:
    activations = (tensor for index, tensor in enumerate(fx.tensors) if index not in program.weights)
    largest = max(map(_elements, activations), default=0)
    return {
        **_CONFIG,
        # One kernel for a video's queries and keys would hold both twice, to spare reading their small rotation again.
        **({"score_fusion_memory_threshold": largest // 2} if largest >= _LARGE else {}),
        **dict.fromkeys(_AUTOTUNING, autotune),
        "triton.autotune_pointwise": autotune or largest >= _WORTH_TUNING,
        "layout_optimization": _gains_from_channels_last(fx.graph),
    }


def build(program: Program, autotune: bool) -> tuple[dict[str, Any], list[Expr]]:
    fx = FxGraph(program)
    source, constants = fx.lower(settings := settings_for(program, fx, autotune))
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


def _elements(tensor: torch.Tensor) -> int:
    return math.prod(hints(tensor.shape))


def _gains_from_channels_last(graph: torch.fx.GraphModule) -> bool:
    """It spares cuDNN converting the images, and costs converting the weights at each call, since none is kept."""
    convolutions = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    convolutions += graph.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    images = weights = 0
    for node in convolutions:
        x, weight, result = (each.meta["val"] for each in (*node.args[:2], node))
        images += _elements(x) + _elements(result)
        weights += _elements(weight) * (_elements(weight) > math.prod(hints(weight.shape[:2])))
    return torch.backends.cudnn.enabled and images > _IMAGES_PER_WEIGHT * weights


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
