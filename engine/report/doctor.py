"""`python -m kiln doctor`: what this machine has, and what to do about what it lacks."""

import importlib.util
import platform
import sys
from collections.abc import Callable
from typing import Any

from .. import settings
from . import prerequisites


def _device() -> Any:
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        return torch.device("xpu", 0)
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _fp8(device: Any) -> str:
    import torch

    if device.type != "cuda" or torch.version.hip:
        return "as the host decides" if device.type != "cpu" else "stored in fp8, computed in a wider type"
    if torch.cuda.get_device_capability(device) >= (8, 9):
        return "supported"
    return "Triton reads e4m3 only from compute capability 8.9 on. If blocks fall back, use int8 or 16-bit weights."


def examine() -> tuple[dict[str, str], list[str]]:
    """The facts by name, and the problems."""
    facts = {"Python": f"{platform.python_version()} ({sys.executable})"}
    if importlib.util.find_spec("torch") is None:
        return facts, ["torch is not installed for this Python. Run this with the Python that runs ComfyUI."]
    import torch

    facts["torch"] = str(torch.__version__)
    if problem := prerequisites.old_torch():
        return facts, [problem]
    device = _device()
    name = getattr(torch, device.type).get_device_name(device) if device.type in ("cuda", "xpu") else platform.machine()
    facts |= {
        "Device": f"{device.type} ({name})",
        "fp8": _fp8(device),
        "Triton": prerequisites.triton_version() or "none",
        "Compiler": prerequisites.cpp_compiler() or "none",
        "Cache": str(settings.cache_dir()),
    }
    unsupported = prerequisites.unsupported_device(device)
    return facts, [unsupported] if unsupported else prerequisites.problems(device.type)


def main(*further: Callable[[], tuple[dict[str, str], list[str]]]) -> int:
    """`further` examine more, such as a host, if there is a torch to do it with."""
    facts, problems = examine()
    for more_facts, more_problems in (each() for each in further if "Device" in facts):
        facts, problems = facts | more_facts, problems + more_problems
    for name, value in facts.items():
        print(f"{name:<10}{value}")
    print("", *(f"Problem: {problem}" for problem in problems), sep="\n")
    if not problems:
        print("Kiln has all that it needs.")
    return 1 if problems else 0
