"""What a graph's machine code depends on, and whether this machine can build any."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import sys
from pathlib import Path

import torch

from . import prerequisites
from .program import digest

# Only instruction sets count: other flags vary between cloud machines of one type.
_ISA_PREFIXES = (
    "avx",
    "amx",
    "sse",
    "ssse",
    "fma",
    "f16c",
    "bmi",
    "gfni",
    "asimd",
    "sve",
    "sme",
    "bf16",
    "i8mm",
    "fphp",
)


@functools.cache
def triton_version() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return None
    for name in ("triton", "triton-windows", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-xpu"):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return str(importlib.import_module("triton").__version__)


def unsupported(device: torch.device) -> str | None:
    """Why Inductor cannot serve a device whatever is installed."""
    if problem := prerequisites.unsupported_kind(device.type):
        return problem
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or later, so the model runs as usual."
    return None


def missing_toolchain(device: torch.device) -> str | None:
    """What to install before graphs can be built for a device."""
    return prerequisites.missing_toolchain(device.type)


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="ascii", errors="replace").splitlines()
        listed = next(line for line in lines if line.startswith(("flags", "Features"))).split()
        features = sorted(flag for flag in listed if flag.startswith(_ISA_PREFIXES))
    except (OSError, StopIteration):
        features = [platform.processor()]
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} (features {digest(features)[:8]})"


@functools.cache
def describe(device: torch.device) -> dict[str, str]:
    """Graphs move between two machines whose descriptions are equal. The values appear in messages."""
    facts = {"torch": str(torch.__version__), "system": platform.system()}
    if device.type == "cpu":
        return facts | {"device": f"cpu {_processor()}"}
    properties = getattr(torch, device.type).get_device_properties(device)
    if device.type == "cuda":
        model = properties.gcnArchName if torch.version.hip else f"capability {properties.major}.{properties.minor}"
    else:
        model = properties.name
    python = "{}.{}".format(*sys.version_info)
    return facts | {"device": f"{device.type} {model}", "Triton": str(triton_version()), "Python": python}


@functools.cache
def identity(device: torch.device) -> str:
    """Finer than `describe`: a graph that passed on one model of card has not passed on another."""
    name = "" if device.type == "cpu" else getattr(torch, device.type).get_device_name(device)
    return digest(describe(device), name)


@functools.cache
def passes_version() -> str:
    """Changes with any edit to the code that builds graphs."""
    root = Path(__file__).parent
    sources = (path for folder in ("compiler", "cpu", "cuda") for path in (root / folder).iterdir())
    # The queue and the worker's plumbing have no say in what is built.
    files = sorted(path for path in sources if path.is_file() and not path.name.startswith(("jobs", "worker")))
    return hashlib.sha256(b"".join(path.read_bytes().replace(b"\r\n", b"\n") for path in files)).hexdigest()[:6]
