"""The seam around Inductor: a program goes in, and the code that Inductor would build comes out."""

from typing import Any

import torch
from torch._inductor import standalone_compile
from torch.fx.experimental.proxy_tensor import make_fx

from ..ir import execute, fakes
from ..ir.distance import half_precisions
from ..ir.program import Program
from . import wrapper

_CONFIG = {
    "benchmark_harness": False,
    "fx_graph_cache": False,
    "triton.cudagraphs": False,
    # Tuning while compiling would allocate full-size tensors on a card that the host has filled.
    "triton.autotune_at_compile_time": False,
    "shape_padding": False,
    # Any more would start a pool of processes that outlives the work.
    "compile_threads": 1,
}


def _has_visible_rounding(program: Program) -> bool:
    """Inductor skips roundings to half precision, which shows where such weights are unpacked for float32."""
    activations = {kind[2] for number, kind in enumerate(program.inputs) if number not in program.weights}
    return bool(half_precisions(program)) and activations.isdisjoint(half_precisions(program))


class FxGraph(execute.FakeInputs):
    """A program as an FX graph that writes into none of its inputs, which are its symbols' values and its tensors."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._config = _CONFIG | {"emulate_precision_casts": _has_visible_rounding(program)}
        self.inputs = [*self.symbols.values(), *self.tensors]
        with self.mode, fakes.computing(bool(self.symbols)):
            self.graph: torch.fx.GraphModule = make_fx(lambda *inputs: execute.run(program, inputs))(*self.inputs)

    def lower(self, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Inductor's code and its constants. `assumptions` then has Inductor's own too."""
        options = {"config_patches": self._config | config}
        with torch._guards.tracing(torch._guards.TracingContext(self.mode)):
            return wrapper.generate(
                lambda: standalone_compile(
                    self.graph, self.inputs, dynamic_shapes="from_tracing_context", options=options
                )
            )
