"""Reads the options of the Python API, in Kiln's words and in OneDiff's."""

import json
import numbers
import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...options import CHOICES, OptionError, Options, WithoutReplay
from ...report.stats import log

GivenOptions = Mapping[str, Any] | str | None

_BACKENDS = ("oneflow", "nexfort")
_UNUSED_OPTIONS = ("memory_format", "options", "fullgraph", "backend")
# OneDiff's mode is a list of these, joined by colons.
_MODE_WORDS = {
    "max-autotune": "max-autotune",
    "max-autotune-no-cudagraphs": "max-autotune",
    "reduce-overhead": "reduce-overhead",
    "cudagraphs": "reduce-overhead",
    "default": "default",
}
_UNUSED_MODE_WORDS = {
    "max-optimize", "low-precision", "cache-all", "freezing", "benchmark", "jit", "quant", "O0", "O1", "O2", "O3",
}  # fmt: skip


def read(given: GivenOptions, backend: str | None = None, fuse_qkv_projections: bool = False) -> Options | None:
    """None if no options were given. All that has no effect is named in one log line."""
    if backend is not None and not (isinstance(backend, str) and backend in _BACKENDS):
        raise OptionError(f"Kiln has no backend {backend!r}. Leave it out; {' and '.join(_BACKENDS)} are accepted too.")
    unused = [f"backend={backend!r}"] if backend else []
    options = None if given is None else _options(_as_dict(given), unused)
    if switch("fuse_qkv_projections", fuse_qkv_projections):
        unused.append("fuse_qkv_projections (it would copy weights and hide later LoRAs)")
    if unused:
        log.warning("Kiln passes over what has no meaning here: %s.", ", ".join(unused))
    return options


def switch(name: str, given: Any) -> bool:
    """A text such as "no" would count as true."""
    if given is not None and not (isinstance(given, numbers.Integral) or type(given).__name__ in ("bool", "bool_")):
        raise OptionError(f"{name} is {reprlib.repr(given)}. Set it to True or False.")
    return bool(given)


def folder(given: Any) -> Path:
    try:
        path = Path(os.path.expanduser(os.fsdecode(given)))
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (TypeError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(f'dir is {reprlib.repr(given)} ({cause}). Name a folder, such as "graphs".') from None
    return path


def _as_dict(given: Any) -> dict[Any, Any]:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise OptionError(f'options is not valid JSON ({error}). Write it as {{"mode": "default"}}.') from None
    if not isinstance(given, Mapping):
        raise OptionError(f"options must be a dict or a JSON object, and this is a {type(given).__name__}.")
    return dict(given)


def _options(given: dict[Any, Any], unused: list[str]) -> Options:
    for name in given:
        if name not in (*CHOICES, *_UNUSED_OPTIONS, "dynamic"):
            raise OptionError(f"Kiln has no option {name!r}. The options are: {', '.join(CHOICES)}.")
    unused += [name for name in given if name in _UNUSED_OPTIONS]
    chosen = {name: given[name] for name in CHOICES if given.get(name) is not None}
    if (dynamic := given.get("dynamic")) is not None:
        if not isinstance(dynamic, bool):
            raise OptionError(f"dynamic is {dynamic!r}. Set it to true or false, or use sizes.")
        chosen.setdefault("sizes", "any-size" if dynamic else "per-resolution")
    if isinstance(chosen.get("mode"), str):
        chosen["mode"] = _mode(chosen["mode"], unused)
    return (WithoutReplay if "no-cudagraphs" in str(given.get("mode")) else Options)(**chosen)


def _mode(text: str, unused: list[str]) -> str:
    words = [word.strip() for word in text.split(":")]
    if not all(word in _MODE_WORDS or word in _UNUSED_MODE_WORDS for word in words):
        return text
    mode = next((mode for word, mode in _MODE_WORDS.items() if word in words), "default")
    unused += [f"mode {word!r}" for word in words if _MODE_WORDS.get(word) != mode]
    return mode
