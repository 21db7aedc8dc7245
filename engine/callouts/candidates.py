"""Which function to call out to, when a trace is refused inside foreign code."""

import inspect
import sys
import types
from collections.abc import Iterable, Iterator

from ..errors import Code
from ..guard.libraries import Role, role_of
from ..guard.namespaces import Namespaces
from ..guard.reads import REDIRECTED
from ..report.reasons import HOSTS, pack_of
from .collectives import IN_PLACE

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ROOT = __name__.rsplit(".", 2)[0] + ".trace.signature"
# Its wrappers mark a function as one for no compiler to enter.
DYNAMO = "torch._dynamo.eval_frame"


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


class Candidates:
    """All by the id of their code."""

    def __init__(self, namespaces: Namespaces) -> None:
        self._namespaces = namespaces
        # Callables that were handed to the block or put on its layers, and those of them that have run.
        self.given: dict[int, types.CodeType] = {}
        self.ran: dict[int, types.CodeType] = {}
        # Functions of which the trace runs a copy.
        self.copied: set[int] = set()
        # Patches, whose numbers are inputs.
        self.patches: set[int] = set()
        self.own_package = ""
        # Those whose tensor subclasses the trace has met.
        self.weight_packages: set[str] = set()

    def give(self, code: types.CodeType, is_patch: bool) -> None:
        self.given[id(code)] = code
        if is_patch:
            self.patches.add(id(code))

    def note_caller(self, stack: Iterable[types.FrameType]) -> None:
        """Of a collective. If it goes on to read the values that it has got, it is the least that can be cut out."""
        for frame in _foreign(stack)[:1]:
            self.give(frame.f_code, is_patch=False)

    def is_in_patch(self, stack: Iterable[types.FrameType]) -> bool:
        """Whether the line at hand is a patch's, and not that of a layer or of the host that the patch has called."""
        frames = _foreign(stack) if self.patches else []
        patch = next((each for each in frames if id(each.f_code) in self.patches), None)
        return patch is not None and _package(frames[0]) == _package(patch)

    def around(self, stack: Iterable[types.FrameType], code: Code) -> types.FrameType | None:
        """The innermost function on the stack that is not the block's own."""
        frames = _foreign(stack, with_collectives=code is Code.NATIVE_CODE)
        # The outermost is the block.
        pairs = [pair for pair in zip(frames, frames[1:], strict=False) if self._can_be_called(pair[0].f_code)]
        for inner, outer in pairs:
            package = _package(inner)
            is_other = package not in (_package(outer), self.own_package) and not _is_hosts(package)
            is_cast = package in self.weight_packages and package != self.own_package
            if (
                id(inner.f_code) in self.given
                or is_other
                or is_cast
                or inner.f_globals.get("__name__") in (DYNAMO, IN_PLACE)
            ):
                return inner
        # A helper of the block's own that launches a kernel.
        helpers = (inner for inner, _ in pairs if inner.f_code.co_name != "forward")
        return next(helpers, None) if code is Code.NATIVE_CODE else None

    def pack_module(self, stack: Iterable[types.FrameType]) -> str | None:
        """The innermost on the stack that is neither a host's nor the block's own."""
        modules = (str(frame.f_globals.get("__name__")) for frame in _foreign(stack))
        return next((each for each in modules if package_of(each) != self.own_package and pack_of(each)), None)

    def _can_be_called(self, code: types.CodeType) -> bool:
        is_special = code.co_name.startswith("__") and code.co_name != "__call__"
        is_held = id(code) in self.copied or self._namespaces.has_function(code)
        return is_held and not is_special and not code.co_flags & _SUSPENDS


def _is_hosts(package: str) -> bool:
    return not HOSTS.isdisjoint(package.replace("\\", "/").split("/")[-2:])


def _package(frame: types.FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def stack() -> Iterator[types.FrameType]:
    frame = sys._getframe(1).f_back
    while frame:
        yield frame
        frame = frame.f_back


def _foreign(stack: Iterable[types.FrameType], with_collectives: bool = False) -> list[types.FrameType]:
    """The frames of foreign code, from the innermost to the block's, which may also be one of torch's."""
    found: list[types.FrameType] = []
    outermost = None
    for frame in stack:
        module = str(frame.f_globals.get("__name__"))
        if module == _ROOT and frame.f_code.co_name == "call_block":
            return found if not outermost or outermost in found else [*found, outermost]
        if frame.f_code.co_filename != REDIRECTED and role_of(module) is not Role.ENGINE:
            outermost = frame
            # Torch has such wrappers around its own functions too.
            is_marked = module == DYNAMO and frame.f_back and frame.f_back.f_globals.get("__name__") != "torch._compile"
            if role_of(module) is Role.FOREIGN or is_marked or (with_collectives and module == IN_PLACE):
                found.append(frame)
    return []
