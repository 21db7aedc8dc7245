"""Builds a CPU graph: Inductor's Python wrapper, and all of its kernels in one native library.

Torch's own artifact leaves the built kernels out, and it starts the C++ compiler once for each kernel.
"""

import pickle
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_leaves

from ..compiler.rebuild import Rebuilt
from ..compiler.wrapper import generate, split
from ..program import Program
from ..sizes import Expr
from . import direct, kernels, toolchain
from .passes import Passes

_CONFIG = {
    # The guard has checked every input, and the one switch that changes a kernel's layout here is in the key.
    "size_asserts": False,
    "alignment_asserts": False,
    "cpp.dynamic_threads": True,
    "fx_graph_cache": False,
    # Weights are inputs, so another layout for them would mean a copy on each call.
    "layout_optimization": False,
    # Attention is whole already, and registering the patterns that find it takes seconds.
    "pattern_matcher": False,
    "use_joint_graph_passes": False,
}
_ONE_THREAD = {"cpp.dynamic_threads": False, "cpp.threads": 1}
# Torch itself shares no loop of fewer elements among threads.
_SMALL = 2**15


def build(
    program: Program, autotune: bool, run_inductor: Callable[[Rebuilt, dict[str, Any]], Any]
) -> tuple[dict[str, Any], list[Expr]]:
    toolchain.prepare()
    for name in toolchain.HELPERS:
        # They build meanwhile.
        toolchain.own_library(name)
    rebuilt = Rebuilt(program, Passes(autotune).rewrites())
    config = _CONFIG | (_ONE_THREAD if not program.symbols and _is_small(rebuilt) else {})
    source, constants = generate(lambda: run_inductor(rebuilt, config))
    wrapper, cpp, functions, _ = split(source)
    has_loops = bool(functions)
    own = [library for library in kernels.NATIVE if f"kernels.{library}(" in wrapper]
    functions |= {name: (library, types) for library in own for name, types in kernels.NATIVE[library].items()}
    if has_loops and not program.symbols and not constants:
        if made := direct.rewrite(wrapper, {name: types for name, (_, types) in functions.items()}, program):
            wrapper, cpp, functions[direct.NAME] = made.wrapper, cpp + made.cpp, ("graph", made.types)
    libraries = {"graph": toolchain.graph_library(cpp) if has_loops else None}
    libraries |= {name: toolchain.own_library(name).result() for name in (*own, *toolchain.HELPERS)}
    code = {
        "wrapper": wrapper,
        "functions": functions,
        "libraries": {name: binary for name, binary in libraries.items() if binary},
        "constants": pickle.dumps(constants),
    }
    return code, rebuilt.guards()


def _is_small(rebuilt: Rebuilt) -> bool:
    computed = (node for node in rebuilt.graph.graph.nodes if node.op == "call_function" and node.users)
    results = tree_leaves([node.meta.get("val") for node in computed if not getattr(node.target, "is_view", False)])
    return all(result.numel() <= _SMALL for result in results if hasattr(result, "numel"))
