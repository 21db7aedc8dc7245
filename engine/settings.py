"""Where Kiln keeps things, and the limits that environment variables set."""

import math
import os
import re
import sys
import tempfile
from pathlib import Path

from .errors import KilnError
from .options import CHOICES

BACKENDS = ("inductor", "interpreter")
# What KILN_DISABLE can switch off.
FEATURES = ("layers", "runs", "tuning", "quantised", "fusion", "overlap", "never-slower")
_OFF = ("0", "off", "none", "no", "false")
_ON = ("1", "on", "yes", "true")
# A host that has a folder of its own for this sets it.
home: Path | None = None


def _user_folder(windows: str, mac: str, xdg: str, unix: str) -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get(windows) or Path.home()) / "kiln"
    if sys.platform == "darwin":
        return Path.home() / "Library" / mac / "kiln"
    return Path(os.environ.get(xdg) or Path.home() / unix) / "kiln"


def _text(variable: str) -> str:
    # Windows' `set NAME="value"` and Docker's files of variables keep the quotes.
    text = os.environ.get(variable, "").strip().strip('"')
    return (text[1:-1] if text[:1] == text[-1:] == "'" else text).strip()


def _path(variable: str) -> Path | None:
    return Path(os.path.expanduser(chosen)).absolute() if (chosen := _text(variable)) else None


def cache_dir() -> Path:
    if chosen := _path("KILN_CACHE_DIR"):
        return chosen
    return home / "cache" if home else _user_folder("LOCALAPPDATA", "Caches", "XDG_CACHE_HOME", ".cache")


def key_file() -> Path:
    if chosen := _path("KILN_KEY_FILE"):
        return chosen
    return (home or _user_folder("APPDATA", "Application Support", "XDG_CONFIG_HOME", ".config")) / "key"


def temporary_dir() -> str:
    """With a plain name: Inductor puts its paths on a command line unquoted, and CUDA on Windows takes no others."""
    usual = tempfile.gettempdir()
    windows = (os.environ.get(name, "") for name in ("PUBLIC", "ProgramData"))
    for folder in (usual, *(windows if sys.platform == "win32" else ("/tmp", "/var/tmp"))):
        if re.fullmatch(r"[\w./\\:~+@=-]+", folder, re.ASCII) and os.access(folder, os.W_OK):
            return folder
    return usual


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    # A virus scanner may still have a file open.
    return tempfile.TemporaryDirectory(prefix="kiln-", dir=temporary_dir(), ignore_cleanup_errors=True)


def _number(variable: str, default: float, unit: str) -> float:
    text = _text(variable)
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise KilnError(f"{variable} is {text!r}. Set it to a number of {unit} above zero, such as {default:g}.")
    return value


def cache_bytes() -> int:
    return int(_number("KILN_CACHE_GB", 10, "gigabytes") * 2**30)


def resolutions() -> int:
    return math.ceil(_number("KILN_RESOLUTIONS", 8, "resolutions"))


def compile_timeout() -> float:
    return _number("KILN_COMPILE_TIMEOUT", 900, "seconds")


def worker_idle_time() -> float:
    return _number("KILN_WORKER_IDLE", 60, "seconds")


def workers() -> int:
    return math.ceil(_number("KILN_WORKERS", 2, "processes"))


def backend() -> str:
    chosen = _text("KILN_BACKEND").lower() or BACKENDS[0]
    if chosen not in BACKENDS:
        raise KilnError(f"KILN_BACKEND is {chosen!r}. Leave it out, or set it to {' or '.join(BACKENDS)}.")
    return chosen


def audit() -> str:
    chosen = _text("KILN_AUDIT").lower() or "default"
    chosen = "off" if chosen in _OFF else chosen
    if chosen not in ("default", "all", "off"):
        raise KilnError(f"KILN_AUDIT is {chosen!r}. Leave it out for one audit in each run, or set it to all or off.")
    return chosen


def builds_ahead() -> bool:
    chosen = _text("KILN_PREBUILD").lower()
    if chosen not in (*_OFF, "", *_ON):
        raise KilnError(f"KILN_PREBUILD is {chosen!r}. Leave it out to build graphs ahead, or set it to 0.")
    return chosen not in _OFF


def disabled() -> frozenset[str]:
    text = _text("KILN_DISABLE")
    chosen = frozenset(re.findall(r"[^\s,;]+", text.lower().replace("_", "-").replace("quantized", "quantised")))
    if unknown := chosen - {*FEATURES, "none"}:
        raise KilnError(f"KILN_DISABLE names {min(unknown)!r}. Leave it out, or list any of: {', '.join(FEATURES)}.")
    return chosen - {"none"}


def _letters(text: str) -> str:
    return re.sub(r"[\s\"'_-]", "", text.lower())


def auto() -> dict[str, object]:
    """What the variables say of the switch that compiles every diffusion model."""
    text, skip = _text("KILN_AUTO"), _text("KILN_AUTO_SKIP")
    known: dict[str, dict[str, object]] = {word: {"on": word in _ON} for word in (*_ON, *_OFF)}
    known |= {_letters(f"{name}={each}"): {name: each} for name, choices in CHOICES.items() for each in choices}
    fields: dict[str, object] = {"on": True} if text else {}
    for part in filter(_letters, re.split("[,;]", text)):
        if (found := known.get(_letters(part).replace(":", "="))) is None:
            options = ", ".join(f"{name}={'|'.join(choices)}" for name, choices in CHOICES.items())
            raise KilnError(f"it has {part.strip()!r}. Set it to 1, to 0, or to any of these, with commas: {options}.")
        fields |= found
    return fields | ({"skip": skip} if skip else {})


def dump_dir() -> Path | None:
    return None if _text("KILN_DUMP").lower() in _OFF else _path("KILN_DUMP")


def check() -> None:
    """Raises for a bad value now, before any work depends on it."""
    limits = cache_bytes, resolutions, compile_timeout, worker_idle_time, workers
    for read in (*limits, backend, audit, builds_ahead, disabled):
        read()
