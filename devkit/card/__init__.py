"""A mock NVIDIA card, on which torch's CUDA path runs without a GPU. docs/internals/testing.md says what it shows.

A process gets it through `build.environment()`, and so do the processes that it starts. Torch then calls `install`.
"""

import importlib.machinery
import os
import sys
from typing import Any


def is_mock() -> bool:
    """Whether this process runs on the mock card."""
    return "KILN_CARD_SM" in os.environ


class _WithoutKitchensLibrary:
    """comfy_kitchen's CUDA library has a runtime linked in, which the mock cannot reach. Without it, it uses torch."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = (
            importlib.machinery.PathFinder.find_spec(name, path) if name == "comfy_kitchen.backends.cuda" else None
        )
        if spec:
            execute = spec.loader.exec_module

            def execute_and_disable(module: Any) -> None:
                execute(module)
                sys.modules["comfy_kitchen.registry"].registry.disable("cuda")

            spec.loader.exec_module = execute_and_disable
        return spec


def install() -> None:
    from . import kernels, operators

    operators.install()
    kernels.install()
    sys.meta_path.insert(0, _WithoutKitchensLibrary())
