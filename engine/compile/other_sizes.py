"""Makes up calls of a model at other sizes than a real one had, to learn which graphs those would need.

They are guesses. One that the model refuses costs a moment, and a graph serves only calls whose own trace it equals.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..ir import fakes

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# No model halves its input more often.
_HALVINGS = 5


def variations(arguments: Arguments, varies_frames: bool) -> Iterator[Arguments]:
    """No two sizes are equal, so that the compiler does not take them for one."""
    tensors: list[Tensor] = []
    _mapped(arguments, tensors.append)
    if not tensors or (sample := max(tensors, key=Tensor.dim)).dim() < 2:
        return
    batch, *_ = shape = list(sample.shape)
    if sample.dim() < 4:
        yield _resized(arguments, sample, [3 * batch, *(5 if size == 1 else size for size in shape[1:-1]), shape[-1]])
        return
    *middle, height, width = shape[1:]
    height, width = (-(-size // 2**_HALVINGS) * 2**_HALVINGS for size in (height, width))
    width += 2**_HALVINGS * (height == width)
    yield _resized(arguments, sample, [3 * batch, *middle, height, width])
    middle[1:] = (5 if frames == 1 and varies_frames else frames for frames in middle[1:])
    yield _resized(arguments, sample, [2 if batch == 1 else 1, *middle, height + 1, width + 1])


def _resized(arguments: Arguments, sample: Tensor, shape: list[int]) -> Arguments:
    """Other tensors follow the sample where they have its batch, or its sides at some scale."""
    mode, old_sides, new_sides = fakes.new_mode(symbolic=False), sample.shape[-2:], shape[-2:]
    scales = sorted(range(-_HALVINGS, _HALVINGS + 1), key=abs, reverse=True) if sample.dim() > 3 else ()
    sides = {_scaled(old_sides, 2.0**power): _scaled(new_sides, 2.0**power) for power in scales}

    def resize(tensor: Tensor) -> Tensor:
        sizes = list(tensor.shape)
        if sizes[:1] == [len(sample)]:
            sizes[0] = shape[0]
        if tensor.dim() == sample.dim():
            sizes[-2:] = sides.get(tuple(sizes[-2:]), sizes[-2:])
        sizes = shape if tensor is sample else sizes
        if sizes == list(tensor.shape):
            return tensor
        order = sorted(range(tensor.dim()), key=lambda dim: 0 if tensor.is_contiguous() else -tensor.stride(dim))
        dense = torch.empty_permuted(sizes, order, device="meta").stride()
        strides = [old and new for old, new in zip(tensor.stride(), dense, strict=True)]
        return fakes.fake(mode, sizes, strides, tensor.dtype, tensor.device)

    return _mapped(arguments, resize)  # type: ignore[no-any-return]


def _scaled(sides: Any, factor: float) -> tuple[int, ...]:
    return tuple(math.ceil(size * factor) for size in sides)


def _mapped(value: Any, change: Callable[[Tensor], Any], depth: int = 5) -> Any:
    """The containers are copies. Options may hold themselves, hence the depth."""
    if type(value) is Tensor and not value.is_nested and value.layout is torch.strided:
        return change(value)
    if type(value) is dict and depth:
        return {key: _mapped(item, change, depth - 1) for key, item in value.items()}
    if type(value) in (tuple, list) and depth:
        return type(value)(_mapped(item, change, depth - 1) for item in value)
    return value
