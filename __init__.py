"""Kiln makes diffusion models faster, in ComfyUI and in diffusers. Importing it loads neither."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine.api import (
        KilnError,
        compile_module,
        compile_pipe,
        free_cache,
        load_pipe,
        report,
        save_pipe,
        status,
        uncompile_module,
        uncompile_pipe,
        wait_until_built,
    )

__all__ = [
    "KilnError",
    "compile_module",
    "compile_pipe",
    "free_cache",
    "load_pipe",
    "report",
    "save_pipe",
    "status",
    "uncompile_module",
    "uncompile_pipe",
    "wait_until_built",
]

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    from .nodes import KilnExtension

    return KilnExtension()


def __getattr__(name: str) -> Any:
    if name == "NODE_CLASS_MAPPINGS":
        # Every ComfyUI asks for this first, even one too old to know of `comfy_entrypoint`.
        importlib.import_module(".engine.report.prerequisites", __name__).check_comfyui()
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module(".engine.report.prerequisites", __name__).check_torch()
    is_off = importlib.import_module(".engine.self_test", __name__).problem()
    return getattr(importlib.import_module(".engine.idle_api" if is_off else ".engine.api", __name__), name)
