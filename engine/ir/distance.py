"""How far apart two results are."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import avg_pool2d

from . import flags
from .program import Program

# Float32 kernels that sum in another order differ by up to about this much.
FLOAT32_NOISE = 2e-5
_CHUNK = 2**20
# A part is this many neighbours in a row or in a column.
_PART = 64
# A part counts as at least this share of the tensor's mean square, or one near zero would be off by any amount.
_LEAST_SIZE = 1 / 16
# How much further than the whole the worst part may be off by rounding.
_PART_MULTIPLE = 4


class Tolerance(NamedTuple):
    whole: float
    part: float

    def times(self, factor: float) -> "Tolerance":
        return Tolerance(self.whole * factor, self.part * factor)

    def at_least(self, other: "Tolerance") -> "Tolerance":
        return Tolerance(*map(max, self, other))


class Distance(NamedTuple):
    """Relative L2 distances. They are infinite if the two results are not finite in the same places."""

    whole: float
    worst: float
    parts: torch.Tensor

    def is_within(self, tolerance: Tolerance) -> bool:
        return self.whole <= tolerance.whole and self.worst <= tolerance.part


def last_rounding(dtype: torch.dtype) -> Tolerance:
    """What the last rounding alone can explain."""
    floor = max(torch.finfo(dtype).eps / 2, FLOAT32_NOISE) if dtype.is_floating_point else 0.0
    return Tolerance(floor, _PART_MULTIPLE * floor)


def last_bit(program: Program) -> float:
    """Of the coarsest arithmetic in a block. One with float32 inputs may compute in half precision, or in TF32."""
    operands = [operand for _, args, kwargs in program.ops for operand in (*args, *dict(kwargs).values())]
    kinds = {operand for operand in operands if isinstance(operand, torch.dtype)} | {kind[2] for kind in program.inputs}
    steps = [torch.finfo(kind).eps for kind in kinds & {torch.float16, torch.bfloat16}]
    convolves = any(name.startswith("aten.conv") for name, *_ in program.ops)
    return max([FLOAT32_NOISE, *steps, flags.float32_last_bit(program.device, convolves) * (torch.float32 in kinds)])


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        return True
    return all(piece.isfinite().all() for piece in _pieces(tensor))


def agree(actual: torch.Tensor, expected: torch.Tensor, roundings: float = 1) -> bool:
    return between(actual, expected).is_within(last_rounding(expected.dtype).times(roundings))


def between(actual: torch.Tensor, expected: torch.Tensor) -> Distance:
    """A fault in one token or tile, as in a kernel's last, vanishes in the whole and shows in the worst part."""
    difference = size = 0.0
    differences, sizes = [], []
    for mine, theirs in zip(_pieces(actual), _pieces(expected), strict=True) if expected.numel() else ():
        kind = torch.promote_types(theirs.dtype, torch.float32) if theirs.element_size() > 1 else torch.float32
        mine, theirs = mine.to(kind), theirs.to(mine.device, kind)
        finite = theirs.isfinite()
        if not torch.equal(mine.isfinite(), finite):
            return Distance(math.inf, math.inf, torch.zeros(()))
        squares = torch.stack([mine - theirs, theirs]).masked_fill_(~finite, 0).abs().square_()
        sums = squares.reshape(2, -1).sum(1).tolist()
        difference, size = difference + sums[0], size + sums[1]
        first, second = _part_means(squares)
        differences.append(first)
        sizes.append(second)
    if not (difference and size):
        whole = math.inf if difference else 0.0
        return Distance(whole, whole, torch.zeros(()))
    parts = (torch.cat(differences) / (torch.cat(sizes) + _LEAST_SIZE * size / expected.numel())).sqrt_().cpu()
    return Distance(math.sqrt(difference / size), float(parts.max()), parts)


def _part_means(squares: torch.Tensor) -> torch.Tensor:
    """Of each of the two that are stacked."""
    sides = [1, 1, *(side for side in squares.shape[1:] if side > 1)][-2:]
    planes = squares.reshape(-1, 1, *sides)
    shapes = (1, min(sides[1], _PART)), (min(sides[0], _PART), 1)
    means = (avg_pool2d(planes, shape, ceil_mode=True) for shape in shapes[: 1 + (sides[0] > 1)])
    return torch.cat([each.reshape(2, -1) for each in means], 1)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.numel() <= _CHUNK:
        return (tensor,)
    longest = max(range(tensor.dim()), key=tensor.size)
    return tensor.chunk(math.ceil(tensor.numel() / _CHUNK), longest)


def jittered(tensor: torch.Tensor, step: float, seed: int) -> torch.Tensor:
    """With other last bits."""
    if tensor.dim() == 0 or tensor.element_size() < 2:
        return tensor
    generator = torch.Generator().manual_seed(seed)
    signs = torch.randint(-1, 2, tensor.shape[-2:], generator=generator, device="cpu", dtype=torch.int8)
    return tensor * (1 + step * signs.to(tensor.device, tensor.dtype))


def spread(tensor: torch.Tensor) -> float:
    """The root of the mean square of its finite values."""
    kind = torch.promote_types(tensor.dtype, torch.float32)
    size = float(torch.linalg.vector_norm(tensor, dtype=kind))
    if not math.isfinite(size):
        size = float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=kind))
    return size / math.sqrt(max(tensor.numel(), 1))


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits, as a number on its device. Sums of integers wrap around, and are the same in any order."""
    bits = tensor.contiguous().reshape(-1).view(torch.uint8)
    is_whole = len(bits) % 4 == 0 and bits.storage_offset() % 4 == 0
    return (bits.view(torch.int32) if is_whole else bits).sum(dtype=torch.int32)
