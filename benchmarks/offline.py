"""Gathers what a GPU machine with no network lacks, and puts it to use there without installing anything."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from devkit import host
from devkit.paths import DEV

FOLDER = DEV / "offline"
_LIMIT_MIB = 64
_PLATFORMS = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_24", "_2_17", "2014", "2010")]
# What the host needs beyond a machine that is set up for torch, transformers, SciPy and aiohttp.
_MISSING = (
    "torchsde", "trampoline", "comfy-aimdo", "av", "simpleeval", "blake3", "alembic", "mako", "sqlalchemy", "pydantic",
    "pydantic-core", "pydantic-settings", "annotated-types", "typing-inspection", "python-dotenv",
)  # fmt: skip


def pack(python_version: str) -> None:
    """Takes the versions that are installed here, which are known to work together."""
    shutil.rmtree(FOLDER, ignore_errors=True)

    def download(names: tuple[str, ...], platforms: list[str]) -> None:
        pinned = [f"{name}=={importlib.metadata.version(name)}" for name in names]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python_version}", *platforms]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", FOLDER, *pinned], check=True)

    download(_MISSING, _PLATFORMS)
    # Its CUDA build alone is 43 MiB. The pure one has the Triton and the eager kernels.
    download(("comfy-kitchen",), ["--platform=any"])
    source = host.find_host()
    with zipfile.ZipFile(FOLDER / "host.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in source.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, path.relative_to(source))
    size = sum(path.stat().st_size for path in FOLDER.iterdir()) / 2**20
    if size >= _LIMIT_MIB:
        sys.exit(f"{FOLDER} has {size:.0f} MiB, which is over the limit of {_LIMIT_MIB}.")
    print(f"Copy {FOLDER} ({size:.0f} MiB) to the same place in the other machine's checkout.")


def unpack(scratch: Path) -> None:
    """For this process and its children. Packages that the machine has already are left as they are."""
    if not FOLDER.is_dir():
        return
    site = scratch / "site"
    for wheel in FOLDER.glob("*.whl"):
        try:
            importlib.metadata.version(wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            shutil.unpack_archive(wheel, site, "zip")
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))
    if host.own_host() is None:
        shutil.unpack_archive(FOLDER / "host.zip", scratch / "ComfyUI")
        os.environ["COMFYUI_DIR"] = str(scratch / "ComfyUI")
