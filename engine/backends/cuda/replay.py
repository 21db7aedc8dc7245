"""`mode: reduce-overhead`: raw CUDA graphs, which unlike Inductor's can be replayed by any thread.

All captures on a device share one memory pool and one staging buffer. A capture reads its activations from the staging
buffer and ends by copying its results there, so nothing in the pool is alive between replays. They can therefore run in
any order, and the memory grows to the largest block's need. Weights are read where they lie: a capture is replayed
only when the weights gathered for this very call have the addresses that it recorded.
"""

import re
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import first_line
from ...ir.distance import agree
from ...ir.execute import copy_into
from ...ir.program import Program
from ...ir.sizes import span
from ...report.stats import log
from ..executable import Caller, Executable, as_tensors

_ALIGNMENT = 512
# Weights that are streamed or cast keep moving. After this many captures in quick succession a block makes no more.
_MAX_SHORT_CAPTURES = 3
_SHORT_CAPTURE_REPLAYS = 2
# When there are more graphs that nothing replays than this, and than graphs in use, all are dropped and made again.
_MAX_UNUSED = 64
# Solvers read their status back, which would abort a capture.
_WAITS = re.compile(r"aten\.(linalg_(?!\w*norm|cross|vecdot|matmul)|p?inverse|cholesky|svd|qr|lu_|det\.|(s?log)det)")


