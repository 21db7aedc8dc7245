"""The seam around Inductor: a program goes in, and bytes come out that `load` makes callable."""

import importlib
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import sizes
from ..program import Program

# Takes the values of the program's symbols and then its tensors, in a list that it may empty.
Kernel = Callable[[list[Any]], Any]

_CONFIG = {
    "benchmark_harness": False,
    "triton.cudagraphs": False,
    # Tuning while compiling would allocate full-size tensors on a card that the host has filled.
    "triton.autotune_at_compile_time": False,
    "shape_padding": False,
    # Any more would start a pool of processes that outlives the work.
    "compile_threads": 1,
}


class Request(NamedTuple):
    program: tuple[Any, ...]
    autotune: bool
    # The modules that register the program's custom operators.
    imports: tuple[str, ...]


class Artifact(NamedTuple):
    """What the cache and graph files hold, pickled as a tuple. Its layout is part of the graph file's format."""

    kind: str
    code: Any
    # For a shape-generic graph: its program, and the conditions on its symbols under which the code is right.
    program: tuple[Any, ...] | None
    guards: list[sizes.Expr]

    @classmethod
    def unpack(cls, payload: bytes) -> "Artifact":
        """The payload's signature must have been checked."""
        return cls(*pickle.loads(payload))

    def sizes_for(self, exact: Program) -> list[int] | None:
        """The values to pass for the symbols, or None if this graph does not serve that program."""
        generic = Program(*self.program) if self.program else None
        if generic is None:
            return []
        values = generic.sizes_for(exact)
        try:
            if values is None or not all(sizes.evaluate(guard, values) for guard in self.guards):
                return None
        except ArithmeticError:
            return None
        return [values[name] for name, _ in generic.symbols]


def operator_modules(program: Program) -> tuple[str, ...]:
    from torch._library.custom_ops import OPDEFS

    names = {"::".join(name.split(".")[:2]) for name, _, _ in program.ops}
    return tuple(sorted({OPDEFS[name]._init_fn.__module__ for name in names if name in OPDEFS}))


def build(request: Request) -> bytes:
    program = Program(*request.program)
    for module in request.imports:
        importlib.import_module(module)
    with torch.inference_mode(False), torch.no_grad():
        if program.device.type == "cpu":
            from ..cpu import build as cpu

            kind, (code, guards) = "native", cpu.build(program, request.autotune, run_inductor)
        else:
            from ..cuda import build as cuda

            kind, (code, guards) = "triton", cuda.build(program, request.autotune, run_inductor)
    return pickle.dumps(tuple(Artifact(kind, code, request.program if program.symbols else None, guards)))


def build_here(request: Request) -> bytes:
    """In the caller's process, with a folder for Inductor's files that goes afterwards."""
    from torch._inductor.utils import fresh_cache

    with tempfile.TemporaryDirectory(prefix="kiln-", ignore_cleanup_errors=True) as folder:
        with fresh_cache(dir=folder, delete=False):
            return build(request)


def run_inductor(rebuilt: Any, config: dict[str, Any]) -> Any:
    from torch._inductor import standalone_compile

    with torch._guards.tracing(torch._guards.TracingContext(rebuilt.mode)):
        return standalone_compile(
            rebuilt.graph,
            rebuilt.inputs,
            dynamic_shapes="from_tracing_context",
            options={"config_patches": _CONFIG | config},
        )


def load(artifact: Artifact) -> Kernel:
    if artifact.kind == "native":
        from ..cpu import native

        return native.load(artifact.code, {})
    if artifact.kind == "triton":
        from ..cuda.load import TritonGraph

        with torch.inference_mode(False):
            return TritonGraph(artifact.code)
    return _load_portable(artifact.code)


def _load_portable(code: bytes) -> Kernel:
    """Torch's own artifact, which files from earlier releases hold for a GPU."""
    from torch._inductor import CompiledArtifact, config
    from torch._inductor.codecache import PyCodeCache

    before = set(map(id, PyCodeCache.modules))
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode(False), config.patch(compile_threads=1):
        path = Path(folder) / "artifact"
        path.write_bytes(code)
        compiled = CompiledArtifact.load(path=str(path), format="binary")
    modules = [module for module in PyCodeCache.modules if id(module) not in before]
    # From here on the graph alone holds its modules, so dropping it frees them.
    for module in modules:
        PyCodeCache.modules.remove(module)
        PyCodeCache.modules_no_attr.pop(module.__file__, None)
        PyCodeCache.linemaps.pop(module.__file__, None)
        sys.modules.pop(module.__name__, None)

    def kernel(inputs: list[Any], held: list[Any] = modules) -> Any:
        return compiled(*inputs)

    return kernel
