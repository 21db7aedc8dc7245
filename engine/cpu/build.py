"""Builds a CPU graph: Inductor's Python wrapper, and all of its kernels in one native library.

Torch's own artifact leaves the built kernels out, and it starts the C++ compiler once for each kernel.
"""

import ast
import pickle
import re
from collections.abc import Callable
from typing import Any

from torch._inductor.exc import CppCompileError
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from ..compiler.rebuild import Rebuilt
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
_ENTRY = """
extern "C" KILN_EXPORT const char* {name}({parameters}) {{
  try {{ {name}_body::kernel({arguments}); }} catch (const std::exception& error) {{ return kiln_keep(error); }}
  return nullptr;
}}
"""
_PRELUDE = """#include <torch/csrc/inductor/cpp_prefix.h>
#ifdef _WIN32
#define KILN_EXPORT __declspec(dllexport)
#else
#define KILN_EXPORT
#endif
static const char* kiln_keep(const std::exception& error) {
  thread_local std::string message;
  message = error.what();
  return message.c_str();
}
"""


class _Generated(BaseException):
    """Stops Inductor when it has written the code and is about to build it."""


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
    wrapper, cpp, functions = _split(source)
    has_loops = bool(functions)
    own = [library for library in kernels.NATIVE if f"kernels.{library}(" in wrapper]
    functions |= {name: (library, types) for library in own for name, types in kernels.NATIVE[library].items()}
    if has_loops and not program.symbols and not constants:
        if made := direct.rewrite(wrapper, {name: types for name, (_, types) in functions.items()}, program):
            wrapper, cpp, functions[direct.NAME] = made.wrapper, cpp + made.cpp, ("graph", made.types)
    try:
        libraries = {"graph": toolchain.compile_library(cpp) if has_loops else None}
    except CppCompileError as error:
        # Its own first line says only that there was an error.
        causes = re.findall(r"^.*(?:error\b|cannot find).*$", error.output, flags=re.M)
        raise RuntimeError(f"C++: {(causes or ['no message'])[0][-200:]}") from error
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


def generate(run: Callable[[], Any]) -> tuple[str, dict[str, Any]]:
    """The code that Inductor writes when `run` starts it, and its constants. Nothing is built."""

    def stop(source: str) -> None:
        raise _Generated(source, dict(V.graph.constants))

    GraphLowering.save_output_code = stop
    try:
        run()
    except _Generated as generated:
        return generated.args  # type: ignore[return-value]
    finally:
        GraphLowering.save_output_code = None
    raise RuntimeError("Inductor generated no code")


def _split(source: str) -> tuple[str, str, dict[str, tuple[str, list[str]]]]:
    """The wrapper without its kernels, their C++, and each one's library and argument types."""
    source = re.sub(r"\bextern_kernels\.(mm|addmm|bmm|baddbmm|convolution|_int_mm)\(", r"torch.\1(", source)
    source = re.sub(r"\btorch\.ops\.kiln\.(\w+)\.default\(", r"kernels.\1(", source)
    kept, cpp, functions = [], [_PRELUDE], {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), "cpp_pybinding"), args)
            ):
                types, body = map(ast.literal_eval, args)
                cpp.append(_entry(name, types, body))
                functions[name] = ("graph", ["pointer" if "*" in t else t.removeprefix("const ") for t in types])
            case _ if not re.match(r"(del )?async_compile\b", ast.unparse(statement)):
                kept.append(statement)
    used = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)}
    # Inductor takes a second to import, and the wrapper seldom uses what it imports from there.
    wrapper = "\n".join(
        ast.unparse(statement)
        for statement in kept
        if not isinstance(statement, ast.ImportFrom) or any((n.asname or n.name) in used for n in statement.names)
    )
    return wrapper, "\n".join(cpp), functions


def _entry(name: str, types: list[str], body: str) -> str:
    includes = "\n".join(re.findall(r"^\s*#include .*$", body, flags=re.M))
    body = re.sub(r"^\s*#include .*$", "", body, flags=re.M)
    body = re.sub(r'extern "C"\s+(__declspec\(dllexport\)\s+)?', "static ", body)
    parameters = ", ".join(f"{kind} a{index}" for index, kind in enumerate(types))
    arguments = ", ".join(f"a{index}" for index in range(len(types)))
    entry = _ENTRY.format(name=name, parameters=parameters, arguments=arguments)
    return f"{includes}\nnamespace {name}_body {{\n{body}\n}}\n{entry}"
