"""Runs a kernel from Triton's IR, with torch on the CPU and many programs of the grid at once.

A value's first dimension is the program. Any dimension along which a value is the same may be left at size 1.
"""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ttir_math import DTYPES, elementwise

# More would not stay in the processor's cache.
_ELEMENTS_AT_ONCE = 2**17
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_LINE = re.compile(r'(?:(?P<results>%[^=]+) = )?"?(?P<name>[\w.]+)"?(?P<text>.*)')
_TYPE = re.compile(rf"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(?<![a-wyz_%])({'|'.join(DTYPES)})\b")
_ENDS = ("scf.yield", "tt.reduce.return", "tt.scan.return", "tt.return")


class Type(NamedTuple):
    shape: tuple[int, ...]
    is_pointer: bool
    # Of the values, or of what they point at.
    dtype: torch.dtype


class Region(NamedTuple):
    arguments: list[str]
    operations: list["Operation"]


class Operation(NamedTuple):
    name: str
    results: list[str]
    operands: list[str]
    text: str
    types: list[Type]
    regions: list[Region]

    def number(self, attribute: str) -> int:
        return int(re.findall(rf"{attribute} = (-?\d+)", self.text)[0])


class Parameter(NamedTuple):
    name: str
    dtype: torch.dtype
    is_pointer: bool
    multiple_of: int


class Kernel(NamedTuple):
    name: str
    parameters: list[Parameter]
    body: Region
    programs_at_once: int


