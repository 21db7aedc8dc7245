"""A Python with its packages, in a folder under .dev/. Standard library only, because it makes the environment."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .paths import DEV, ROOT

# Large, and the host only logs its absence.
_UNNEEDED = "comfyui-workflow-templates"
_PIN = re.compile(r"([A-Za-z][\w.-]*)(==?([\w.+*]+))?")
_VERSIONS = "import platform, sys; from importlib.metadata import version; print(f'Python {platform.python_version()}'"
_VERSIONS += ", *(f'{name} {version(name)}' for name in sys.argv[1:]), sep=', ')"


class StackError(RuntimeError):
    """The environment cannot be made. The message says what to do."""


def _run(*command: str | Path) -> None:
    # uv would keep its downloads in the home folder, and know none of the system's certificates.
    env = {"UV_CACHE_DIR": str(DEV / "cache" / "uv"), "UV_SYSTEM_CERTS": "1"} | dict(os.environ)
    if subprocess.call([str(part) for part in command], env=env, stdout=sys.stderr):
        raise StackError(f"This failed: {' '.join(map(str, command))}")


@dataclass(frozen=True)
class Stack:
    """By default this Python, with the host's own pins and the newest release of all else."""

    python_release: str = ""
    # Requirements that take the place of the host's and ours.
    pins: tuple[str, ...] = ()

    @classmethod
    def named(cls, words: Sequence[str]) -> "Stack":
        """From words such as `python=3.14`, `torch=2.11` and `comfy-kitchen`, which means its newest release."""
        python, pins = "", []
        for word in words:
            if not (pin := _PIN.fullmatch(word)):
                raise StackError(f"{word!r} names no package. Write torch=2.11, or only torch for the newest.")
            if pin[1].lower() == "python":
                python = pin[3] or ""
            else:
                pins.append(f"{pin[1]}=={pin[3].removesuffix('.*')}.*" if pin[3] else pin[1])
        # A later torchaudio fails to load, and does not say which torch it needs.
        pins += [f"torchaudio<={pin[7:-2]}" for pin in pins if pin.startswith("torch==")]
        return cls(python, tuple(sorted(pins)))

    @property
    def folder(self) -> Path:
        if self == Stack():
            return DEV / "venv"
        return DEV / "stacks" / hashlib.sha256(repr(self).encode()).hexdigest()[:8]

    @property
    def python(self) -> Path:
        return self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def create(self) -> None:
        # pip comes last, so this also repairs an interrupted set-up.
        if not any(self.python.parent.glob("pip*")):
            _run(find_python(self.python_release), "-m", "venv", self.folder)

    def install(self, host: Path) -> None:
        files = (host / "requirements.txt", ROOT / "requirements.txt", ROOT / "devkit" / "requirements.txt")
        lines = [line.strip() for file in files for line in file.read_text(encoding="utf-8").splitlines()]
        replaced = {_UNNEEDED, *map(_package, self.pins)}
        kept = [line for line in lines if line and not line.startswith("#") and _package(line) not in replaced]
        wanted, stamp = "\n".join([*kept, *self.pins, ""]), self.folder / "installed.txt"
        if not stamp.exists() or stamp.read_text(encoding="utf-8") != wanted:
            pending = self.folder / "installing.txt"
            pending.write_text(wanted, encoding="utf-8")
            print(f"Installing packages into {self.folder}. The first time takes a minute or more.", flush=True)
            # It is several times as fast as pip.
            _run(self.python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
            _run(self.python, "-m", "uv", "pip", "install", "--quiet", "--requirements", pending)
            pending.replace(stamp)

    def describe(self) -> None:
        _run(self.python, "-c", _VERSIONS, "torch", "comfy-kitchen", "comfy-aimdo", "diffusers")


def _package(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def find_python(release: str) -> str | Path:
    """This one, one that micromamba gets from conda-forge, or one on the path."""
    if not release or "{}.{}.{}.".format(*sys.version_info).startswith(f"{release}."):
        return sys.executable
    folder = DEV / f"python-{release}"
    own = folder / ("python.exe" if os.name == "nt" else "bin/python")
    if not own.exists() and (micromamba := shutil.which("micromamba")):
        options = ("--quiet", "--yes", "--root-prefix", DEV / "cache" / "mamba", "--channel", "conda-forge")
        _run(micromamba, "create", *options, "--prefix", folder, f"python={release}", "pip")
    if found := own if own.exists() else shutil.which(f"python{release}"):
        return found
    raise StackError(f"There is no python{release} on the path. Install it, or install micromamba to have it fetched.")


if __name__ == "__main__":
    print(find_python(sys.argv[1]))
