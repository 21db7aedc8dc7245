"""Runs pytest for tests/cuda: on a real GPU where there is one, and otherwise on the mock card."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from . import card
from .card import build
from .paths import ROOT

# Why there is no card, for tests/cuda/conftest.py. Empty if there is one.
PROBLEM = "KILN_TEST_CUDA_PROBLEM"
_CALL = """
import json, runpy, sys
from devkit.paths import import_kiln
import_kiln()
file, name, args = json.loads(sys.argv.pop())
print("\\n" + json.dumps(runpy.run_path(file)[name](*args)))
"""


def in_new_process(function: Callable[..., Any], *args: Any, **variables: object) -> Any:
    """For what a process has only one of, such as its card, or does only once. Arguments and result travel as JSON."""
    call = json.dumps([function.__code__.co_filename, function.__name__, args], default=str)
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, "-c", _CALL, call], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


def environment() -> dict[str, str]:
    # ComfyUI's default allocator, which a process has to choose before it imports torch.
    chosen = {PROBLEM: "", "KILN_TEST_DEVICE": "cuda", "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    try:
        # One worker, because starting it takes longer than most of these graphs do.
        mock = {} if not card.is_mock() and not subprocess.call(probe) else build.environment() | {"KILN_WORKERS": "1"}
    except build.CardError as error:
        return os.environ | {PROBLEM: f"There is no GPU. {error}"}
    return os.environ | chosen | mock


if __name__ == "__main__":
    sys.exit(subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]], env=environment()))
