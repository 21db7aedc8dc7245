"""Turns a small graph's wrapper into one native call: the CPU's counterpart of a CUDA graph.

Inductor's wrapper makes a tensor for each buffer and view, which takes longer than a small kernel does. So it is run
once on tensors that have no memory, and the calls that it makes are written down as C++.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..capture.fakes import storage_id
from ..program import Program
from .kernels import Kernels

NAME = "kiln_direct"
# Buffers get a place each, with no reuse. Larger ones are worth their tensors.
_MOST_BYTES = 2**21
_MOST_PARAMETERS = 256
_ALIGNMENT = 64
_WRAPPER = """import torch
empty, address = torch._C._dynamo.guards._empty_strided_cpu, torch.Tensor.data_ptr
run, *natives = map(bare.get, {names})
def call(args):
    results = [{results}]
    scratch = empty(({scratch},), (1,), torch.uint8)
    check(run(*map(address, args), *map(address, results), address(scratch), *natives))
    return results
"""
_FUNCTION = """
extern "C" KILN_EXPORT const char* {name}({parameters}) {{
{calls}
  return nullptr;
}}
"""

_Call = tuple[str, tuple[Any, ...]]


class Direct(NamedTuple):
    wrapper: str
    cpp: str
    # The argument types of the function in `cpp`.
    types: list[str]


class _NeedsTorchError(Exception):
    pass


class _OnlyAllocating(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.new_empty.default:
            raise _NeedsTorchError
        return func(*args, **kwargs or {})


def rewrite(wrapper: str, functions: Mapping[str, list[str]], program: Program) -> Direct | None:
    """For a graph of fixed sizes with no constants. None if it is large, or calls anything but these functions."""
    inputs = [_unbacked(*kind[:3]) for kind in program.inputs]
    try:
        calls, results = _record(wrapper, functions, inputs)
    except _NeedsTorchError:
        return None
    given = {storage_id(tensor): f"p{number}" for number, tensor in enumerate([*inputs, *results])}
    if len(given) < len(inputs) + len(results) or not all(map(_is_whole, results)):
        return None
    places, scratch = dict(given), 0
    for tensor in (value for _, args in calls for value in args if isinstance(value, Tensor)):
        if storage_id(tensor) not in places:
            size = tensor.untyped_storage().nbytes()
            places[storage_id(tensor)] = f"scratch + {scratch}" if size else "(char*)nullptr"
            scratch += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
    names = sorted({name for name, _ in calls})
    parameters = [f"char* {name}" for name in (*given.values(), "scratch")]
    parameters += [f"const char* (*{name})({', '.join(functions[name]).replace('pointer', 'void*')})" for name in names]
    if scratch > _MOST_BYTES or len(parameters) > _MOST_PARAMETERS:
        return None

    def spelled(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{places[storage_id(value)]} + {value.storage_offset() * value.element_size()}"
        return repr(value)

    lines = [f"  if (auto error = {name}({', '.join(map(spelled, args))})) return error;" for name, args in calls]
    made = ", ".join(f"empty({tuple(one.shape)}, {one.stride()}, {one.dtype})" for one in results)
    return Direct(
        _WRAPPER.format(names=[NAME, *names], results=made, scratch=scratch),
        _FUNCTION.format(name=NAME, parameters=", ".join(parameters), calls="\n".join(lines)),
        ["pointer"] * len(parameters),
    )


def _record(wrapper: str, functions: Mapping[str, Any], inputs: list[Tensor]) -> tuple[list[_Call], list[Tensor]]:
    """The calls hold their tensors, so no two storages have had the same id."""
    calls: list[_Call] = []

    def noting(name: str) -> Callable[..., None]:
        return lambda *args: calls.append((name, args))

    natives = {name: noting(name) for name in functions}
    namespace: dict[str, Any] = {**natives, "kernels": Kernels(natives)}
    exec(wrapper, namespace)
    namespace["empty_strided_cpu"] = _unbacked
    with _OnlyAllocating():
        return calls, list(namespace["call"](list(inputs)))


def _unbacked(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    with _disable_current_modes():
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _is_whole(tensor: Tensor) -> bool:
    """Whether a tensor of this layout has all the memory that kernels may have used behind this one."""
    own = _unbacked(tensor.shape, tensor.stride(), tensor.dtype).untyped_storage()
    return not tensor.storage_offset() and own.nbytes() == tensor.untyped_storage().nbytes()
