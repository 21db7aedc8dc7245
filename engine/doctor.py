"""`python -m kiln doctor`: what this machine has, and what to do about what it lacks."""

import importlib.util
import platform
import sys
from pathlib import Path
from typing import Any

from . import prerequisites, settings
from .errors import first_line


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
    from . import machine

    device = _device()
    name = getattr(torch, device.type).get_device_name(device) if device.type in ("cuda", "xpu") else platform.machine()
    facts |= {
        "Device": f"{device.type} ({name})",
        "fp8": _fp8(device),
        "Triton": machine.triton_version() or "none",
        "Compiler": prerequisites.cpp_compiler() or "none",
        "Cache": str(settings.cache_dir()),
    }
    unsupported = machine.unsupported(device)
    return facts, [unsupported] if unsupported else prerequisites.problems(device.type)


def examine_host(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Imports that ComfyUI as if it had started with --cpu, so that a running one keeps the whole card."""
    from .comfy import contract

    sys.path.insert(0, str(folder))
    try:
        importlib.import_module("comfy.cli_args").args.cpu = True
        # Its `nodes` puts comfy/ first on the path, where comfy/utils.py would hide this package.
        importlib.import_module("utils")
        importlib.import_module("server")
    except Exception as error:
        return {}, [f"ComfyUI does not start with this Python ({first_line(error)}). Use the Python that runs it."]
    old = prerequisites.too_old("ComfyUI", contract.version())
    return {"ComfyUI": f"{contract.version()} ({folder})"}, [old] if old else contract.problems(*contract.FEATURES)


def main(host: Path | None = None) -> int:
    """`host` is the folder of the ComfyUI that Kiln is installed in, if any."""
    facts, problems = examine()
    if host and "Device" in facts:
        more_facts, more_problems = examine_host(host)
        facts, problems = facts | more_facts, problems + more_problems
    for name, value in facts.items():
        print(f"{name:<10}{value}")
    print("", *(f"Problem: {problem}" for problem in problems), sep="\n")
    if not problems:
        print("Kiln has all that it needs.")
    return 1 if problems else 0
