"""Kiln's nodes and routes. They import the engine when first used, so that the pack adds nothing to start-up."""

from pathlib import Path

import folder_paths
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..engine import settings
from ..engine.comfy import graph_folder, lifecycle
from . import routes
from .compiling import CompileCLIP, CompileControlNet, CompileModel, CompileVAE, WarmUp
from .graph_files import LoadGraph, SaveGraph
from .upkeep import Benchmark, FreeCache, Report


class KilnExtension(ComfyExtension):
    async def on_load(self) -> None:
        settings.home = Path(folder_paths.get_system_user_directory("kiln"))
        graph_folder.register()
        if server := getattr(PromptServer, "instance", None):
            routes.register(server.routes)
            await lifecycle.install(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        compiling = [CompileModel, CompileVAE, CompileControlNet, CompileCLIP, WarmUp]
        return [*compiling, SaveGraph, LoadGraph, FreeCache, Report, Benchmark]
