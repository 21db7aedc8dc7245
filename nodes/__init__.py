"""Kiln's nodes and routes. They import the engine when first used, so that the pack adds nothing to start-up."""

from pathlib import Path

import comfy.model_management
import folder_paths
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..engine import self_test, settings
from ..engine.hosts.comfy import contract, graph_folder, lifecycle
from ..engine.report import prerequisites
from ..engine.report.stats import log
from . import routes
from .compiling import CompileCLIP, CompileControlNet, CompileModel, CompileVAE, WarmUp
from .graph_files import LoadGraph, SaveGraph
from .idle import idle
from .inputs import checked
from .upkeep import Benchmark, FreeCache, Report


def _device_type() -> str:
    """Asking the host for its device would initialise CUDA. Every GPU needs the same tools as a CUDA one."""
    host = comfy.model_management
    return "cpu" if host.cpu_mode() else "mps" if host.mps_mode() else "cuda"


class KilnExtension(ComfyExtension):
    async def on_load(self) -> None:
        changes = contract.problems(contract.START_UP)
        if not changes:
            settings.home = Path(folder_paths.get_system_user_directory("kiln"))
        graph_folder.register()
        for problem in changes or prerequisites.problems(_device_type()):
            log.warning("Kiln: %s", problem)
        if (server := getattr(PromptServer, "instance", None)) and not prerequisites.old_torch():
            routes.register(server.routes)
            await lifecycle.install(server, self_test.problem)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        compiling = [CompileModel, CompileVAE, CompileControlNet, CompileCLIP, WarmUp]
        nodes = [*compiling, SaveGraph, LoadGraph, FreeCache, Report, Benchmark]
        reason = prerequisites.old_torch()
        return [checked(idle(node, reason) if reason else node) for node in nodes]
