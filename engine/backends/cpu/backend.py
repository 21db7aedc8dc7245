"""The CPU's back end: Inductor's C++ and Kiln's tuned kernels, with activations in a pool."""

from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ...ir.program import Program
from ...ir.sizes import Expr
from ...passes.base import Pass
from ...passes.clamp import ClampedIndices
from ...passes.heads import MergedHeads
from ...report import prerequisites
from ...report.peak_memory import trim_heap
from ..base import Backend
from ..graph import Artifact, Kernel
from ..tuner import Tuner
from . import int8, native, pool, tuning, widen
from .facts import processor
from .strips import InStrips
from .tuned_kernels import TunedKernels


class CpuBackend(Backend):
    serves_single_layers = True
    builders = ("build.py",)

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.kernel_tuner = Tuner(tuning.ThreadClock(), tuning.RULES, lambda: self.cache, lambda: self.identity)

    def missing_toolchain(self) -> str | None:
        return prerequisites.missing_toolchain("cpu")

    def device_facts(self) -> dict[str, str]:
        return {"device": f"cpu {processor()}"}

    def keyed(self, program: Program) -> Program:
        return int8.marked(program)

    def passes(self, autotune: bool) -> list[Pass]:
        return [TunedKernels(self.kernel_tuner, autotune), MergedHeads(), ClampedIndices()]

    def build(self, program: Program, autotune: bool) -> tuple[str, Any, list[Expr]]:
        from .build import build

        return "native", *build(program)

    def load(self, artifact: Artifact) -> Kernel:
        return native.load(artifact.code, {})

    def launch_scope(self, cast_dtypes: Set[torch.dtype]) -> Callable[[], AbstractContextManager[Any]]:
        # Casts share the pool's pages. From the C heap they would leave it larger after every block.
        return pool.Serving if widen.DTYPES.isdisjoint(cast_dtypes) else _widening

    def reference_scope(self, program: Program) -> AbstractContextManager[Any]:
        # The host's block takes its memory from elsewhere, so what the pool and the heap keep would add to the peak.
        pool.release()
        trim_heap()
        return InStrips() if any(name == "aten.conv2d.default" for name, *_ in program.ops) else nullcontext()

    def pool_sizes(self) -> dict[str, int]:
        return {"cpu": pool.size()}

    def release(self) -> int:
        return pool.release()


@contextmanager
def _widening() -> Iterator[None]:
    with pool.Serving(), widen.ByTable() if widen.exists() else nullcontext():
        yield
