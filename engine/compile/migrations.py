"""All that exists only for graph files of earlier releases. Newer graphs pass through unchanged."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import private, settings
from ..backends.base import Backend
from ..backends.graph import Artifact, Kernel
from ..trace.signature import Refusal, Trace

# The smallest CPU graphs of f59ca35 pass addresses to their native functions, and read the errors themselves.
_DIRECT_CALLS = """
bare = {{name: globals()[name].native for name in {names!r}}}
def check(error):
    if error is not None:
        raise RuntimeError(error.decode(errors="replace"))
"""


def load(backend: Backend, artifact: Artifact) -> Kernel:
    code = artifact.code
    if artifact.kind == "torch":
        return _load_torchs_artifact(code)
    if artifact.kind == "native" and "kiln_direct" in code["functions"]:
        code = code | {"wrapper": _DIRECT_CALLS.format(names=list(code["functions"])) + code["wrapper"]}
    return backend.kernel(artifact._replace(code=code))


def as_saved(trace: Trace, is_saved: Callable[[Trace], bool], unwidened: Callable[[], Trace | Refusal]) -> Trace:
    """Files of bb7f03c have a graph for each whole factor, such as an IP-Adapter's scale, which is now an input."""
    if not trace.has_widened or is_saved(trace):
        return trace
    earlier = unwidened()
    return earlier if isinstance(earlier, Trace) and is_saved(earlier) else trace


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
