"""Builds a CPU graph: Inductor's Python wrapper, and all of its kernels in one native library.

Torch's own artifact leaves the built kernels out, and it starts the C++ compiler once for each kernel.
"""

import pickle
from typing import Any

from ...ir.program import Program
from ...ir.sizes import Expr
from ...private import tree_leaves
from ..inductor import FxGraph
from ..wrapper import split
from . import kernels, toolchain

_CONFIG = {
    # The guard has checked every input, and the one switch that changes a kernel's layout here is in the key.
    "size_asserts": False,
    "alignment_asserts": False,
    "cpp.dynamic_threads": True,
    # Weights are inputs, so another layout for them would mean a copy on each call.
    "layout_optimization": False,
    # Attention is whole already, and registering the patterns that find it takes seconds.
    "pattern_matcher": False,
    "use_joint_graph_passes": False,
}
_ONE_THREAD = {"cpp.dynamic_threads": False, "cpp.threads": 1}
# Torch itself shares no loop of fewer elements among threads.
_SMALL = 2**15


def build(program: Program) -> tuple[dict[str, Any], list[Expr]]:
    toolchain.start_helpers()
    fx = FxGraph(program)
    source, constants = fx.lower(_CONFIG | (_ONE_THREAD if not program.symbols and _is_small(fx) else {}))
    wrapper, cpp, functions, _ = split(source)
    libraries = {"graph": toolchain.graph_library(cpp) if functions else None}
    own = [library for library in kernels.NATIVE if f"kernels.{library}(" in wrapper]
    functions |= {name: (library, types) for library in own for name, types in kernels.NATIVE[library].items()}
    libraries |= {name: toolchain.own_library(name).result() for name in (*own, *toolchain.HELPERS)}
    code = {
        "wrapper": wrapper,
        "functions": functions,
        "libraries": {name: binary for name, binary in libraries.items() if binary},
        "constants": pickle.dumps(constants),
    }
    return code, fx.assumptions()


def _is_small(fx: FxGraph) -> bool:
    computed = (node for node in fx.graph.graph.nodes if node.op == "call_function" and node.users)
    results = tree_leaves([node.meta.get("val") for node in computed if not getattr(node.target, "is_view", False)])
    return all(result.numel() <= _SMALL for result in results if hasattr(result, "numel"))
