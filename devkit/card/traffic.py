"""Counts the bytes that the mock card's kernels read and write, outside matmul, convolution and attention.

It sees the launches and not who makes them, so all contenders are counted alike. What one kernel reads twice counts
once, as if it stayed in the cache.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import control, kernels, ttir
from .operators import on_the_cpu

_HEAVY = re.compile(r"(^|_)(add|b|badd|baddb)?mm(_|$)|conv|attention")
_OVERWRITING = ("copy_", "fill_", "zero_")
_KEYS = torch._C.DispatchKey
# A kernel's addresses are worked out for this many of its programs.
_SAMPLE = 192
# Each pointer is given a range of addresses of its own, and within that so is each program of the sample.
_POINTER_BITS, _PROGRAM_BITS = 52, 40


class Product(NamedTuple):
    """A matrix product, a convolution or an attention."""

    kind: str
    operations: int
    bytes: int
    is_linear: bool


class Tally(Counter[str]):
    """Bytes by the name of the kernel or operator, and beside them the products."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[Product] = []

    def clear(self) -> None:
        super().clear()
        self.products.clear()


_tallies: list[Tally] = []


@contextmanager
def measuring() -> Iterator[Tally]:
    """What a CUDA graph's replay does is not seen."""
    tally = Tally()
    known: dict[Any, int] = {}

    def note(kernel: ttir.Kernel, grid: tuple[int, int, int], arguments: list[Any]) -> None:
        pairs = enumerate(zip(kernel.parameters, arguments, strict=True), 1)
        placed = [number << _POINTER_BITS if parameter.is_pointer else value for number, (parameter, value) in pairs]
        if (key := (str(kernel), grid, *placed)) not in known:
            with on_the_cpu():
                known[key] = 0 if "tt.dot" in str(kernel) else _kernel_bytes(kernel, grid, placed)
        tally[kernel.name] += known[key]

    _tallies.append(tally)
    try:
        with kernels.watched(note), _Operators():
            yield tally
    finally:
        _tallies.pop()


def add_tensors(name: str, values: Any) -> None:
    """For a kernel that goes once through each of these."""
    for tally in _tallies:
        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor) and tensor.is_cuda:
                sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
                tally[name] += math.prod(sizes) * tensor.itemsize


def launches() -> int:
    """What the processor has handed to the card so far. A replay is one."""
    counters = control.counters()
    return sum(counters[name] for name in ("triton", "native", "copies", "uploads", "replays"))


class _Operators(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if key := _inner_key(func, name):
            known = [len(tally.products) for tally in _tallies]
            with self:
                result = func._op_dk(key, *args, **kwargs)
            # Its product may be a call of its own library.
            if name == "int8_linear" and known == [len(tally.products) for tally in _tallies]:
                _add_product("int8", 2 * args[0].numel() * len(args[1]), (args[1], result), True)
            return result
        before = launches()
        result = func(*args, **kwargs)
        if _HEAVY.search(name):
            _note_product(name, args, result)
        if launches() != before and not _HEAVY.search(name):
            is_template = name in _OVERWRITING or name.startswith("new_") or name.endswith("_like")
            add_tensors(name, (args[is_template:], [v for k, v in kwargs.items() if k != "out"], result))
        return result


def _note_product(name: str, args: Any, result: Any) -> None:
    tensors = [each for each in args if isinstance(each, Tensor)]
    output = result[0] if isinstance(result, tuple) else result
    if "attention" in name:
        first, key, _ = tensors = tensors[:3]
        operations = 4 * first.numel() * key.size(2)
    elif "conv" in name:
        first, weight = tensors = tensors[:2]
        operations = 2 * (first if "transpose" in name else output).numel() * math.prod(weight.shape[1:])
    else:
        first, _ = tensors = tensors[1:3] if "add" in name else tensors[:2]
        operations = 2 * output.numel() * first.size(-1)
    kind = {1: "fp8" if first.is_floating_point() else "int8", 2: "half"}.get(first.itemsize, "float32")
    _add_product(kind, operations, (*tensors, output), is_linear="mm" in name)


def _add_product(kind: str, operations: int, tensors: Any, is_linear: bool) -> None:
    for tally in _tallies:
        tally.products.append(
            Product(kind, operations, sum(each.numel() * each.itemsize for each in tensors), is_linear)
        )


def _inner_key(func: Any, name: str) -> Any:
    """For an operator that is made of others: a convolution adds its bias in a kernel of its own."""
    if func.namespace == "prim" or func.has_kernel_for_dispatch_key(_KEYS.CUDA):
        return None
    is_opened = func.namespace != "aten" or name in ("convolution", "_convolution")
    keys = [_KEYS.CompositeImplicitAutograd, *[_KEYS.CompositeExplicitAutograd] * is_opened]
    return next((key for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)), None)


class _Addresses(ttir.Machine):
    """Notes where programs load and store, and touches no memory."""

    def __init__(self, grid: tuple[int, int, int], numbers: Tensor, found: dict[Any, list[Tensor]]) -> None:
        super().__init__(grid, numbers, lambda *_: None)
        self._numbers, self._found = numbers, found

    def _note(self, way: str, kind: ttir.Type, addresses: Tensor, mask: Tensor | None) -> None:
        pointer = int(addresses.flatten()[0] + (1 << _PROGRAM_BITS)) >> _POINTER_BITS
        places = torch.arange(len(self._numbers)).reshape(-1, *[1] * (addresses.dim() - 1))
        tagged = addresses - (pointer << _POINTER_BITS) + (places << _PROGRAM_BITS)
        if mask is not None:
            tagged, mask = torch.broadcast_tensors(tagged, mask)
            tagged = tagged[mask]
        self._found[way, pointer, kind.dtype.itemsize].append(tagged.flatten())

    def _load(self, kind: ttir.Type, addresses: Tensor, mask: Tensor | None = None, other: Any = None) -> Tensor:
        self._note("load", kind, addresses, mask)
        return torch.zeros([1] * addresses.dim(), dtype=kind.dtype)

    def _store(self, kind: ttir.Type, addresses: Tensor, values: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        self._note("store", kind, addresses, mask)
        return []

    def _apply(self, op: ttir.Operation, *operands: Tensor) -> Any:
        return [] if op.name == "tt.assert" else super()._apply(op, *operands)


def _kernel_bytes(kernel: ttir.Kernel, grid: tuple[int, int, int], arguments: list[Any]) -> int:
    """For each pointer: what the sample touches, scaled to the grid, and at most the range that it spans."""
    total = math.prod(grid)
    if total <= _SAMPLE:
        sample = torch.arange(total)
    else:
        # One from each stretch of the grid, at random, or a pattern in the grid could line up with them.
        within = torch.rand(_SAMPLE, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        sample = ((torch.arange(_SAMPLE) + within) * total / _SAMPLE).long()
        sample[0], sample[-1] = 0, total - 1
    touched: Counter[Any] = Counter()
    ends: dict[Any, list[int]] = defaultdict(list)
    for numbers in sample.int().split(min(kernel.programs_at_once, 32)):
        found: dict[Any, list[Tensor]] = defaultdict(list)
        _Addresses(grid, numbers, found).run(kernel, arguments)
        for key, parts in found.items():
            if len(tagged := torch.cat(parts).unique()):
                touched[key] += len(tagged) * key[2]
                ends[key] += map(int, (tagged % (1 << _PROGRAM_BITS)).aminmax())
    return sum(
        min(count * total // len(sample), max(ends[key]) - min(ends[key]) + key[2]) for key, count in touched.items()
    )
