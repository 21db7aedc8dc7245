"""The seam around Inductor: a program goes in, and the code that Inductor would build comes out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..ir import execute, fakes
from ..ir.program import Program
from ..private import CppKernel, TracingContext, patterns, pointless_convert, standalone_compile, tracing
from . import wrapper

_CONFIG = {
    "benchmark_harness": False,
    "fx_graph_cache": False,
    "triton.cudagraphs": False,
    # Tuning while compiling would allocate full-size tensors on a card that the host has filled.
    "triton.autotune_at_compile_time": False,
    "shape_padding": False,
    # Otherwise a fused kernel skips the roundings between its operators, on which a timestep or a threshold depends.
    "emulate_precision_casts": True,
    # Any more would start a pool of processes that outlives the work.
    "compile_threads": 1,
}


@contextmanager
def _keeping_casts() -> Iterator[None]:
    """In spite of that setting, older torches skip a cast to half precision and back in these two places."""
    rules, key = patterns.patterns, ("call_function", torch.ops.prims.convert_element_type.default)
    kept = [rule for rule in rules[key] if getattr(rule, "handler", None) is not pointless_convert]
    with mock.patch.dict(rules, {key: kept}), mock.patch.object(CppKernel, "cache_dtype_convert", lambda *_: None):
        yield


class FxGraph(execute.FakeInputs):
    """A program as an FX graph that writes into none of its inputs, which are its symbols' values and its tensors."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.inputs = [*self.symbols.values(), *self.tensors]
        with self.mode, fakes.computing(bool(self.symbols)):
            self.graph: torch.fx.GraphModule = make_fx(lambda *inputs: execute.run(program, inputs))(*self.inputs)

    def lower(self, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Inductor's code and its constants. `assumptions` then has Inductor's own too."""
        options = {"config_patches": _CONFIG | config}
        with tracing(TracingContext(self.mode)), _keeping_casts():
            return wrapper.generate(
                lambda: standalone_compile(
                    self.graph, self.inputs, dynamic_shapes="from_tracing_context", options=options
                )
            )
