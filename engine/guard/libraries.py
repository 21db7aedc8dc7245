"""Which code a trace follows line by line, which it trusts, and which it must not call."""

import enum
import functools
import sys

_ENGINE = __name__.rsplit(".", 2)[0] + "."
_TRUSTED = frozenset({"torch", "einops", "sympy", "mpmath", "optree", "numpy", "typing_extensions"})
# Of the standard library, the modules whose results follow from their arguments. The rest is not.
_PURE = frozenset({
    "abc", "builtins", "cmath", "collections", "collections_abc", "contextlib", "copy", "copyreg", "dataclasses",
    "enum", "fractions", "frozen_importlib", "functools", "inspect", "itertools", "math", "numbers", "operator", "re",
    "sre", "statistics", "string", "struct", "textwrap", "types", "typing", "weakref", "weakrefset",
})  # fmt: skip
_UNREPEATABLE = (
    "psutil.", "triton.", "numpy.random.", "torch.random.", "torch.cuda.random.", "torch.cuda.memory.",
    "torch.cuda.streams.", "torch.xpu.memory.", "torch.set_", "torch.use_", "torch._dynamo.eval_frame.",
    # These reach values by ways that leave no mark in the caller's code.
    "builtins.eval.", "builtins.exec.", "builtins.__import__.", "builtins.input.", "builtins.id.", "inspect.getattr_",
    "inspect.getmembers", "inspect.getmodule.", "inspect.getclosurevars.", "inspect.getouterframes.",
    "inspect.stack.", "inspect.currentframe.", "operator.attrgetter.", "operator.methodcaller.",
)  # fmt: skip
# An import statement's code, and that of named tuples.
_PYTHONS_OWN = ("importlib._bootstrap", "namedtuple_")
_PATCHED = (
    "torch.nn.modules.",
    "torch.nn.functional.",
    "torch.nn.utils.",
    "torch.functional.",
    "torch._tensor.",
    "torch.backends.mha.",
)


class Role(enum.Enum):
    # The model's code, the host's or a pack's.
    FOREIGN = enum.auto()
    # Library code that looks up functions which packs replace, or writes to what it is given.
    FOLLOWED = enum.auto()
    TRUSTED = enum.auto()
    # Logs and warnings, which a graph leaves out.
    OUTPUT = enum.auto()
    UNREPEATABLE = enum.auto()
    ENGINE = enum.auto()


@functools.lru_cache(maxsize=4096)
def role_of(module: str | None, name: str = "") -> Role:
    """For a module's name, or for a function or class in it."""
    package = (module := str(module)).partition(".")[0]
    dotted = f"{module}.{name}."
    if dotted.startswith(_ENGINE):
        return Role.ENGINE
    if dotted == "_thread.get_ident.":
        # The guard asks again at each call.
        return Role.TRUSTED
    if dotted.startswith(_UNREPEATABLE):
        return Role.UNREPEATABLE
    if dotted.startswith(_PATCHED) or module == "collections":
        return Role.FOLLOWED
    if package in ("logging", "warnings", "_warnings", "_py_warnings") or dotted == "builtins.print.":
        return Role.OUTPUT
    if package in _TRUSTED or package.lstrip("_") in _PURE or module.startswith(_PYTHONS_OWN):
        return Role.TRUSTED
    return Role.UNREPEATABLE if package in sys.stdlib_module_names else Role.FOREIGN


def is_foreign(module: str | None) -> bool:
    return role_of(module) is Role.FOREIGN


def home_of(function: object) -> str:
    """The module of a native function, or of the class whose method it is."""
    owner = getattr(function, "__self__", None)
    return str(function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__)
