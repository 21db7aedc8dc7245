"""What tests in this process do with a model: compile it, put it through the host's nodes, and count what ran."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from ..host import import_host
from ..meter import TOLERANCE, relative_error
from ..paths import MODELS, import_kiln

EFFECT = 10 * TOLERANCE  # the least that a patch has to change for a match to show that it was applied


def compiled(part: Any, **options: str) -> Any:
    """What the compile node for a MODEL, VAE, CLIP or CONTROL_NET returns.

    Each size gets its own graphs unless a test asks otherwise, so that what is compiled follows no other test's sizes.
    """
    import_kiln()
    import comfy.model_patcher
    import comfy.sd

    from kiln.engine.hosts.comfy import model, parts
    from kiln.engine.hosts.comfy.display import Display
    from kiln.engine.options import Options
    from kiln.engine.runtime.engine import Setup

    request = Setup(Options(**{"sizes": "per-resolution", "on_failure": "stop", **options})), Display()
    if isinstance(part, comfy.model_patcher.ModelPatcher):
        return model.patch(part.clone(), *request)
    if isinstance(part, comfy.sd.VAE):
        return parts.compile_vae(part, *request)
    return (parts.compile_clip if isinstance(part, comfy.sd.CLIP) else parts.compile_control_net)(part, *request)


@contextmanager
def counting() -> Iterator[SimpleNamespace]:
    """Afterwards it holds each counter's rise, and as `reasons` the fallbacks of that time by block."""
    import_kiln()
    from kiln.engine.runtime.engine import DEFAULT

    before, done = DEFAULT.stats.counters(), SimpleNamespace()
    try:
        yield done
    finally:
        vars(done).update({name: count - before[name] for name, count in DEFAULT.stats.counters().items()})
        latest = DEFAULT.stats.fallbacks()[-done.fallbacks :] if done.fallbacks else []
        done.reasons = {entry["block"]: entry["reason"] for entry in latest}


def assert_matches(
    run: Callable[[], torch.Tensor], expected: torch.Tensor, *, whole: bool = True, tolerance: float = TOLERANCE
) -> SimpleNamespace:
    """`run` gives `expected` and graphs served it: every block call if `whole`. Returns the counts."""
    with counting() as done:
        actual = run()
    assert done.graph_calls > 0, done
    assert not (whole and (done.eager_calls or done.fallbacks)), done
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert (error := relative_error(actual, expected)) < tolerance, (error, done)
    return done


def assert_differs(changed: torch.Tensor, plain: torch.Tensor) -> None:
    assert EFFECT < (effect := relative_error(changed, plain)) < float("inf"), f"the change had an effect of {effect}"


@functools.cache
def _node_classes() -> dict[str, Any]:
    import_host()
    import folder_paths
    import nodes

    for kind in ("loras", "controlnet", "hypernetworks"):
        (MODELS / kind).mkdir(parents=True, exist_ok=True)
        folder_paths.add_model_folder_path(kind, str(MODELS / kind))
    asyncio.run(nodes.init_builtin_extra_nodes())
    return dict(nodes.NODE_CLASS_MAPPINGS)


def run_node(name: str, /, **inputs: Any) -> Any:
    """Runs one of the host's nodes with its defaults for what is left out. Returns its output, or all if several."""
    node = _node_classes()[name]
    for key, (_, *settings) in node.INPUT_TYPES()["required"].items():
        if settings and "default" in settings[0]:
            inputs.setdefault(key, settings[0]["default"])
    with torch.inference_mode():
        result = node.execute(**inputs).result if hasattr(node, "define_schema") else _legacy(node, inputs)
    return result[0] if len(result) == 1 else result


def _legacy(node: Any, inputs: dict[str, Any]) -> Any:
    return getattr(node(), node.FUNCTION)(**inputs)
