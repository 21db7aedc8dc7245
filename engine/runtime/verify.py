"""The first comparison of a graph with the host, at each new kind of size and weight mode, and for each new code."""

import math

import torch

from ..backends.base import Backend
from ..backends.graph import Binding
from ..capture.signature import Trace
from ..diagnostics.stats import Stats
from ..errors import WrongResultError
from ..ir import operators
from ..ir.distance import last_rounding
from ..ir.program import digest
from .compare import Comparison, Outputs

# A large residual hides faults in the branches added to it, so a new graph is also tried on a small one.
_PROBE_SCALE = 1 / 16
_SMALL_FAULT = 2e-4


def verify(comparison: Comparison, stats: Stats, weight_mode: str) -> Outputs | None:
    """Raises WrongResultError if the graph is wrong. A pass is remembered in the cache, for this machine.

    Returns the graph's outputs for this very call if it still has them, so that they need not be computed again.
    """
    backend, trace, binding = comparison.backend, comparison.trace, comparison.binding
    cache, passed = backend.cache, binding.graph.passed
    graph_mark, *size_marks = _marks(backend, trace, binding, weight_mode)
    missing = [mark for mark in size_marks if mark not in passed and cache.read(mark) is None]
    if not missing:
        return None
    stats.count("verifications")
    is_new = graph_mark not in passed and cache.read(graph_mark) is None
    residuals = {shape for shape, *_ in trace.output_types} | {
        trace.program.inputs[i][0] for i in trace.program.written
    }
    try:
        if is_new and any(tensor.shape in residuals and _hides_faults(tensor) for tensor in comparison.inputs.values()):
            comparison.run(lambda tensor: _shrunk(tensor) if tensor.shape in residuals else tensor)
        outputs = comparison.run()
    except WrongResultError as mismatch:
        raise WrongResultError(
            f"its graph gave a wrong result ({mismatch}) and was dropped. "
            "Please report this, with the model and the device."
        ) from None
    for mark in [graph_mark] * is_new + missing:
        cache.write(mark, b"")
    passed |= {graph_mark, *size_marks}
    return outputs


def forget(backend: Backend, trace: Trace, binding: Binding) -> None:
    """The same graph may be built again, and is then verified anew."""
    for weight_mode in binding.verified:
        for mark in _marks(backend, trace, binding, weight_mode):
            backend.cache.remove(mark)


def _marks(backend: Backend, trace: Trace, binding: Binding, weight_mode: str) -> list[str]:
    """The graph's own, and then those that a size needs."""
    releases = operators.releases_for(trace.program)
    graph_mark = digest("verified in parts", binding.graph.checksum, backend.identity, trace.code_hash, *releases)
    traits = binding.graph.artifact.traits(binding.sizes) if binding.sizes else [trace.program.key()]
    return [graph_mark, *(digest(graph_mark, trait, weight_mode) for trait in traits)]


def _spread(tensor: torch.Tensor) -> float:
    kind = torch.promote_types(tensor.dtype, torch.float32)
    size = float(torch.linalg.vector_norm(tensor, dtype=kind))
    if not math.isfinite(size):
        size = float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=kind))
    return size / math.sqrt(max(tensor.numel(), 1))


def _hides_faults(residual: torch.Tensor) -> bool:
    """Whether its rounding is enough to cover a small fault in a branch of unit scale."""
    return residual.is_floating_point() and _spread(residual) * last_rounding(residual.dtype).whole > _SMALL_FAULT


def _shrunk(tensor: torch.Tensor) -> torch.Tensor:
    spread = _spread(tensor)
    return tensor * (_PROBE_SCALE / spread) if _PROBE_SCALE < spread < math.inf else tensor
