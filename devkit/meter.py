"""Measures what Kiln does in this process, and how far apart two results are."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .paths import import_kiln

TOLERANCE = 1e-4  # between float32 results that differ in the order of their sums


@contextmanager
def counting() -> Iterator[dict[str, int]]:
    """On leaving, the dict holds how far each of Kiln's counters rose."""
    rose: dict[str, int] = {}
    import_kiln()
    from kiln.engine.runtime.engine import DEFAULT

    # The whole status would list the cache's folder.
    before = DEFAULT.stats.counters()
    yield rose
    rose.update({name: value - before[name] for name, value in DEFAULT.stats.counters().items()})


def entries() -> list[Any]:
    """Those that have a graph."""
    import_kiln()
    from kiln.engine.runtime.engine import DEFAULT

    return [entry for cache in DEFAULT.entries.every() for entry in cache.with_graphs()]


def loaded_graphs() -> set[Any]:
    return {entry.graph for entry in entries()}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 distance as a share of the expected norm."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_same(pipe: Any, eager: Any, whole: bool = True, **call: Any) -> dict[str, int]:
    """Runs both pipelines. Graphs must have served the first, and with `whole` every one of its block calls."""
    from .pipelines import generate

    with counting() as rose:
        actual = generate(pipe, **call)
    assert relative_error(actual, generate(eager, **call)) < TOLERANCE
    assert rose["graph_calls"] > 0
    assert not whole or rose["eager_calls"] == 0, import_kiln().report()
    return rose


def live_tensor_bytes() -> int:
    gc.collect()
    tensors = (thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def warnings_in(caplog: Any) -> list[str]:
    return [line.getMessage() for line in caplog.records if line.name == "kiln" and line.levelno >= logging.WARNING]
