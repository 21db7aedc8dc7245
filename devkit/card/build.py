"""Builds the mock card for the torch that is installed, and gives the environment that puts a process on it."""

import functools
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..paths import DEV
from . import is_mock

_HERE = Path(__file__).parent
_LIBRARY = "libcuda.so.1"
_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
# Torch imports this entry point as it starts, in any process. That process may not have the checkout on its path.
_ENTRY_POINT = "[torch.backends]\nmock_card = mock_card:install\n"
_LOADER = """import importlib.util, sys
if "devkit" not in sys.modules:
    spec = importlib.util.spec_from_file_location("devkit", {devkit!r})
    sys.modules["devkit"] = importlib.util.module_from_spec(spec)
from devkit.card import install
"""


class CardError(RuntimeError):
    """The mock card cannot be built here. The message says why."""


def environment(sm: int | str = 89) -> dict[str, str]:
    """The variables to add. `sm` is the compute capability: 75, 86, 89, 90 or 120, or "89,86" for two cards."""
    folder = _folder()
    paths = dict.fromkeys(filter(None, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(folder)]))
    return {
        "KILN_CARD_SM": str(sm),
        # By name alone, because a path in LD_PRELOAD cannot have a space.
        "LD_PRELOAD": _LIBRARY,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_HOME": str(folder),
    }


def restart_on_the_card() -> None:
    """Runs this script again from its start, unless it is on the mock card already."""
    if not is_mock():
        try:
            os.execve(sys.executable, sys.orig_argv, os.environ | environment())
        except CardError as error:
            sys.exit(str(error))


def _installed(package: str, path: str) -> Path:
    try:
        found = Path(str(importlib.metadata.distribution(package).locate_file(path)))
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or not found.exists():
        raise CardError(f"The mock card needs a CUDA 13 build of torch with its Triton, and {path} is not installed.")
    return found


@functools.cache
def _folder() -> Path:
    if sys.platform != "linux":
        raise CardError("The mock card needs Linux.")
    if missing := [tool for tool in ("g++", "nm") if not shutil.which(tool)]:
        raise CardError(f"The mock card needs {missing[0]}. On Debian and Ubuntu: apt install g++")
    sources = sorted(file for file in _HERE.iterdir() if file.suffix in (".cpp", ".h"))
    libraries = [_installed("torch", f"torch/lib/lib{name}.so") for name in _TORCH_LIBRARIES]
    loader = _LOADER.format(devkit=str(_HERE.parent / "__init__.py"))
    contents = [file.read_bytes() for file in sources], importlib.metadata.version("torch"), loader
    folder = DEV / "card" / hashlib.sha256(repr(contents).encode()).hexdigest()[:8]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = Path(scratch, "card")
            (built / "mock_card-0.dist-info").mkdir(parents=True)
            (built / "mock_card-0.dist-info" / "METADATA").write_text("Name: mock-card\nVersion: 0\n", "utf-8")
            (built / "mock_card-0.dist-info" / "entry_points.txt").write_text(_ENTRY_POINT, "utf-8")
            (built / "mock_card.py").write_text(loader, "utf-8")
            _compile(built, [file for file in sources if file.suffix == ".cpp"], libraries)
            # Another process may have built it meanwhile.
            if not folder.exists():
                built.rename(folder)
    return folder


def _compile(folder: Path, sources: list[Path], libraries: list[Path]) -> None:
    """Each other call that torch or Triton can make does nothing, and succeeds."""
    triton = _installed("triton", "triton/backends/nvidia")
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = set(re.findall(r" U (_*cuda[A-Z]\w+|cu(?!File)[A-Z]\w+|cublas\w+)", imported))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (triton / "driver.c").read_text("utf-8")))
    # cuda.h renames some of the calls that Triton makes.
    names |= {f"{name}_v2" for name in names if name.startswith(("cuCtx", "cuDevice"))} | {"cuInit"}
    others = folder / "others.cpp"
    others.write_text("".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in names))
    headers = [f"-I{_installed('torch', 'nvidia/cu13/include')}", f"-I{triton / 'include'}"]
    options = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}", *headers]
    done = subprocess.run(["g++", *options, *sources, others, "-o", folder / _LIBRARY], capture_output=True, text=True)
    if done.returncode:
        raise CardError(f"The mock card did not build:\n{done.stderr[-2000:]}")
