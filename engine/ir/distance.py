"""How far apart two results are."""

import math

import torch

from .program import Program

# Float32 kernels that sum in another order differ by up to about this much.
FLOAT32_NOISE = 2e-5
_CHUNK = 2**20


def noise_floor(dtype: torch.dtype) -> float:
    """A distance that the last rounding alone can explain."""
    return max(torch.finfo(dtype).eps / 2, FLOAT32_NOISE) if dtype.is_floating_point else 0.0


def half_precisions(program: Program) -> set[torch.dtype]:
    """A block with float32 inputs may still compute in half precision, as under autocast."""
    operands = [operand for _, args, kwargs in program.ops for operand in (*args, *dict(kwargs).values())]
    kinds = {operand for operand in operands if isinstance(operand, torch.dtype)} | {kind[2] for kind in program.inputs}
    return kinds & {torch.float16, torch.bfloat16}


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        return True
    return all(piece.isfinite().all() for piece in _pieces(tensor))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative L2 distance, a piece at a time. Infinite if the two are not finite in the same places."""
    difference = size = 0.0
    for mine, theirs in zip(_pieces(actual), _pieces(expected), strict=True):
        kind = torch.promote_types(theirs.dtype, torch.float32) if theirs.element_size() > 1 else torch.float32
        mine, theirs = mine.to(kind), theirs.to(mine.device, kind)
        finite = theirs.isfinite()
        if not torch.equal(mine.isfinite(), finite):
            return math.inf
        difference += float(torch.linalg.vector_norm(torch.where(finite, mine - theirs, 0))) ** 2
        size += float(torch.linalg.vector_norm(torch.where(finite, theirs, 0))) ** 2
    return math.sqrt(difference / size) if size else math.inf if difference else 0.0


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.numel() <= _CHUNK:
        return (tensor,)
    longest = max(range(tensor.dim()), key=tensor.size)
    return tensor.chunk(math.ceil(tensor.numel() / _CHUNK), longest)
