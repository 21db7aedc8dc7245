"""The nodes that save graphs to a file and load them again."""

from typing import Any

from comfy_api.latest import io

from ..engine.errors import GraphFileError
from ..engine.hosts.comfy import contract, graph_folder
from ..engine.options import Options
from ..engine.report.stats import log
from .common import CATEGORY, option_inputs, shown, validated
from .idle import needs

_NOT_RUN = (
    "Nothing was saved, because nothing has been compiled for this model yet. Put Compile Model before the "
    "sampler, and connect the sampler's result to `after` so that this node runs after it."
)
_NO_GRAPHS = "Nothing was saved: this model has run, but Kiln has no graph for it now. Compile Report says why."


class SaveGraph(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="KilnSaveGraph",
            display_name="Save Compiled Graph",
            category=CATEGORY,
            description="Saves the graphs that a model has used to models/compiled_graphs. The file has no weights.",
            inputs=[
                io.Model.Input("model", tooltip="The compiled model whose graphs to save."),
                io.String.Input(
                    "name", default="graphs", tooltip="A file name, not a path. It replaces an older file."
                ),
                io.AnyType.Input(
                    "after", optional=True, tooltip="Connect the last result, so that sampling goes first."
                ),
                io.Vae.Input("vae", optional=True, tooltip="A compiled VAE whose graphs go into the same file."),
                io.ControlNet.Input("control_net", optional=True, tooltip="The same for a compiled ControlNet."),
                io.Clip.Input("clip", optional=True, tooltip="The same for a compiled text encoder."),
            ],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, name: str | None) -> bool | str:
        return validated(graph_folder.file_name, name)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        return float("nan")

    @classmethod
    @needs(contract.FILES)
    def execute(cls, name: str, after: Any = None, **models: Any) -> io.NodeOutput:
        from ..engine.hosts import saving
        from ..engine.hosts.comfy.display import Display
        from ..engine.hosts.comfy.host import HOST
        from ..engine.hosts.comfy.marks import root_of
        from ..engine.report.summary import plural
        from ..engine.runtime.engine import DEFAULT

        path = graph_folder.path_of(graph_folder.file_name(name))
        roots = {role: root for role, model in models.items() if (root := root_of(model)) is not None}
        states = [DEFAULT.state_of(root) for root in roots.values()]
        jobs = [job for state in states for job in state.awaited.values()]
        if not all(job.ended.done() for job in jobs):
            Display.of(cls.hidden.unique_id).busy("Waiting for the graphs that are being built")
            DEFAULT.jobs.wait_for(jobs, HOST.check_cancel)
        if count := saving.save(DEFAULT, path, roots):
            failed = sum(job.payload is None for job in jobs)
            lacks = f" It lacks {plural(failed, 'graph')} whose build did not succeed." if failed else ""
            return shown(cls, f"Saved {plural(count, 'graph')} to {path.name}.{lacks}")
        text = _NO_GRAPHS if any(state.history.runs for state in states) else _NOT_RUN
        log.warning("Kiln: %s", text)
        return shown(cls, text)


class LoadGraph(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="KilnLoadGraph",
            display_name="Load Compiled Graph",
            category=CATEGORY,
            description="Compile Model, starting from saved graphs. If the file cannot be used, it compiles as usual.",
            inputs=[
                io.Model.Input("model", tooltip="Any checkpoint of the architecture that the file was saved from."),
                io.Combo.Input("graph", options=graph_folder.listing(), tooltip="A file in models/compiled_graphs."),
                *option_inputs(),
            ],
            outputs=[io.Model.Output(tooltip="The same weights, run through graphs.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, graph: str | None) -> bool | str:
        # In place of the host's check against the list: a shared workflow runs without its file.
        return bool(contract.problem(contract.FILES)) or validated(
            lambda name: name and graph_folder.path_of(name), graph
        )

    @classmethod
    def fingerprint_inputs(cls, graph: str | None = None, **inputs: Any) -> Any:
        try:
            state = graph_folder.path_of(graph if isinstance(graph, str) else "").stat()
        except (OSError, GraphFileError):
            return "missing"
        return state.st_mtime_ns, state.st_size

    @classmethod
    @needs(contract.MODEL)
    def execute(cls, model: Any, graph: str | None, **options: str) -> io.NodeOutput:
        from ..engine.hosts import saving
        from ..engine.hosts.comfy.display import Display
        from ..engine.hosts.comfy.model import NOT_A_MODEL, can_patch, patch
        from ..engine.runtime.engine import DEFAULT, Setup

        if not can_patch(model):
            return io.NodeOutput(Display.of(cls.hidden.unique_id).left_alone(model, NOT_A_MODEL))
        chosen = Options(**options)
        saved: dict[str, bytes] = {}
        try:
            if not graph:
                raise GraphFileError("no file is chosen.")
            saved = saving.load(DEFAULT, graph_folder.path_of(graph), model.model.diffusion_model, model.load_device)
            note = f"Using {graph}."
        except GraphFileError as error:
            note = f"{graph or 'The graph file'} was not used: {error}"
            if chosen.on_failure == "stop":
                remedy = "Choose another `graph`, or set on_failure to 'fall back' to compile as usual."
                raise GraphFileError(f"{note} {remedy}") from error
            log.warning("Kiln: %s", note)
        display = Display.of(cls.hidden.unique_id, note)
        return shown(cls, note, patch(model.clone(), Setup(chosen, saved), display))
