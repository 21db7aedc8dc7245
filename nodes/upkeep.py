"""The nodes that free, report and measure."""

from typing import Any

from comfy_api.latest import io, ui

from ..engine.hosts.comfy import contract, lifecycle, workflow
from .common import CATEGORY, shown
from .idle import needs

SCOPES = ("memory", "memory and disk")


class FreeCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="KilnFreeCache",
            display_name="Free Cache",
            category=CATEGORY,
            description="Empties Kiln's memory pool and drops its loaded graphs. Saved graph files are never deleted.",
            inputs=[
                io.AnyType.Input("value", optional=True, tooltip="Passed through. It decides when this node runs."),
                io.Combo.Input(
                    "scope",
                    options=list(SCOPES),
                    default=SCOPES[0],
                    optional=True,
                    tooltip="memory and disk also empties the automatic cache, so everything compiles again.",
                ),
            ],
            outputs=[io.AnyType.Output(display_name="value", tooltip="The input, unchanged.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        # NaN makes the host run a node every time, and all nodes after it too.
        prompt = lifecycle.running
        sources = {source for node_id in prompt for _, source, _ in workflow.links(prompt, node_id)}
        return 0.0 if cls.hidden.unique_id in sources else float("nan")

    @classmethod
    @needs()
    def execute(cls, value: Any = None, scope: str = SCOPES[0]) -> io.NodeOutput:
        from ..engine.report.summary import plural
        from ..engine.runtime.engine import DEFAULT

        freed = DEFAULT.free(disk=scope == SCOPES[1], spare_background=True)
        lifecycle.boards.freed()
        disk = f" Deleted {freed['disk_bytes']:,} bytes from the disk cache." if scope == SCOPES[1] else ""
        return shown(cls, f"Freed {freed['pool_bytes']:,} bytes and {plural(freed['graphs'], 'graph')}.{disk}", value)


class Report(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="KilnReport",
            display_name="Compile Report",
            category=CATEGORY,
            description="Shows what Kiln gained in this prompt, what limits that, what to do, and the details.",
            inputs=[
                io.AnyType.Input("after", optional=True, tooltip="Connect the last result, so that it goes first.")
            ],
            outputs=[io.String.Output(tooltip="The report as text.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        return float("nan")

    @classmethod
    @needs()
    def execute(cls, after: Any = None) -> io.NodeOutput:
        from ..engine.hosts.comfy import prompt_report
        from ..engine.hosts.comfy.display import Display

        text = prompt_report.show(cls.hidden.unique_id, Display.of(cls.hidden.unique_id))
        return io.NodeOutput(text, ui={"text": [text]})


class Benchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="KilnBenchmark",
            display_name="Benchmark",
            category=CATEGORY,
            description="Times this model without Kiln, exact and in int8 on your own device, and compares the images.",
            inputs=[
                io.Model.Input("model", tooltip="The model, with the options of Compile Model or of the switch."),
                io.Conditioning.Input("positive", tooltip="The prompt to sample with."),
                io.Latent.Input("latent", tooltip="Gives the size, the batch size and the number of frames."),
                io.Conditioning.Input("negative", optional=True, tooltip="Connect it if you sample with CFG above 1."),
                io.Int.Input("steps", default=4, min=1, max=1000, optional=True, tooltip="Steps in each timed run."),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=False,
                    optional=True,
                    tooltip="Of the noise, as in KSampler.",
                ),
                io.Vae.Input(
                    "vae", optional=True, tooltip="Decodes the results. Without it they are shown as previews."
                ),
            ],
            outputs=[
                io.String.Output(tooltip="The figures as text."),
                io.Image.Output(tooltip="Side by side: without Kiln, exact and int8."),
            ],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        return float("nan")

    @classmethod
    @needs(contract.MODEL, contract.SAMPLING)
    def execute(
        cls,
        model: Any,
        positive: Any,
        latent: Any,
        negative: Any = None,
        steps: int = 4,
        seed: int = 0,
        vae: Any = None,
    ) -> io.NodeOutput:
        from ..engine.hosts.comfy import benchmark
        from ..engine.hosts.comfy.display import Display

        display = Display.of(cls.hidden.unique_id)
        text, image = benchmark.run(model, positive, negative, latent, steps, seed, vae, display)
        display.show(text)
        return io.NodeOutput(text, image, ui={"text": [text], **ui.PreviewImage(image, cls=cls).as_dict()})
