"""Nodes for a torch that the engine cannot run on. A shared workflow still makes its image, and says what to do."""

from typing import Any

from comfy_api.latest import io

from .common import shown


def idle(node: type[io.ComfyNode], reason: str) -> type[io.ComfyNode]:
    """The same node, which hands on its first input or, if its output is text, the reason."""
    schema = node.define_schema()

    def execute(cls: type[io.ComfyNode], **inputs: Any) -> io.NodeOutput:
        text = f"Kiln is off. {reason}"
        outputs = (text if output.io_type == "STRING" else inputs.get(schema.inputs[0].id) for output in schema.outputs)
        return shown(cls, text, *outputs)

    return type(node.__name__, (node,), {"execute": classmethod(execute)})
