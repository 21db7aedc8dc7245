"""An eighth of a large tensor, in which a fault in any one token, column or tile still shows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_SMALL = 2**20
_GROUP = 8
# A comparison takes this many neighbours together. The noise of fewer would vary more, and widen its tolerance.
_FEWEST_SUMS = 64
# The work is done in at least this many chunks, so that it needs less of the device's memory than the tensor has.
_CHUNKS, _LARGEST_CHUNK = 32, 2**22


def sketch(tensor: Tensor) -> list[Tensor]:
    """On the CPU. A row stands for a place along the longest side, and has the means of groups of its neighbours.

    Their signs are random, and the same for equal shapes, so that errors do not cancel. One value that is not finite
    would hide its group. It counts as a number, and shows as what it is in a second tensor, each row's largest value.
    """
    rows = max(tensor.shape, default=1)
    width = tensor.numel() // max(rows, 1)
    group = min(_GROUP, width // _FEWEST_SUMS)
    if tensor.numel() < _SMALL or group < 2 or not tensor.is_floating_point() or tensor.element_size() < 2:
        return [tensor.to("cpu", copy=True)]
    kind, generator = torch.promote_types(tensor.dtype, torch.float32), torch.Generator().manual_seed(0)
    signs = torch.randint(2, (width,), generator=generator, device="cpu").mul(2).sub(1).to(tensor.device, kind) / group
    means, largest = (torch.empty(rows, each, dtype=tensor.dtype, device="cpu") for each in (-(-width // group), 1))
    step = max(min(rows // _CHUNKS, _LARGEST_CHUNK // width), 1)
    by_row = tensor.movedim(tensor.shape.index(rows), 0)
    for start in range(0, rows, step):
        chunk = by_row[start : start + step].to(kind, memory_format=torch.contiguous_format, copy=True).flatten(1)
        largest[start : start + step] = torch.linalg.vector_norm(chunk, torch.inf, 1, keepdim=True).to(tensor.dtype)
        chunk = chunk.nan_to_num_(1, 2, -2).mul_(signs)
        chunk = pad(chunk, (0, -width % group)) if width % group else chunk
        means[start : start + step] = chunk.unflatten(1, (-1, group)).sum(2).to(tensor.dtype)
    # The parts at its edges would have few sums otherwise.
    return [pad(means, (0, -means.size(1) % _FEWEST_SUMS, 0, -rows % _FEWEST_SUMS)), largest]
