"""`mode: reduce-overhead`: raw CUDA graphs, which unlike Inductor's can be replayed by any thread.

All captures on a device share one memory pool and one staging buffer. A capture reads its activations from the staging
buffer and leaves its results there, so nothing in the pool is alive between replays. They can therefore run in
any order, and the memory grows to the largest block's need. Weights are read where they lie: a capture is replayed
only when the weights gathered for this very call have the addresses that it recorded.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ...errors import first_line
from ...ir.distance import agree
from ...ir.execute import copy_into
from ...ir.memory import peak_bytes
from ...ir.program import Program
from ...report.stats import log
from ..executable import Caller, Executable, as_tensors
from . import allocations
from .recorder import CudaRecorder
from .staging import Place, Staging, copy_all, room_for

# Weights that are streamed or cast keep moving. After this many captures in quick succession a block makes no more.
_MAX_SHORT_CAPTURES = 3
_SHORT_CAPTURE_REPLAYS = 2
# When there are more graphs that nothing replays than this, and than graphs in use, all are dropped and made again.
_MAX_UNUSED = 64
# Beside the pool, this many times as much has to stay free for what runs without replay, as an audit does.
_RESERVE = 2
# A pool has gaps between its tensors, and a measured peak may miss what torch's own operators allocate.
_WITH_GAPS = 1.6
# Asking for room takes long, so a block that has found none lets this many calls pass.
_PAUSE = 8


class ReplayCaller(Caller, Protocol):
    def spare_memory(self, device: torch.device) -> float: ...

    def without_evictions(self) -> AbstractContextManager[None]: ...


@dataclass
class _Capture:
    addresses: list[int]
    wasted: int = 0
    replays: int = 0
    pause: int = 0
    replay: Callable[[], None] | None = None
    # For each activation, where in the staging buffer it lay already. The others are copied to `inputs`.
    offsets: list[int | None] = field(default_factory=list)
    inputs: dict[int, Place] = field(default_factory=dict)
    outputs: Sequence[Place] = ()

    def forget(self) -> None:
        self.replay, self.replays, self.inputs, self.outputs = None, 0, {}, ()

    def wasted_after_move(self) -> int:
        return 0 if self.replays >= _SHORT_CAPTURE_REPLAYS else self.wasted + (self.replay is not None)


class Replayed:
    """The executable that replays another. Each module that it serves has a capture of its own.

    `inner` may have `peak_bytes`, an estimate of its memory, and `lent`, the positions of the results that are soon
    let go. Those stay in the staging buffer, where the next replay reads them.
    """

    def __init__(self, replayer: "Replayer", inner: Executable, program: Program, name: str) -> None:
        self._replayer, self.inner, self.program, self.name = replayer, inner, program, name
        self.activations = sorted(set(range(len(program.inputs))) - set(program.weights))
        self.lent: Set[int] = getattr(inner, "lent", frozenset())
        self.need: int = getattr(inner, "peak_bytes", None) or peak_bytes(program)

    def __call__(self, inputs: Sequence[Any], call: ReplayCaller) -> list[Any]:
        return self._replayer.run(self, inputs, call)

    def launch(self, inputs: Sequence[Any], call: Caller) -> list[torch.Tensor]:
        return as_tensors(self.inner(inputs, call), inputs, self.program)


@dataclass(eq=False)
class _Known:
    """About one executable."""

    captures: weakref.WeakKeyDictionary[Any, _Capture] = field(default_factory=weakref.WeakKeyDictionary)
    # The bytes of its activations and results.
    staged: int = 0
    # For `allocations.placed`, and the memory that it then needs besides.
    results: dict[int, int] = field(default_factory=dict)
    need: int = 0
    # The threads that have run it on the recorder's stream.
    warmed_up: set[int] = field(default_factory=set)
    lacked_room: bool = False


class _DevicePool:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.device, self._stream = stream.device, stream
        self.recorder, self.staging = CudaRecorder(stream), Staging(0, self.device)
        self._known: weakref.WeakKeyDictionary[Replayed, _Known] = weakref.WeakKeyDictionary()
        # The last user of the staging buffer may have been on another stream, and a loan is read after its replay.
        self._finished = torch.cuda.Event()
        self._borrowers: set[torch.cuda.Stream] = set()

    def size(self) -> int:
        return self.staging.size + int(self.recorder.bytes)

    def run(self, work: Replayed, inputs: Sequence[Any], call: ReplayCaller) -> list[Any]:
        addresses = [inputs[index].data_ptr() for index in work.program.weights]
        known = self._known.get(work) or self._known.setdefault(work, _Known())
        capture = known.captures.get(call.module)
        if capture is None or capture.addresses != addresses:
            # The first call at these addresses is an ordinary one: only weights that stay put are worth a capture.
            if call.may_capture:
                known.captures[call.module] = _Capture(addresses, capture.wasted_after_move() if capture else 0)
                if not (known.staged or torch.cuda.is_current_stream_capturing()):
                    return self._measure(work, inputs, call)
            return work.inner(inputs, call)
        if capture.wasted >= _MAX_SHORT_CAPTURES or torch.cuda.is_current_stream_capturing():
            return work.inner(inputs, call)
        if capture.replay and self._fits(work, capture, inputs):
            capture.replays += 1
            return self._replay(work, capture, inputs)
        if capture.pause or not call.may_capture:
            capture.pause = max(capture.pause - 1, 0)
            return work.inner(inputs, call)
        if capture.replay:
            capture.wasted = capture.wasted_after_move()
            capture.forget()
        return self._first_replay(work, capture, inputs, call)

    def _measure(self, work: Replayed, inputs: Sequence[Any], call: Caller) -> list[Any]:
        known, program = self._known[work], work.program
        outputs, known.results, peak = allocations.watch(lambda: work.inner(inputs, call), self.device)
        known.need = min(int(peak * _WITH_GAPS), work.need)
        staged = [*(inputs[index] for index in (*work.activations, *program.written)), *outputs[: len(program.outputs)]]
        known.staged = sum(map(room_for, staged))
        return outputs

    def _offsets(self, work: Replayed, inputs: Sequence[Any]) -> list[int | None]:
        return [self.staging.offset_of(inputs[index]) for index in work.activations]

    def _fits(self, work: Replayed, capture: _Capture, inputs: Sequence[Any]) -> bool:
        """Whether it would read the loans that it is given, and overwrite none."""
        written = (*capture.inputs.values(), *capture.outputs)
        return capture.offsets == self._offsets(work, inputs) and self.staging.are_free(written)

    def _first_replay(self, work: Replayed, capture: _Capture, inputs: Sequence[Any], call: ReplayCaller) -> list[Any]:
        expected = work.launch(inputs, call)
        with call.outside_scopes():
            try:
                if not self._capture(work, capture, inputs, expected, call):
                    capture.pause = _PAUSE
                    return expected
                # Making it has left the right results there, which would pass for a replay's.
                self.staging.spoil(capture.outputs)
                outputs = self._replay(work, capture, inputs, True)
                if all(map(agree, outputs, expected)):
                    # The next piece is captured with its inputs where they will lie from now on.
                    return [pair[at in work.lent] for at, pair in enumerate(zip(expected, outputs, strict=True))]
                _give_up(work, capture, "the replay gave another result")
                return expected
            except Exception as error:
                _give_up(work, capture, first_line(error))
            # Outside the handler, whose traceback holds the capture's tensors.
            self.start_over()
        return expected

    def _capture(
        self, work: Replayed, capture: _Capture, inputs: Sequence[Any], outputs: list[Any], call: ReplayCaller
    ) -> bool:
        """Returns False if there is no room."""

        def plan() -> tuple[list[int], list[tuple[int, torch.Tensor]]]:
            copied = [index for index in work.activations if self.staging.offset_of(inputs[index]) is None]
            # Loans come first, so that they lie close together.
            tensors = [*outputs, *(inputs[index] for index in copied)]
            return copied, list(zip(self.staging.plan(tensors), tensors, strict=True))

        known = self._known[work]
        if not self._make_room(work, max(start + room_for(tensor) for start, tensor in plan()[1]), call):
            if not known.lacked_room:
                log.info("Kiln runs %s without CUDA graph replay: the device has too little memory to spare", work.name)
            known.lacked_room = True
            return False
        copied, planned = plan()
        places = [self.staging.place(*each) for each in planned]
        capture.outputs, capture.inputs = places[: len(outputs)], dict(zip(copied, places[len(outputs) :], strict=True))
        capture.offsets, results = self._offsets(work, inputs), [place.view for place in capture.outputs]
        static = [capture.inputs[at].view if at in capture.inputs else each for at, each in enumerate(inputs)]

        def launch() -> None:
            with allocations.placed(known.results, [self.staging.storage(place) for place in capture.outputs]):
                pairs = zip(results, work.launch(static, call), strict=True)
            for target, result in pairs:
                if result.data_ptr() != target.data_ptr():
                    copy_into(target, result)

        self._copy_in(capture, inputs)
        if threading.get_ident() not in known.warmed_up:
            self.recorder.warm_up(launch)
            known.warmed_up.add(threading.get_ident())
        with call.without_evictions():
            capture.replay = self.recorder.capture(launch)
        return True

    def _make_room(self, work: Replayed, staged: int, call: ReplayCaller) -> bool:
        """Only out of what the host has no use for. Dynamic VRAM would evict weights, and spoil the capture too."""
        known, every, spare = self._known[work], list(self._known.values()), call.spare_memory(self.device)
        if staged <= self.staging.size and known.need <= self.recorder.need:
            used = sum(bool(capture.replay) for each in every for capture in each.captures.values())
            if len(self.recorder.graphs) - used <= max(used, _MAX_UNUSED):
                return spare >= work.need
        # Growing costs all captures, so it is done for those that came after this one too, if they fit.
        later = every[every.index(known) :]
        least = max(staged, known.staged, self.staging.size), max(known.need, self.recorder.need)
        most = max(least[0], *(each.staged for each in later)), max(least[1], *(each.need for each in later))
        room = spare + self.size()
        fitting = (each for each in (most, least) if sum(each) + _RESERVE * max(sum(each), work.need) <= room)
        if sizes := next(fitting, None):
            self.start_over()
            self.recorder, self.staging = CudaRecorder(self._stream, sizes[1]), Staging(sizes[0], self.device)
        return bool(sizes)

    def start_over(self) -> None:
        """Gives all memory back. What has been learnt about the blocks stays."""
        for known in self._known.values():
            known.warmed_up.clear()
            for capture in known.captures.values():
                capture.forget()
        # A borrower's stream may still be reading.
        torch.cuda.synchronize(self.device)
        recorder, self.recorder, self.staging = self.recorder, CudaRecorder(self._stream), Staging(0, self.device)
        self._borrowers.clear()
        recorder.close()

    def _copy_in(self, capture: _Capture, inputs: Sequence[Any]) -> torch.cuda.Stream:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._finished)
        for other in self._borrowers - {stream}:
            stream.wait_stream(other)
        copy_all([place.view for place in capture.inputs.values()], [inputs[index] for index in capture.inputs])
        return stream

    def _replay(self, work: Replayed, capture: _Capture, inputs: Sequence[Any], lends_all: bool = False) -> list[Any]:
        assert capture.replay
        stream = self._copy_in(capture, inputs)
        capture.replay()
        outputs, copies, views = [], [], []
        for position, place in enumerate(capture.outputs):
            if lends_all or position in work.lent:
                outputs.append(self.staging.lend(place))
            else:
                outputs.append(copy := place.view.new_empty_strided(place.view.shape, place.view.stride()))
                copies.append(copy)
                views.append(place.view)
        copy_all(copies, views)
        self._finished.record(stream)
        if work.lent:
            self._borrowers.add(stream)
        return outputs


def _give_up(work: Replayed, capture: _Capture, why: str) -> None:
    log.warning("Kiln runs %s without CUDA graph replay: %s", work.name, why)
    capture.forget()
    capture.wasted = _MAX_SHORT_CAPTURES


class Replayer:
    """One device's captures. The pool is made for the first, and goes with them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.RLock()
        self._pool: _DevicePool | None = None

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One for all its pools, since libraries keep a workspace for each stream that they have seen."""
        # Torch hands out each of its few streams many times. Those of this priority are seldom anyone else's.
        return torch.cuda.Stream(self._device, priority=-1)

    def run(self, work: Replayed, inputs: Sequence[Any], call: ReplayCaller) -> list[Any]:
        with self._lock:
            if not (call.may_capture or self._pool):
                return work.inner(inputs, call)
            self._pool = self._pool or _DevicePool(self._stream)
            return self._pool.run(work, inputs, call)

    def size(self) -> int:
        pool = self._pool
        return pool.size() if pool else 0

    def release(self) -> int:
        with self._lock:
            if self._pool is None:
                return 0
            pool, self._pool = self._pool, None
            freed = pool.size()
            pool.start_over()
            return freed
