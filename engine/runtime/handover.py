"""Spares the copy into a tensor that a block writes to: the tensor takes over the memory of the graph's output."""

import sys
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Gives a tensor the values of a graph's output.
Write = Callable[[Tensor, Tensor], None]

# The users of a storage that only one tensor has, while Python has an object for it.
_TENSOR_AND_OBJECT = 2
# Tensors whose address stands in someone's CUDA graph.
_captured = WeakIdKeyDictionary()


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def copy_into(target: Tensor, result: Tensor) -> None:
    if _is_capturing(target):
        _captured[target] = True
    target.copy_(result)


class Handover:
    """For one block. It copies whenever someone could still reach the tensor's old memory."""

    def __init__(self, tensors_per_call: int) -> None:
        self._earlier: deque[weakref.ref[Tensor]] = deque(maxlen=tensors_per_call)

    def __call__(self, target: Tensor, result: Tensor) -> None:
        # A tensor that outlives a call may be a fixed buffer, whose address a CUDA graph or a library has kept.
        is_transient = len(self._earlier) == self._earlier.maxlen and self._earlier[0]() is None
        self._earlier.append(weakref.ref(target))
        if is_transient and _can_move(target, result):
            target.set_(result)  # type: ignore[call-overload]
        else:
            copy_into(target, result)


def _can_move(target: Tensor, result: Tensor) -> bool:
    old, new = target.untyped_storage(), result.untyped_storage()
    # Views, NumPy arrays and DLPack exports hold on to the storage or to the tensor. Lent memory cannot be resized.
    return (
        torch._C._storage_Use_Count(old._cdata) == torch._C._storage_Use_Count(new._cdata) == _TENSOR_AND_OBJECT
        and sys.getrefcount(old) == sys.getrefcount(new)
        and target._use_count() == 1
        and old.resizable()
        and target.stride() == result.stride()
        and (not old.is_shared() if target.is_cpu else target.is_cuda)
        and not (_is_capturing(target) or (_captured and target in _captured))
    )
