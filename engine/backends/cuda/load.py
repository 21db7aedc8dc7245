"""Loads a GPU graph from its own bytes, with no compiler and none of Inductor's folders."""

import hashlib
import json
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import settings
from ...ir.program import digest
from ...ir.sizes import span
from ...store.cache import Cache
from ..cpu import native
from . import allocations, write_back
from .choices import Choices
from .int8_attention import int8_attention
from .products import joined_linear

# Inductor promises its kernels that every input starts at such a multiple.
_ALIGNMENT = 16

# Gets each of Inductor's kernels before it is loaded, to name the card.
Move = Callable[[Any], None]


class StoredKernel(NamedTuple):
    """Kept as a tuple. Its layout is part of the graph file's format."""

    name: str
    source: str
    # Inductor's object for the kernel, with one built variant for each launch setting that it would try.
    pickled: bytes
    binaries: list[bytes | None]


class TritonGraph:
    """Inductor times a kernel's launch settings at its first launch. The winners are kept for this kind of card."""

    def __init__(self, code: dict[str, Any], cache: Cache, identity: str, choices: Choices, move: Move) -> None:
        stored = {name: StoredKernel(*fields) for name, fields in code["kernels"].items()}
        content = hashlib.sha256(b"".join(kernel.pickled for kernel in stored.values())).hexdigest()
        self._cache, self._mark = cache, digest("launch settings", content, identity)
        winners = json.loads(self._cache.read(self._mark) or "{}")
        with settings.scratch_folder() as folder:
            kernels = {name: _loaded(each, winners.get(name), Path(folder), move) for name, each in stored.items()}
        self._untuned = {name: kernel for name, kernel in kernels.items() if len(kernel.launchers) > 1}
        self._tuning = threading.Lock()
        own = {"choices": choices, "joined_linear": joined_linear, "int8_attention": int8_attention}
        self._call, self._sizes = native.load(code, kernels | own), code["sizes"]
        self._recipe: write_back.Recipe | None = code.get("updates")

    @property
    def needs_tuning(self) -> bool:
        return bool(self._untuned)

    def __call__(self, inputs: list[Any]) -> Any:
        for index in range(self._sizes, len(inputs)):
            if inputs[index].data_ptr() % _ALIGNMENT:
                inputs[index] = _moved(inputs[index])
        results = self._tune(inputs) if self._untuned else allocations.as_asked(self._call)(inputs)
        return write_back.with_updates(results, self._recipe) if self._recipe else results

    def _tune(self, inputs: list[Any]) -> Any:
        # Tuning unloads the settings that lose, which another thread must not be launching.
        with self._tuning:
            outputs = allocations.as_asked(self._call)(inputs)
            if untuned := self._untuned:
                winners = {name: str(kernel.launchers[0].config) for name, kernel in untuned.items()}
                self._cache.write(self._mark, json.dumps(winners).encode())
                self._untuned = {}
            return outputs


def _loaded(stored: StoredKernel, winner: str | None, folder: Path, move: Move) -> Any:
    def from_source() -> Any:
        from ...private import PyCodeCache

        return getattr(PyCodeCache.load(stored.source), stored.name)

    kernel = pickle.loads(stored.pickled)
    kernel.restore_after_unpickle(None)
    kernel._reload_kernel = from_source
    variants = list(zip(kernel.compile_results, stored.binaries, strict=True))
    variants = [pair for pair in variants if str(pair[0].config) == winner][:1] or variants
    for number, (result, binary) in enumerate(variants):
        if binary is not None:
            path = folder / f"{stored.name}-{number}"
            path.write_bytes(binary)
            result.kernel.cubin_path = str(path)
    kernel.compile_results = [result for result, _ in variants]
    move(kernel)
    kernel._make_launchers()
    return kernel


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """The same layout in new memory, which is aligned."""
    layout = tensor.shape, tensor.stride()
    return tensor.as_strided((span(*layout),), (1,)).clone().as_strided(*layout)
