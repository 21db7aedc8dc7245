"""The time of one step, for each kind of model and weight, with the contenders taking turns."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from devkit.jobs import pause
from devkit.models import vae_file
from devkit.models.flops import flops_outside_graphs

from . import in_process, scale
from .limit import matmul_rate
from .regional import compiled_on_blocks, repeated_blocks, torch_settings


@dataclass(frozen=True)
class Row:
    family: str
    size: int = 512
    dtype: torch.dtype | None = None
    quantisation: str | None = None


_FP32 = {
    "flux": Row("flux_full"),
    "wan": Row("wan_full", size=256),
    "qwen-image": Row("qwen_image_full"),
    "sd15": Row("sd15_full"),
    "sdxl": Row("sdxl_full"),
}
ROWS = {
    **_FP32,
    **{f"{name}-bf16": replace(row, dtype=torch.bfloat16) for name, row in _FP32.items()},
    **{
        f"{name}-{form.replace('_', '-')}": replace(row, quantisation=form)
        for name, row in _FP32.items()
        for form in ("fp8", "fp8_scaled", "int8")
    },
}


def _compiled_whole(model: Any) -> Any:
    """As the stock node does it."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = model.clone()
    set_torch_compile_wrapper(model, **torch_settings())
    return model


def sampling(row: Row, peers: bool, rounds: int) -> dict[str, Any]:
    quantised = {"quantisation": row.quantisation} if row.quantisation else {}
    case, size = in_process.variant(scale.family(row.family), row.dtype, **quantised), scale.side(row.size)
    ways = {"eager": case.model, "Kiln": in_process.compiled(case.model)}
    if peers:
        ways["TorchCompileModel"] = _compiled_whole(case.model)
        ways["torch.compile on blocks"] = compiled_on_blocks(case.model)
    has_limit = row.dtype is None and row.quantisation is None
    flops = flops_outside_graphs(partial(case.sample, size=size, steps=1)) if has_limit else 0
    # The second of two steps. The first has the audit, which an image has only once.
    steps = {name: partial(in_process.step_seconds, case, model, 2, size=size) for name, model in ways.items()}
    return _race(steps, rounds, flops)


def decoding(peers: bool, rounds: int) -> dict[str, Any]:
    """The stock node takes no VAE."""
    import comfy.sd
    import comfy.utils

    from kiln.engine.hosts.comfy.display import Display
    from kiln.engine.hosts.comfy.parts import compile_vae
    from kiln.engine.runtime.engine import Setup

    def load() -> Any:
        return comfy.sd.VAE(comfy.utils.load_torch_file(str(vae_file(scale.family("kl_full")))))

    ways = {"eager": load(), "Kiln": compile_vae(load(), Setup(), Display())}
    if peers:
        ways["torch.compile on blocks"] = vae = load()
        for block in repeated_blocks(vae.first_stage_model):
            block.compile(dynamic=False)
    latent = torch.randn(1, 4, *[scale.side(64)] * 2, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        return _race({name: partial(_seconds, vae.decode, latent) for name, vae in ways.items()}, rounds, flops=0)


def _seconds(work: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def _race(steps: Mapping[str, Callable[[], float]], rounds: int, flops: float) -> dict[str, Any]:
    torch._dynamo.config.recompile_limit = 256
    for name, step in steps.items():
        # In its second run Kiln times the host, for the estimate on the node.
        for _ in range(1 + (name == "Kiln")):
            step()
    pause()
    turns = []
    for _ in range(rounds):
        turn = {name: step() for name, step in steps.items()}
        turns.append(turn | ({"matmul limit": flops / matmul_rate(torch.float32, "cpu")} if flops else {}))
    in_process.require_graphs()
    rows = {}
    for name in turns[0]:
        rows[name] = {
            "step s": statistics.median(turn[name] for turn in turns),
            "speed-up": statistics.median(turn["eager"] / turn[name] for turn in turns),
        }
        if flops:
            rows[name]["of the limit"] = statistics.median(turn["matmul limit"] / turn[name] for turn in turns)
    return rows
