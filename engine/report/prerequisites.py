"""What Kiln needs from a machine, and the remedy for each thing missing. Light enough to run at the host's start."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import KilnError

OLDEST = {"torch": "2.11", "ComfyUI": "0.30"}
PACKAGES = ("filelock", "psutil", "safetensors", "tqdm")

_UPDATES = {
    "torch": "Update it as pytorch.org describes for your device. In Windows' portable build, run "
    r"update\update_comfyui_and_python_dependencies.bat.",
    "ComfyUI": r"Update it with git pull, or in Windows' portable build with update\update_comfyui.bat.",
}
_COMPILER_REMEDIES = {
    "linux": "Install g++ (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++), or name a compiler in CXX.",
    "darwin": "Install Apple's compiler with xcode-select --install, and OpenMP with brew install libomp.",
    "win32": "Install Visual Studio Build Tools with 'Desktop development with C++', and start ComfyUI from the "
    "'x64 Native Tools Command Prompt' so that cl.exe is found.",
}
_TRITON_REMEDIES = {
    "linux": "Reinstall torch from pytorch.org's instructions for this GPU, which bring the matching Triton.",
    "darwin": "Triton does not run on macOS.",
    "win32": "Install the triton-windows release that suits this torch: {pip_install}",
}
# The release of Triton that each of torch is built against.
_TRITONS = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9"}
_HEADER_REMEDIES = {
    "linux": "Install them (Debian, Ubuntu: apt install python3-dev; Fedora: dnf install python3-devel).",
    "darwin": "Install a Python from python.org or Homebrew, which has them.",
    "win32": "The portable build lacks them. Copy the folders include and libs from an ordinary install of the same "
    "Python version into python_embeded.",
}


def _remedy(remedies: dict[str, str]) -> str:
    return remedies.get(sys.platform, remedies["linux"])


def _release(version: str) -> list[int]:
    """Nightly and vendor builds have endings, as in 2.11.0a0+git1f2e."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return [int(number) for number in numbers[0].split(".")] if numbers else []


def too_old(name: str, version: str) -> str | None:
    if _release(version) >= _release(OLDEST[name]):
        return None
    return f"Kiln needs {name} {OLDEST[name]} or later, and this is {version}. {_UPDATES[name]}"


def old_torch() -> str | None:
    import torch

    return too_old("torch", str(torch.__version__))


def check_torch() -> None:
    if problem := old_torch():
        raise KilnError(problem)


def check_comfyui() -> None:
    try:
        version = importlib.import_module("comfyui_version").__version__
    except ImportError:
        version = "older"
    if problem := too_old("ComfyUI", version):
        raise KilnError(problem)


def cpp_compiler() -> str | None:
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or default)


def unsupported_kind(device_type: str) -> str | None:
    if device_type in ("cpu", "cuda", "xpu"):
        return None
    return f"Kiln cannot compile for {device_type} devices, so the model runs as usual."


def unsupported_device(device: Any) -> str | None:
    import torch

    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a GPU of compute capability 7.0 or later, so the model runs as usual."
    return unsupported_kind(device.type)


def triton_version() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return None
    for name in ("triton", "triton-windows", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm", "triton-xpu"):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return str(importlib.import_module("triton").__version__)


def _suitable_triton() -> str | None:
    import torch

    return _TRITONS.get(".".join(map(str, _release(str(torch.__version__))[:2])))


def _triton_remedy() -> str:
    # An upper bound, because triton-windows follows Triton with a delay.
    release = _release(_suitable_triton() or "")
    wanted = f'"triton-windows<{release[0]}.{release[1] + 1}"' if release else "triton-windows"
    return _remedy(_TRITON_REMEDIES).format(pip_install=f'"{sys.executable}" -m pip install -U {wanted}')


def unsuitable_triton() -> str | None:
    """Elsewhere torch brings its own. It may still work, so this only warns."""
    version, wanted = triton_version() if sys.platform == "win32" else None, _suitable_triton()
    if not (version and wanted) or _release(version)[:2] == _release(wanted):
        return None
    return f"Triton is {version}, and this torch is made for {wanted}. {_triton_remedy()}"


def missing_toolchain(device_type: str) -> str | None:
    """What to install before graphs can be built for a kind of device."""
    if device_type == "cpu":
        missing = None if cpp_compiler() else f"No C++ compiler was found. {_remedy(_COMPILER_REMEDIES)}"
    else:
        missing = None if importlib.util.find_spec("triton") else f"Triton is not installed. {_triton_remedy()}"
    return missing or missing_headers()


def missing_triton_helper() -> str | None:
    """Triton builds a small library of its own. triton-windows brings a compiler for it."""
    if sys.platform == "win32" or any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        return None
    return "Triton found no C compiler. Install gcc (Debian, Ubuntu: apt install gcc; Fedora: dnf install gcc)."


def missing_headers() -> str | None:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    # Windows' linker needs this too.
    if has_headers and (sys.platform != "win32" or any(Path(sys.base_prefix, "libs").glob("python3*.lib"))):
        return None
    return f"Python's header files or its import library are missing. {_remedy(_HEADER_REMEDIES)}"


def missing_packages() -> str | None:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        return f"Packages are missing. Install them with: {sys.executable} -m pip install {' '.join(missing)}"
    return None


def unusable_cache() -> str | None:
    folder = settings.cache_dir()
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), None)
    if nearest and nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return None
    return f"The cache folder {folder} cannot be written, so new graphs are not kept. Set KILN_CACHE_DIR to another."


def bad_setting() -> str | None:
    try:
        settings.check()
    except KilnError as error:
        return str(error)
    return None


def problems(device_type: str) -> list[str]:
    """All that stands in the way on a kind of device. It never touches the device."""
    if problem := unsupported_kind(device_type):
        return [problem]
    tritons = () if device_type == "cpu" else (missing_triton_helper(), unsuitable_triton())
    tools = dict.fromkeys((missing_toolchain(device_type), *tritons, missing_headers()))
    return [text for text in (old_torch(), missing_packages(), *tools, unusable_cache(), bad_setting()) if text]
