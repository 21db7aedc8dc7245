"""comfy_kitchen's CUDA back end on a card that only counts: its own Python, around a library that computes nothing."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from . import control, traffic

_PRODUCT = re.compile("gemm|gemv|cutlass|linear_m1|scaled_mm")


class _CountingLibrary:
    """Each function is one kernel, which reads or writes all of each tensor that it gets."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        def launch(*args: Any) -> bool:
            control.count(b"captured" if torch.cuda.is_current_stream_capturing() else b"native", 1)
            if not _PRODUCT.search(name):
                traffic.add_tensors(name, args)
            return True

        return launch


@contextmanager
def library(functions: Any = None) -> Iterator[None]:
    """Inside, the back end is on. `functions` stands for its native library, and gets tensors for DLPack's capsules."""
    backend = importlib.import_module("comfy_kitchen.backends.cuda")
    registry = importlib.import_module("comfy_kitchen.registry").registry
    with mock.patch.multiple(backend, _C=functions or _CountingLibrary(), _wrap_for_dlpack=lambda tensor: tensor):
        registry.enable("cuda")
        try:
            yield
        finally:
            registry.disable("cuda")