def parse(source: str) -> Kernel:
    lines = (line.strip() for line in source.splitlines())
    head = next(line for line in lines if line.startswith("tt.func public"))
    parameters = []
    for name, kind in re.findall(r"(%[\w.]+): ([^%]*)", head):
        multiple = re.search(r"divisibility = (\d+)", kind)
        _, is_pointer, dtype = _types(kind)[0]
        parameters.append(
            Parameter(name, torch.int64 if is_pointer else dtype, is_pointer, int(multiple[1]) if multiple else 0)
        )
    largest = max((math.prod(kind.shape) for kind in _types(source)), default=1)
    # Programs that may go different ways run one by one.
    at_once = 1 if "scf.if" in source else max(_ELEMENTS_AT_ONCE // largest, 1)
    return Kernel(re.findall(r"@(\w+)", head)[0], parameters, _region(lines)[0], at_once)


def _types(text: str) -> list[Type]:
    found = _TYPE.findall(text)
    return [Type(tuple(map(int, shape.split("x")[:-1])), bool(pointer), DTYPES[name]) for shape, pointer, name in found]


def _region(lines: Iterator[str]) -> tuple[Region, str]:
    """Reads up to the closing line, and returns that too."""
    region = Region([], [])
    for line in lines:
        if line.startswith("}"):
            return region, line
        if line.startswith("^"):
            region.arguments.extend(_VALUE.findall(line))
        elif parts := _LINE.match(line):
            text, regions = parts["text"], []
            while line.endswith("{"):
                inner, line = _region(lines)
                regions.append(inner)
                text += line
            results = []
            for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", parts["results"] or ""):
                results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
            region.operations.append(
                Operation(parts["name"], results, _VALUE.findall(text), text, _types(text), regions)
            )
    raise ValueError("the kernel's source ends early")


def run(kernel: Kernel, grid: tuple[int, int, int], arguments: list[Any], use: Callable[[int, int], None]) -> None:
    """`use` is told the start and length of the memory that each load and store covers."""
    programs = torch.arange(math.prod(grid), dtype=torch.int32)
    for numbers in programs.split(kernel.programs_at_once):
        Machine(grid, numbers, use).run(kernel, arguments)


def _whole(value: Tensor, kind: Type) -> Tensor:
    return value.expand(-1, *kind.shape)


class Machine:
    """Runs the programs of a grid that have these numbers."""

    def __init__(self, grid: tuple[int, int, int], numbers: Tensor, use: Callable[[int, int], None]) -> None:
        ids = numbers % grid[0], numbers // grid[0] % grid[1], numbers // (grid[0] * grid[1])
        self._axes, self._use = dict(zip("xyz", zip(ids, grid, strict=True), strict=True)), use
        self._values: dict[str, Tensor] = {}

    def run(self, kernel: Kernel, arguments: list[Any]) -> None:
        values = [torch.tensor([value], dtype=p.dtype) for p, value in zip(kernel.parameters, arguments, strict=True)]
        self.region(kernel.body, [each.name for each in kernel.parameters], values)

    def region(self, region: Region, names: list[str], arguments: Any) -> list[Tensor]:
        values = self._values
        values.update(zip(names, arguments, strict=True))
        for operation in region.operations:
            if operation.name == "scf.for":
                results = self._loop(operation)
            else:
                operands = [values[name] for name in operation.operands]
                if operation.name in _ENDS:
                    return operands
                results = self._apply(operation, *operands)
            values.update(zip(operation.results, results if isinstance(results, list) else [results], strict=False))
        return []

    def _loop(self, loop: Operation) -> list[Tensor]:
        counter, *bounds = loop.operands[:4]
        carried = [self._values[name] for name in loop.operands[5::2]]
        # `item` refuses a bound that differs between programs.
        for index in range(*(int(self._values[name].unique().item()) for name in bounds)):
            step = self._values[bounds[0]].new_tensor([index])
            carried = self.region(loop.regions[0], [counter, *loop.operands[4::2]], [step, *carried])
        return carried

    def _apply(self, op: Operation, *operands: Tensor) -> Any:
        match op.name.removeprefix("tt."):
            case "get_program_id":
                return self._axes[op.text.split()[0]][0]
            case "get_num_programs":
                return torch.tensor([self._axes[op.text.split()[0]][1]], dtype=torch.int32)
            case "make_range":
                return torch.arange(op.number("start"), op.number("end"), dtype=torch.int32)[None]
            case "splat":
                return operands[0].reshape(-1, *[1] * len(op.types[-1].shape))
            case "broadcast":
                return operands[0]
            case "expand_dims":
                return operands[0].unsqueeze(op.number("axis") + 1)
            case "reshape" | "unsplat":
                return _whole(operands[0], op.types[0]).reshape(
                    -1, *op.types[-1].shape if op.name == "tt.reshape" else ()
                )
            case "trans":
                order = re.findall(r"array<i32: ([\d, ]+)>", op.text)[0].split(",")
                return operands[0].permute(0, *(int(axis) + 1 for axis in order))
            case "addptr":
                return operands[0] + operands[1].long() * op.types[0].dtype.itemsize
            case "load":
                return self._load(op.types[-1], *operands)
            case "store":
                return self._store(op.types[-1], *operands)
            case "dot":
                left, right = (
                    _whole(*pair).to(operands[2].dtype) for pair in zip(operands, op.types[-3:-1], strict=False)
                )
                return left @ right + operands[2]
            case "reduce" | "scan":
                return self._combine(op, operands)
            case "scf.if":
                taken = op.regions[0 if operands[0].item() else 1 :][:1]
                return self.region(taken[0], [], []) if taken else []
            case "assert":
                if not operands[0].all():
                    raise AssertionError(f"device-side assert:{op.text}")
                return []
            case "llvm.intr.assume" | "gpu.barrier" | "ttg.barrier":
                return []
        return elementwise(op.name, op.text, op.types[-1] if op.types else None, operands)

    def _combine(self, op: Operation, operands: tuple[Tensor, ...]) -> list[Tensor]:
        axis, (region,) = op.number("axis") + 1, op.regions
        shape = next(kind for kind in op.types if kind.shape)
        parts = list(torch.broadcast_tensors(*(_whole(operand, shape) for operand in operands)))
        # The region takes scalars from outside, which lack these dimensions. So programs go last in here.
        parts = [part.movedim(0, -1).movedim(axis - 1, 0) for part in parts]

        def combined(left: slice, right: slice) -> list[Tensor]:
            return self.region(region, region.arguments, [part[side] for side in (left, right) for part in parts])

        if op.name == "tt.reduce":
            while len(parts[0]) > 1:
                parts = combined(slice(len(parts[0]) // 2), slice(len(parts[0]) // 2, None))
            return [part[0].movedim(-1, 0) for part in parts]
        if "reverse = true" in op.text:
            raise NotImplementedError("the mock card has no reverse scan")
        for distance in (2**power for power in range(len(parts[0]).bit_length() - 1)):
            sums = combined(slice(-distance), slice(distance, None))
            parts = [torch.cat([part[:distance], later]) for part, later in zip(parts, sums, strict=True)]
        return [part.movedim(0, axis - 1).movedim(-1, 0) for part in parts]

    def _window(self, addresses: Tensor, kind: Type) -> tuple[Tensor, Tensor]:
        """The memory that holds these addresses, as integers of the right width, and each one's index in it."""
        width = kind.dtype.itemsize
        first, last = map(int, addresses.aminmax())
        self._use(first, last - first + width)
        memory = (ctypes.c_char * (last - first + width)).from_address(first)
        return torch.frombuffer(memory, dtype=DTYPES[f"i{8 * width}"]), (addresses - first) >> (width.bit_length() - 1)

    def _load(self, kind: Type, addresses: Tensor, mask: Tensor | None = None, other: Tensor | None = None) -> Tensor:
        if mask is None or mask.all():
            memory, indices = self._window(addresses, kind)
            return memory.take(indices).view(kind.dtype)
        addresses, mask = torch.broadcast_tensors(addresses, mask)
        bits = DTYPES[f"i{8 * kind.dtype.itemsize}"]
        loaded = torch.zeros(addresses.shape, dtype=bits)
        if mask.any():
            loaded[mask] = self._load(kind, addresses[mask]).view(bits)
        return (loaded if other is None else loaded.where(mask, other.view(bits))).view(kind.dtype)

    def _store(self, kind: Type, addresses: Tensor, values: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        values = values.view(DTYPES[f"i{8 * kind.dtype.itemsize}"])
        if mask is not None and not mask.all():
            addresses, values, mask = torch.broadcast_tensors(addresses, values, mask)
            addresses, values = addresses[mask], values[mask]
        if addresses.numel():
            memory, indices = self._window(addresses, kind)
            memory.put_(*torch.broadcast_tensors(indices, values))
        return []
