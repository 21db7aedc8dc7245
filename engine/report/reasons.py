"""Why the host runs a block, and what the user can do about it."""

import functools
import re
import types
from typing import Any, NamedTuple

from ..errors import Code

_AS_USUAL = "The result is the host's own."
_WORKS = "That code works, and the rest stays compiled."
_LAST_RESORT = (
    "Please report it, and say where that code comes from. As a last resort, do without it to compile this block too."
)
# For any host, and then where a host has a better one. A reason whose text holds its remedy has none here.
_REMEDIES = {
    Code.FOREIGN_CODE: f"{_WORKS} {_LAST_RESORT}",
    Code.FOREIGN_WEIGHTS: "The weights work. Please report their format. As a last resort, load them in another.",
    Code.NATIVE_CODE: f"{_WORKS} {_LAST_RESORT}",
    Code.OUT_OF_MEMORY: "Lower the resolution or the batch size.",
    Code.CHANGING: "Look for a setting that varies at each step.",
    Code.COMPILER: "Free the cache to try again. The debug log has the details.",
    Code.WRONG_RESULT: "The image is right, because the host ran the block.",
    Code.AUDIT: "Free the cache, make the earlier images again, and please report this with the packs in use.",
    Code.SLOWER: "Nothing needs doing. After a restart it is measured again.",
    Code.INTERNAL: "The image is right, because the host made it. Update Kiln, or else please report it.",
    Code.NOT_BUILT: "Run such a request where the graphs are built, and save them again.",
    Code.TOOLCHAIN: "",
    Code.UNSUPPORTED: "",
}
_HOSTS_REMEDIES = {
    "ComfyUI": {
        Code.CHANGING: "Look for a node that varies a setting at each step.",
    }
}
HOSTS = frozenset({"builtins", "torch", "comfy", "comfy_extras", "diffusers", "transformers"})


class Reason(NamedTuple):
    code: Code
    text: str
    # The node pack or library that brought the cause, where that is known.
    pack: str | None = None

    def remedy(self, host: str) -> str:
        return (_REMEDIES | _HOSTS_REMEDIES.get(host, {})).get(self.code, _AS_USUAL)


CHANGING = Reason(Code.CHANGING, "something that it reads changes from call to call")
NO_MEMORY = Reason(Code.OUT_OF_MEMORY, "memory ran out inside its graph")


class LeftToHost(Exception):  # noqa: N818
    """Not a failure: the host runs this call. With no reason there is nothing to report."""

    def __init__(self, reason: Reason | None, try_children: bool = False) -> None:
        super().__init__(reason and reason.text)
        self.reason, self.try_children = reason, try_children


class Withdrawn(LeftToHost):
    """The host also runs all later calls that match this trace."""


def without_addresses(text: str) -> str:
    """Errors name objects by their place in memory, which would make each reason a new one."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def pack_of(culprit: Any) -> str | None:
    """For a function, an object or a module's name."""
    while isinstance(culprit, functools.partial | types.MethodType):
        culprit = culprit.func if isinstance(culprit, functools.partial) else culprit.__func__
    owner = culprit if isinstance(culprit, types.FunctionType | types.BuiltinFunctionType) else type(culprit)
    package = (culprit if isinstance(culprit, str) else str(owner.__module__)).partition(".")[0]
    # ComfyUI imports a pack under its folder's path, with each dot spelled out.
    *folders, name = re.split(r"[/\\]", package)
    return None if name == "__main__" or not HOSTS.isdisjoint([*folders[-1:], name]) else name.replace("_x_", ".")
