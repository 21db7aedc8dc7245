"""The doctor's look at the ComfyUI that Kiln is installed in."""

import importlib
import sys
from pathlib import Path

from ...errors import first_line
from ...report import prerequisites
from . import contract


def examine(folder: Path) -> tuple[dict[str, str], list[str]]:
    """Imports that ComfyUI as if it had started with --cpu, so that a running one keeps the whole card."""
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
