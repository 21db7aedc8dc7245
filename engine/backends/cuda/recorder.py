"""Makes CUDA graphs that share their memory, and gives that memory back."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ...shared import without_collector
from . import driver


class CudaRecorder:
    """`need` is the most memory that one of its graphs is expected to take."""

    def __init__(self, stream: torch.cuda.Stream, need: int = 0) -> None:
        self._stream, self._device, self.need = stream, stream.device, need
        self._has_own_pool = torch.cuda.get_allocator_backend() == "native"
        self._pool = torch.cuda.graph_pool_handle()
        # All stay until all go: dropping one frees cuBLAS's workspace for the stream, which the others still use.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.bytes = 0

    def warm_up(self, work: Callable[[], None]) -> None:
        """Libraries set up their handles and workspaces for a stream on first use, which a capture forbids."""
        with self._on_own_stream():
            work()
        # What torch has cached for this stream is of no use to any other.
        self._stream.synchronize()
        torch.cuda.empty_cache()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """After a failure the recorder is fit only to be closed."""
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        # The driver is not asked during a capture, which few of its calls leave valid.
        reserved = self._reserved()
        # What the collector frees may wait for the device, as a model under dynamic VRAM does.
        with self._on_own_stream(), without_collector():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                reserved = self._reserved() if self._has_own_pool else reserved
                if self._has_own_pool and len(self.graphs) == 1:
                    # Tensors that are cut from one segment leave fewer gaps than those that each get their own.
                    torch.empty(self.need, dtype=torch.uint8, device=self._device)
                work()
            finally:
                self._end(graph)
        # The driver gives a graph its memory at its first launch, and shares it among those of one stream.
        graph.replay()
        self.bytes += max(self._reserved() - reserved, 0)
        return graph.replay

    def close(self) -> None:
        torch.cuda.synchronize(self._device)
        # A traceback may hold one.
        while self.graphs:
            self.graphs.pop().reset()
        torch.cuda.empty_cache()
        if not self._has_own_pool:
            driver.trim_graph_memory(self._device)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        if not driver.restart_if_invalidated(self._stream):
            graph.capture_end()
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
        raise RuntimeError("something waited for the device during its capture")

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved(self._device) if self._has_own_pool else driver.graph_memory(self._device)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)
