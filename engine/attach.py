"""Keeps Kiln on a torch module for good, for hosts that have no wrapper of their own to hang it on."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .host import Host
from .runtime.model import Setup, state_of
from .runtime.run import Run
from .runtime.shelves import shapes_of

Progress = Callable[[int, int], None]


class Attachment:
    """Takes the place that `Module.compile` uses, so hooks, `forward`, pickling and copying are not disturbed."""

    def __init__(self, module: nn.Module, host: Host, setup: Setup, progress: Progress) -> None:
        self.setup = setup
        self._module = weakref.ref(module)
        self._host, self._progress = host, progress
        self._local = threading.local()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if torch.is_grad_enabled() or not tensors or torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        first = tensors[0]
        with state_of(module).lock:
            # Calls with the same shapes, one after another on one thread, are the steps of one run.
            shapes = shapes_of(args, kwargs)
            if getattr(self._local, "shapes", None) != shapes:
                self._local.shapes, self._local.run = shapes, Run(self._host, module, self.setup, self._progress)
            resolution = "x".join(map(str, first.shape[1:]))
            with self._local.run.step(resolution, first.device):
                return module._call_impl(*args, **kwargs)


def attach(module: nn.Module, host: Host, setup: Setup, progress: Progress) -> None:
    module._compiled_call_impl = Attachment(module, host, setup, progress)


def attachment_of(module: nn.Module) -> Attachment | None:
    found = vars(module).get("_compiled_call_impl")
    return found if isinstance(found, Attachment) else None


def detach(module: nn.Module) -> None:
    if attachment_of(module):
        del vars(module)["_compiled_call_impl"]
