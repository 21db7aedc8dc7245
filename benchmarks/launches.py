"""Counts the kernels that a step in mid-run would launch on a GPU, under Kiln and under whole-model `torch.compile`.

Both are lowered with Inductor's settings for a GPU graph, as far as their code, with each fused loop as a kernel of its
own. An operator that runs outside any graph counts as one kernel.
"""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from devkit.models import Case

from . import in_process

_LAUNCH = re.compile(r"^ {4,}(?:\w+ = )?(?:cpp_fused\w*|extern_kernels\.\w+|(?:torch\.ops|aten)\.[\w.]+)\(", re.M)
_GRAPH = "graph of "
# What an operator that only makes a view or an empty tensor consists of.
_NO_KERNEL = re.compile(
    r"aten::(empty\w*|as_strided|view\w*|_unsafe_view|reshape\w*|_reshape_alias|flatten|unflatten|transpose|t|permute|"
    r"movedim|expand\w*|(un)?squeeze|select|slice|narrow|chunk|split\w*|unbind|alias|detach_?|to|contiguous|"
    r"lift_fresh|set_|resolve_\w+|result_type|resize_|new_empty\w*)"
)


def _kernels_in(lower: Callable[[], tuple[str, Any]]) -> int:
    from torch._inductor.codegen.cpp import CppScheduling

    with (
        patch.object(CppScheduling, "MAX_FUSED_KERNEL_ARGS_NUM", 0),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        source, _ = lower()
    return len(_LAUNCH.findall(source.partition("def call(")[2].partition("def get_args(")[0]))


def _marked(kernels: int, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with record_function(f"{_GRAPH}{kernels}"):
            return function(*args)

    return call


def _launches(case: Case, model: Any) -> int:
    def computes(event: Any) -> bool:
        return not _NO_KERNEL.fullmatch(event.name) or any(map(computes, event.cpu_children))

    def below(event: Any) -> int:
        if event.name.startswith(_GRAPH):
            return int(event.name.removeprefix(_GRAPH))
        return int(computes(event)) if "::" in event.name else sum(map(below, event.cpu_children))

    import comfy.model_base

    apply_model = comfy.model_base.BaseModel.apply_model

    def step(*args: Any, **kwargs: Any) -> Any:
        with record_function("step"):
            return apply_model(*args, **kwargs)

    with patch.object(comfy.model_base.BaseModel, "apply_model", step), profile(activities=[ProfilerActivity.CPU]) as p:
        case.sample(model, size=128, steps=6)
    return below([event for event in p.events() if event.name == "step"][-1])


def _under_kiln(case: Case) -> int:
    import kiln
    from kiln.engine.backends.cpu.backend import CpuBackend
    from kiln.engine.backends.inductor import FxGraph
    from kiln.engine.passes.heads import MergedHeads
    from kiln.engine.runtime.engine import DEFAULT

    kiln.free_cache()
    model = in_process.compiled(case.model)
    with patch.object(CpuBackend, "serves_single_layers", False):
        case.sample(model, size=128, steps=1)
        programs = {b.graph: t.program for s in DEFAULT.traces.every() for t in s.traces() for b in t.bindings.values()}
        for graph, program in programs.items():
            with torch.no_grad():
                kernels = _kernels_in(functools.partial(FxGraph(MergedHeads()(program)).lower, {}))
            graph.kernel = _marked(kernels, graph.kernel)
        return _launches(case, model)


def _under_torch_compile(case: Case) -> int:
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from torch._inductor.compile_fx import compile_fx

    from kiln.engine.backends.wrapper import generate

    def backend(graph: Any, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        return _marked(_kernels_in(lambda: generate(lambda: compile_fx(copy.deepcopy(graph), inputs))), graph.forward)

    model = case.model.clone()
    set_torch_compile_wrapper(model, backend, dynamic=False)
    case.sample(model, size=128, steps=1)
    return _launches(case, model)


def count() -> dict[str, Any]:
    # That leaves out the kernels and layouts that only a CPU has.
    torch.backends.mkldnn.enabled = False
    rows = {}
    for family in ("sd15", "flux"):
        case = in_process.narrow(family)
        kiln, whole = _under_kiln(case), _under_torch_compile(case)
        rows[family] = {
            "eager": _launches(case, case.model),
            "torch.compile": whole,
            "Kiln": kiln,
            "ratio": kiln / whole,
        }
    in_process.require_graphs()
    return rows
