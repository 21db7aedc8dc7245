"""The nodes that make a model run through graphs."""

import dataclasses
from contextlib import suppress
from typing import Any

from comfy_api.latest import io

from ..engine.errors import GraphFileError
from ..engine.hosts.comfy import contract, graph_folder, lifecycle
from ..engine.hosts.comfy import resolutions as resolution_list
from ..engine.options import Options
from ..engine.report.summary import Summary
from .common import CATEGORY, option_inputs, validated
from .idle import needs


def _schema(node_id: str, name: str, kind: Any, input_name: str, subject: str) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=name,
        category=CATEGORY,
        description=f"Runs {subject} through compiled graphs. LoRAs and patches keep working, before or after it.",
        inputs=[
            kind.Input(input_name, tooltip=f"What to speed up: {subject}. It is not changed."),
            *option_inputs(has_precision=kind is io.Model),
        ],
        outputs=[kind.Output(tooltip="The same weights, run through graphs.")],
        hidden=[io.Hidden.unique_id],
    )


def _compile_part(node: Any, function: str, part: Any, options: dict[str, str]) -> io.NodeOutput:
    """Also takes this part's graphs from the workflow's graph files. Load Compiled Graph reports on those files."""
    from ..engine.hosts import saving
    from ..engine.hosts.comfy import marks, parts
    from ..engine.hosts.comfy.display import Display
    from ..engine.runtime.engine import DEFAULT, Setup

    saved: dict[str, bytes] = {}
    root = marks.root_of(part)
    for other in lifecycle.running.values():
        name = other["inputs"].get("graph") if other["class_type"] == "KilnLoadGraph" else None
        if root is not None and isinstance(name, str):
            with suppress(GraphFileError):
                saved |= saving.load(DEFAULT, graph_folder.path_of(name), root, None)
    compile_part = getattr(parts, function)
    return io.NodeOutput(compile_part(part, Setup(Options(**options), saved), Display.of(node.hidden.unique_id)))


class CompileModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("KilnCompileModel", "Compile Model", io.Model, "model", "a diffusion model")

    @classmethod
    @needs(contract.MODEL)
    def execute(cls, model: Any, **options: str) -> io.NodeOutput:
        from ..engine.hosts.comfy.display import Display
        from ..engine.hosts.comfy.model import NOT_A_MODEL, can_patch, patch
        from ..engine.runtime.engine import Setup

        display = Display.of(cls.hidden.unique_id)
        if not can_patch(model):
            return io.NodeOutput(display.left_alone(model, NOT_A_MODEL))
        return io.NodeOutput(patch(model.clone(), Setup(Options(**options)), display))


class CompileVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("KilnCompileVAE", "Compile VAE", io.Vae, "vae", "a VAE")

    @classmethod
    @needs(contract.VAE)
    def execute(cls, vae: Any, **options: str) -> io.NodeOutput:
        return _compile_part(cls, "compile_vae", vae, options)


class CompileControlNet(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("KilnCompileControlNet", "Compile ControlNet", io.ControlNet, "control_net", "a ControlNet")

    @classmethod
    @needs(contract.CONTROL_NET)
    def execute(cls, control_net: Any, **options: str) -> io.NodeOutput:
        return _compile_part(cls, "compile_control_net", control_net, options)


class CompileCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("KilnCompileCLIP", "Compile CLIP", io.Clip, "clip", "a text encoder")

    @classmethod
    @needs(contract.CLIP)
    def execute(cls, clip: Any, **options: str) -> io.NodeOutput:
        return _compile_part(cls, "compile_clip", clip, options)


class WarmUp(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="KilnWarmUp",
            display_name="Warm Up",
            category=CATEGORY,
            description="Compiles graphs for a list of resolutions ahead of time, by sampling one step at each.",
            inputs=[
                io.Model.Input("model", tooltip="The model, from Compile Model or else with its default options."),
                io.Conditioning.Input("positive", tooltip="A prompt like those that you will sample with."),
                io.Latent.Input("latent", tooltip="Gives the batch size and the number of frames."),
                io.String.Input(
                    "resolutions",
                    default="1024x1024, 832x1216",
                    multiline=True,
                    tooltip="Width x height in pixels, separated by commas, semicolons or lines.",
                ),
                io.Conditioning.Input("negative", optional=True, tooltip="Connect it if you sample with CFG above 1."),
            ],
            outputs=[io.Model.Output(tooltip="The compiled model, with those resolutions ready.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def validate_inputs(cls, resolutions: str | None) -> bool | str:
        return validated(resolution_list.parse, resolutions)

    @classmethod
    @needs(contract.MODEL, contract.SAMPLING)
    def execute(cls, model: Any, positive: Any, latent: Any, resolutions: str, negative: Any = None) -> io.NodeOutput:
        from ..engine.hosts.comfy import sampling
        from ..engine.hosts.comfy.display import Display
        from ..engine.hosts.comfy.model import wrapper_of

        sampling.check(model)
        display = Display.of(cls.hidden.unique_id)
        sizes = resolution_list.parse(resolutions)
        wrapper = wrapper_of(model)
        options = wrapper.setup.options if wrapper else Options()
        # A model that is set to any-size would never use graphs for one resolution.
        policy = "any-size" if options.sizes == "any-size" else "per-resolution"
        changes = {} if options.when == "never" else {"sizes": policy, "when": "now"}
        runs: list[Summary] = []
        exact = sampling.with_options(model, dataclasses.replace(display, collect=runs.append), None, **changes)
        for size in sizes:
            display.busy("Warming up {}x{}".format(*size))
            sampling.sample(exact, positive, negative, sampling.empty_latent(model, latent, size), steps=1)
        listed = ", ".join(f"{width}x{height}" for width, height in sizes)
        short = next((run for run in runs if run.fallbacks), None)
        display.show(f"Sampled {listed}, and not all of it in graphs. {short}" if short else f"Warmed up {listed}")
        return io.NodeOutput(model if wrapper else sampling.with_options(model, display))
