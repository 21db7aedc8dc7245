"""How a trace deals with other ranks: collectives become call-outs, and waiting for one is put off while it can be."""

from types import FrameType
from typing import Any

from .. import ranks
from ..callouts.candidates import stack
from ..errors import Code
from ..ir import execute, fakes, operators
from ..private import FakeTensor, tree_leaves

# For an operator that is recorded like any other.
LOCAL = object()
_PLANNING = "torch.distributed.tensor._sharding_prop"


def _leaves_it_running(frame: FrameType) -> bool:
    is_torchs = frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
    return is_torchs and bool(frame.f_locals.get("async_op") or frame.f_code.co_name in ("isend", "irecv"))


class Exchanges:
    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        # The tracer sets these. They record a collective with its result, and a wait.
        self.issue: Any = None
        self.wait: Any = None
        self.has_distributed_tensors = False
        # What is under way. Collectives with no work between them are waited for together, which spares a piece.
        self._groups: list[list[FakeTensor]] = []
        self._is_open = False

    def result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Of an operator that is not to be recorded, or else LOCAL."""
        recorder = self._recorder
        if self.has_distributed_tensors and any(each.f_globals.get("__name__") == _PLANNING for each in stack()):
            # Torch tries an operator on tensors of its own, the first time only.
            return func(*args, **kwargs)
        if operators.is_wait(func):
            self._groups += [] if self._is_open and self._groups else [[]]
            self._groups[-1] += execute.as_values(args[0])
            self._is_open = True
            return args[0]
        if not operators.may_communicate(func) or not (
            operators.is_torchs_collective(func) or recorder.watcher.ask(ranks.has_others)
        ):
            self._before(func, args, kwargs)
            return LOCAL
        if not operators.is_collective(func):
            # The function around it may do for a call-out, unless it returns while its tensors are being written.
            code = Code.UNTRACEABLE if any(map(_leaves_it_running, stack())) else Code.NATIVE_CODE
            recorder.refuse(f"it calls {func.overloadpacket}, which has effects that must not be repeated", code)
        self._finish_for(args, kwargs)
        return self.issue(func, args, kwargs, func(*args, **kwargs))

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._groups:
            return
        if func._schema.is_mutable:
            # It may write into what is being sent.
            self.finish()
        elif not self._is_view(func, args, kwargs):
            self._is_open = False
            self._finish_for(args, kwargs)

    def _is_view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not func.is_view:
            return False
        # A reshape may copy.
        return all(
            fakes.storage_id(each) == fakes.storage_id(args[0]) for each in execute.as_values(func(*args, **kwargs))
        )

    def _finish_for(self, *operands: Any) -> None:
        used = {fakes.storage_id(each) for each in tree_leaves(operands) if type(each) is FakeTensor}
        for group in [each for each in self._groups if not used.isdisjoint(map(fakes.storage_id, each))]:
            self._groups = [each for each in self._groups if each is not group]
            self.wait(group)

    def finish(self) -> None:
        """Before other foreign code, and at the block's end."""
        groups, self._groups = self._groups, []
        if groups:
            self.wait([tensor for group in groups for tensor in group])
