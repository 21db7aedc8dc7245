"""Tensors that have a shape and no data, with sizes that may be symbols."""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ..private import DisableTorchDispatch, DisableTorchFunction, FakeTensor, FakeTensorMode

_QUESTIONS = ("sym_", "is_contiguous", "size", "stride", "dim", "numel", "promote_types", "result_type", "can_cast")
_METADATA = ("prim::", *(f"aten::{name}" for name in _QUESTIONS))
_MAX_CACHED = 1024
# Only the thread that holds the tracing lock changes these.
_cached: deque[Any] = deque()
_depth = 0


def reads_metadata(operator: Any) -> bool:
    return bool(operator._schema.name.startswith(_METADATA))


def new_mode(symbolic: bool, env: Any = None) -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    env = env or (ShapeEnv(duck_shape=False) if symbolic else None)
    return FakeTensorMode(shape_env=env, allow_fallback_kernels=False)


def computing(symbolic: bool) -> AbstractContextManager[Any]:
    """Only the Python versions of torch's shape rules take symbols."""
    from ..private import enable_python_dispatcher

    return enable_python_dispatcher() if symbolic else nullcontext()


@contextmanager
def quiet() -> Iterator[None]:
    """Torch logs a traceback for an operator that fails on fakes. Kiln reports that itself, as a fallback."""
    thread, logger = threading.get_ident(), logging.getLogger(FakeTensor.__module__)

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(from_another_thread)


@contextmanager
def bounded_cache() -> Iterator[None]:
    """Torch keeps each operator's result on fakes for the life of the process. This takes Kiln's older ones out."""
    global _depth
    cache = FakeTensorMode.cache
    before = len(cache)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        # A dry run has traces inside it, and accounts for them all.
        if not _depth:
            _cached.extend(list(cache)[before:])
            while len(_cached) > _MAX_CACHED:
                cache.pop(_cached.popleft(), None)


def new_symbol(mode: FakeTensorMode, value: int) -> Any:
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    from ..private import ConstantSource

    env = mode.shape_env
    assert env is not None
    source = ConstantSource(f"size{len(env.var_to_range)}")
    return env.create_symintnode(env.create_symbol(value, source, DimDynamic.DYNAMIC), hint=value, source=source)


def fake(mode: FakeTensorMode, shape: Sequence[Any], strides: Sequence[Any], dtype: Any, device: Any) -> FakeTensor:
    with DisableTorchDispatch(), DisableTorchFunction():
        return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


def generic_layout(
    mode: FakeTensorMode, shape: Sequence[int], strides: Sequence[int], batch: Any = None
) -> tuple[list[Any], list[Any]]:
    """A symbol for each size above one, and strides that are products of them wherever the real ones are.

    `batch` is the symbol for a first size of one.
    """
    if batch is not None and len(shape) and shape[0] == 1 and 0 not in shape:
        rest = zip(shape[1:], strides[1:], strict=True)
        outermost = max([1, strides[0], *(size * stride for size, stride in rest if size > 1)])
        return _generic_layout(mode, [2, *shape[1:]], [strides[0] and outermost, *strides[1:]], {0: batch})
    return _generic_layout(mode, shape, strides, {})


def _generic_layout(
    mode: FakeTensorMode, shape: Sequence[int], strides: Sequence[int], given: dict[int, Any]
) -> tuple[list[Any], list[Any]]:
    sizes = [given[dim] if dim in given else new_symbol(mode, n) if n > 1 else n for dim, n in enumerate(shape)]
    known: dict[int, Any] = {0: 0, 1: 1}
    generic: list[Any] = list(strides)
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] == 1)):
        if strides[dim] not in known and shape[dim] > 1:
            known[strides[dim]] = new_symbol(mode, strides[dim])
        generic[dim] = known.get(strides[dim], strides[dim])
        if shape[dim] > 1 and strides[dim]:
            known[strides[dim] * shape[dim]] = generic[dim] * sizes[dim]
    return sizes, generic


def hint(size: Any) -> Any:
    """The value that a size has in this trace, without tying a symbol to it."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def hints(sizes: Sequence[Any]) -> list[Any]:
    return list(map(hint, sizes))


def storage_id(tensor: torch.Tensor) -> int:
    with DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)


def holds_its_data(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
