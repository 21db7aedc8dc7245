"""Earlier releases of Kiln, from git's history."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from .paths import ROOT

# That release cannot load the GPU kernels that the newest torch writes by default.
_AS_TORCH_THEN_WROTE_KERNELS = """
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
PythonWrapperCodegen.defines_triton_kernels_as_code = lambda _: False
"""


def unpack(commit: str, folder: Path) -> Path:
    """Returns the release's root. Skips the test if the history is not there."""
    archive = folder / "release.zip"
    if not shutil.which("git") or subprocess.call(["git", "archive", "-o", archive, commit], cwd=ROOT):
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(archive, folder / "release")
    if commit == "bb7f03c":
        with (folder / "release" / "engine" / "backends" / "wrapper.py").open("a") as source:
            source.write(_AS_TORCH_THEN_WROTE_KERNELS)
    return folder / "release"


def run(root: Path, script: str, *args: object, **variables: object) -> Any:
    """Runs a script from the root of a release, and returns the JSON on its last line."""
    env = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