class CudaRecorder:
    """All that touches CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        # Torch hands out each of its few streams many times. Those of this priority are seldom anyone else's.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._finished = torch.cuda.Event()
        # All stay until all go: dropping one frees cuBLAS's workspace for the stream, which the others still use.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.bytes = 0

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                # Libraries set up their handles and workspaces for a stream on first use, which a capture forbids.
                work()
                self._stream.synchronize()
                reserved = torch.cuda.memory_reserved(self._device)
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
                # Under CUDA's own allocator a graph gets its memory at its first launch.
                graph.replay()
                self.bytes += max(torch.cuda.memory_reserved(self._device) - reserved, 0)
        except Exception:
            # A capture that has failed leaves its pool unfit for another.
            self._pool = torch.cuda.graph_pool_handle()
            raise
        finally:
            current.wait_stream(self._stream)
        return graph.replay

    def begin(self) -> None:
        # The last user of the staging buffer may have been on another stream.
        torch.cuda.current_stream(self._device).wait_event(self._finished)

    def end(self) -> None:
        self._finished.record(torch.cuda.current_stream(self._device))

    def close(self) -> None:
        torch.cuda.synchronize(self._device)
        self.graphs.clear()
        torch.cuda.empty_cache()


@dataclass
class _Capture:
    addresses: list[int]
    wasted: int = 0
    replays: int = 0
    replay: Callable[[], None] | None = None
    inputs: Sequence[torch.Tensor] = ()
    outputs: Sequence[torch.Tensor] = ()

    def wasted_after_move(self) -> int:
        return 0 if self.replays >= _SHORT_CAPTURE_REPLAYS else self.wasted + (self.replay is not None)


class Replayed:
    """The executable that replays another. Each module that it serves has a capture of its own."""

    def __init__(self, replayer: "Replayer", inner: Executable, program: Program, name: str) -> None:
        self._replayer, self.inner, self.program, self.name = replayer, inner, program, name
        self.activations = sorted(set(range(len(program.inputs))) - set(program.weights))

    def __call__(self, inputs: Sequence[Any], call: Caller) -> list[Any]:
        return self._replayer.run(self, inputs, call)

    def launch(self, inputs: Sequence[Any], call: Caller) -> list[torch.Tensor]:
        return as_tensors(self.inner(inputs, call), inputs, self.program)


class _DevicePool:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorder = CudaRecorder(device)
        self.staging = torch.empty(0, dtype=torch.uint8, device=device)
        self.captures: weakref.WeakKeyDictionary[Replayed, weakref.WeakKeyDictionary[Any, _Capture]]
        self.captures = weakref.WeakKeyDictionary()

    def size(self) -> int:
        return self.staging.numel() + int(self.recorder.bytes)

    def run(self, work: Replayed, inputs: Sequence[Any], call: Caller) -> list[Any]:
        addresses = [inputs[index].data_ptr() for index in work.program.weights]
        by_block = self.captures.setdefault(work, weakref.WeakKeyDictionary())
        capture = by_block.get(call.module)
        if capture is None or capture.addresses != addresses:
            # The first call at these addresses is an ordinary one: only weights that stay put are worth a capture.
            if call.may_capture:
                by_block[call.module] = _Capture(addresses, capture.wasted_after_move() if capture else 0)
            return work.inner(inputs, call)
        if capture.wasted >= _MAX_SHORT_CAPTURES or torch.cuda.is_current_stream_capturing():
            return work.inner(inputs, call)
        if capture.replay:
            capture.replays += 1
            return self._replay(work, capture, inputs)
        if not call.may_capture:
            return work.inner(inputs, call)
        expected = work.launch(inputs, call)
        try:
            with call.outside_scopes():
                self._capture(work, capture, inputs, expected, call)
                # The recorder's warm-up has left the right results there, which would pass for a replay's.
                self.staging.fill_(255)
                if not all(map(agree, self._replay(work, capture, inputs), expected)):
                    raise RuntimeError("the replay gave another result")
        except Exception as error:
            log.warning("Kiln runs %s without CUDA graph replay: %s", work.name, first_line(error))
            capture.replay, capture.wasted = None, _MAX_SHORT_CAPTURES
        return expected

    def _capture(self, work: Replayed, capture: _Capture, inputs: Sequence[Any], outputs: Any, call: Caller) -> None:
        if name := next((name for name, *_ in work.program.ops if _WAITS.match(name)), None):
            raise RuntimeError(f"{name} waits for the device")
        used = sum(bool(each.replay) for by_block in self.captures.values() for each in by_block.values())
        if len(self.recorder.graphs) - used > max(used, _MAX_UNUSED):
            self._forget_captures()
            self.recorder.close()
            self.recorder = CudaRecorder(self.device)
        staged = self._stage([*(inputs[index] for index in work.activations), *outputs])
        capture.inputs, capture.outputs = staged[: len(work.activations)], staged[len(work.activations) :]
        static = list(inputs)
        for index, buffer in zip(work.activations, capture.inputs, strict=True):
            copy_into(buffer, inputs[index])
            static[index] = buffer
        results = capture.outputs

        def launch() -> None:
            for buffer, output in zip(results, work.launch(static, call), strict=True):
                copy_into(buffer, output)

        capture.replay = self.recorder.capture(launch)

    def _replay(self, work: Replayed, capture: _Capture, inputs: Sequence[Any]) -> list[torch.Tensor]:
        assert capture.replay
        self.recorder.begin()
        for buffer, index in zip(capture.inputs, work.activations, strict=True):
            copy_into(buffer, inputs[index])
        capture.replay()
        outputs = [buffer.clone() for buffer in capture.outputs]
        self.recorder.end()
        return outputs

    def _forget_captures(self) -> None:
        for by_block in self.captures.values():
            for capture in by_block.values():
                capture.replay, capture.inputs, capture.outputs = None, (), ()

    def _stage(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Views of the staging buffer, laid out as `tensors` are."""
        lengths = [span(tensor.shape, tensor.stride()) * tensor.element_size() for tensor in tensors]
        padded = [-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths]
        self.recorder.begin()
        # Ordinary tensors, so that threads in and out of inference mode can both write to them.
        with torch.inference_mode(False):
            if sum(padded) > self.staging.numel():
                self._forget_captures()
                self.staging = self.staging.new_empty(sum(padded))
            pieces = self.staging[: sum(padded)].split(padded)
            return [p.view(t.dtype).as_strided(t.shape, t.stride()) for p, t in zip(pieces, tensors, strict=True)]


class Replayer:
    """One device's captures. The pool is made for the first, and goes with them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.RLock()
        self._pool: _DevicePool | None = None

    def run(self, work: Replayed, inputs: Sequence[Any], call: Caller) -> list[Any]:
        with self._lock:
            if not (call.may_capture or self._pool):
                return work.inner(inputs, call)
            self._pool = self._pool or _DevicePool(self._device)
            return self._pool.run(work, inputs, call)

    def size(self) -> int:
        pool = self._pool
        return pool.size() if pool else 0

    def release(self) -> int:
        with self._lock:
            if self._pool is None:
                return 0
            freed, recorder = self._pool.size(), self._pool.recorder
            self._pool = None
            recorder.close()
            return freed
