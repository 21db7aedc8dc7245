"""Nodes on a torch or a host that the engine cannot work with. A workflow still makes its image, and says why."""

import functools
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ..engine import self_test
from ..engine.errors import KilnError
from ..engine.hosts.comfy import contract
from ..engine.report.stats import log
from .common import shown

Execute = Callable[..., io.NodeOutput]


def _handed_on(node: type[io.ComfyNode], text: str, inputs: dict[str, Any]) -> io.NodeOutput:
    """The node's first input or, if its output is text, the reason."""
    schema = node.define_schema()
    outputs = (text if output.io_type == "STRING" else inputs.get(schema.inputs[0].id) for output in schema.outputs)
    return shown(node, text, *outputs)


def idle(node: type[io.ComfyNode], reason: str) -> type[io.ComfyNode]:
    def execute(cls: type[io.ComfyNode], **inputs: Any) -> io.NodeOutput:
        return _handed_on(cls, f"Kiln is off. {reason}", inputs)

    return type(node.__name__, (node,), {"execute": classmethod(execute)})


def needs(*features: contract.Feature) -> Callable[[Execute], Execute]:
    """The node's `execute` then runs only if the engine can, and the host keeps these parts of the contract."""

    def decorate(execute: Execute) -> Execute:
        @functools.wraps(execute)
        def checked(cls: type[io.ComfyNode], **inputs: Any) -> io.NodeOutput:
            problem = (features and contract.problem(contract.BLOCKS, *features)) or self_test.problem()
            if problem is None:
                return execute(cls, **inputs)
            if inputs.get("on_failure") == "stop":
                raise KilnError(f"{problem} Set on_failure to 'fall back' to run without Kiln.")
            log.warning("Kiln: %s", problem)
            return _handed_on(cls, problem, inputs)

        return checked

    return decorate
