"""Gets Inductor's generated code before it is built, and takes the kernels out of the Python that calls them."""

import ast
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from ..private import GraphLowering, PythonWrapperCodegen, V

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


class Parts(NamedTuple):
    wrapper: str
    cpp: str
    # The library and the argument types of each function in `cpp`.
    functions: dict[str, tuple[str, list[str]]]
    # By its name in the wrapper: each Triton kernel's own name, source and kind of device.
    triton: dict[str, tuple[str, ...]]


def generate(run: Callable[[], Any]) -> tuple[str, dict[str, Any]]:
    """The code that Inductor writes when `run` starts it, and its constants. Nothing is built."""

    def stop(source: str) -> None:
        # Max-autotune builds subgraphs of its own to time them, and those have no number.
        if V.graph.graph_id is not None:
            raise _Generated(source, dict(V.graph.constants))

    with (
        mock.patch.object(GraphLowering, "save_output_code", stop),
        # From torch 2.16 on a kernel would be a function of the wrapper, and be compiled again at each load.
        mock.patch.object(PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True),
    ):
        try:
            run()
        except _Generated as generated:
            return generated.args  # type: ignore[return-value]
    raise RuntimeError("Inductor generated no code")


def split(source: str) -> Parts:
    source = re.sub(r"\bextern_kernels\.(mm|addmm|bmm|baddbmm|convolution|_int_mm)(?:_dtype)?\(", r"torch.\1(", source)
    source = re.sub(r"\btorch\.ops\.kiln\.(\w+)\.default\(", r"kernels.\1(", source)
    kept, cpp, functions, triton = [], [_PRELUDE], {}, {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), "cpp_pybinding"), args)
            ):
                types, body = map(ast.literal_eval, args)
                cpp.append(_entry(name, types, body))
                functions[name] = ("graph", ["pointer" if "*" in t else t.removeprefix("const ") for t in types])
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), "triton")) as call):
                triton[name] = tuple(map(ast.literal_eval, (*call.args, *(each.value for each in call.keywords))))
            case _ if not re.match(r"(del )?async_compile\b", ast.unparse(statement)):
                kept.append(statement)
    used = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)}
    # Inductor takes a second to import, and the wrapper seldom uses what it imports from there.
    wrapper = "\n".join(
        ast.unparse(statement)
        for statement in kept
        if not isinstance(statement, ast.ImportFrom) or any((n.asname or n.name) in used for n in statement.names)
    )
    return Parts(wrapper, "\n".join(cpp), functions, triton)


def _entry(name: str, types: list[str], body: str) -> str:
    includes = "\n".join(re.findall(r"^\s*#include .*$", body, flags=re.M))
    body = re.sub(r"^\s*#include .*$", "", body, flags=re.M)
    body = re.sub(r'extern "C"\s+(__declspec\(dllexport\)\s+)?', "static ", body)
    parameters = ", ".join(f"{kind} a{index}" for index, kind in enumerate(types))
    arguments = ", ".join(f"a{index}" for index in range(len(types)))
    entry = _ENTRY.format(name=name, parameters=parameters, arguments=arguments)
    return f"{includes}\nnamespace {name}_body {{\n{body}\n}}\n{entry}"
