"""All that exists only for graph files of earlier releases. Newer graphs pass through unchanged."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import private, settings
from ..backends.base import Backend
from ..backends.graph import Artifact, Kernel
from ..errors import CompileError
from ..ir import cards
from ..ir.program import Program, digest
from ..trace.signature import Refusal, Trace

# The smallest CPU graphs of f59ca35 pass addresses to their native functions, and read the errors themselves.
_DIRECT_CALLS = """
bare = {{name: globals()[name].native for name in {names!r}}}
def check(error):
    if error is not None:
        raise RuntimeError(error.decode(errors="replace"))
"""


def unpack(backend: Backend, payload: bytes) -> Artifact:
    """A shape-generic graph of bb7f03c has its program on the card that it was saved on."""
    artifact = Artifact.unpack(payload)
    if not (backend.device.index and artifact.program):
        return artifact
    return artifact._replace(program=tuple(backend.keyed(Program(*artifact.program))))


def load(backend: Backend, artifact: Artifact) -> Kernel:
    code = artifact.code
    if artifact.kind == "torch":
        if backend.device.index and f"_DeviceGuard({backend.device.index})".encode() not in code:
            raise CompileError("it was saved for another card")
        return _load_torchs_artifact(code)
    if artifact.kind == "native" and "kiln_direct" in code["functions"]:
        code = code | {"wrapper": _DIRECT_CALLS.format(names=list(code["functions"])) + code["wrapper"]}
    return backend.kernel(artifact._replace(code=code))


def as_saved(trace: Trace, is_saved: Callable[[Trace], bool], as_released: Callable[[], Trace | Refusal]) -> Trace:
    """Files of bb7f03c have a graph for each whole factor, such as an IP-Adapter's scale, which is now an input.

    They also call out to the kernels that a newer substitute keeps in the graph.
    """
    if not trace.is_newer or is_saved(trace):
        return trace
    earlier = as_released()
    return earlier if isinstance(earlier, Trace) and (earlier.is_unfinished or is_saved(earlier)) else trace


def earlier_names(saved: Iterable[str], backend: Backend, exact: Program, autotune: bool) -> list[str]:
    """Files of bb7f03c name a shape-generic graph by the lengths of its tables too, and any graph by its card."""
    if not (saved and (exact.tables() or exact.device != backend.device)):
        return []
    programs = {exact.device: exact, backend.device: cards.placed(exact, backend.device)}.values()
    prefixes = tuple(digest(each.outline(any_tables=False), backend.facts, autotune) + "-" for each in programs)
    return [name for name in saved if name.startswith(prefixes)] + saved_on_its_card(saved, backend, exact, autotune)


def saved_on_its_card(saved: Iterable[str], backend: Backend, exact: Program, autotune: bool) -> list[str]:
    """The name that bb7f03c gave to the exact graph, on any card but the first."""
    if not saved or exact.device == backend.device:
        return []
    name = digest(cards.placed(exact, backend.device).key(), backend.facts, autotune)
    return [name] if name in saved else []


def _load_torchs_artifact(code: bytes) -> Kernel:
    """What f59ca35 saved for a GPU."""
    import torch

    cache = private.PyCodeCache
    before = set(map(id, cache.modules))
    with settings.scratch_folder() as folder, private.config.patch(compile_threads=1), torch.inference_mode(False):
        path = Path(folder) / "artifact"
        path.write_bytes(code)
        compiled = private.CompiledArtifact.load(path=str(path), format="binary")
    modules = [module for module in cache.modules if id(module) not in before]
    # From here on the graph alone holds its modules, so dropping it frees them.
    for module in modules:
        cache.modules.remove(module)
        cache.modules_no_attr.pop(module.__file__, None)
        cache.linemaps.pop(module.__file__, None)
        sys.modules.pop(module.__name__, None)

    def kernel(inputs: list[Any], held: list[Any] = modules) -> Any:
        return compiled(*inputs)

    return kernel
