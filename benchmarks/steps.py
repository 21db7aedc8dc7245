"""The time of one step, for each kind of model and weight, with the contenders taking turns."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from devkit.models.flops import flops_outside_graphs

from . import in_process
from .limit import matmul_rate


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
    **{f"flux-{form.replace('_', '-')}": Row("flux_full", quantisation=form) for form in ("fp8", "fp8_scaled", "int8")},
}


def _torch_compiled(model: Any, keys: list[str]) -> Any:
    """As the stock node does it, which names the whole model."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    model = model.clone()
    set_torch_compile_wrapper(model, "inductor", {"guard_filter_fn": skip_torch_compile_dict}, dynamic=False, keys=keys)
    return model


def _repeated_blocks(model: Any) -> list[str]:
    keys: list[str] = []
    for name, module in model.model.diffusion_model.named_modules(prefix="diffusion_model"):
        if type(module).__name__.endswith("Block") and not name.startswith(tuple(f"{key}." for key in keys)):
            keys.append(name)
    return keys


def race(row: Row, peers: bool, rounds: int) -> dict[str, Any]:
    case = in_process.variant(row.family, row.dtype, **({"quantisation": row.quantisation} if row.quantisation else {}))
    ways = {"eager": case.model, "Kiln": in_process.compiled(case.model)}
    if peers:
        torch._dynamo.config.recompile_limit = 64
        ways["TorchCompileModel"] = _torch_compiled(case.model, ["diffusion_model"])
        ways["torch.compile on blocks"] = _torch_compiled(case.model, _repeated_blocks(case.model))

    def step(model: Any) -> float:
        start = time.perf_counter()
        case.sample(model, size=row.size, steps=1)
        return time.perf_counter() - start

    flops = flops_outside_graphs(lambda: step(case.model))
    first = {name: step(model) for name, model in ways.items() if name != "eager"}
    turns = []
    for _ in range(rounds):
        turn = {name: step(model) for name, model in ways.items()}
        turns.append(turn | {"matmul limit": flops / matmul_rate(row.dtype or torch.float32, "cpu")})
    in_process.require_graphs()
    rows = {}
    for name in turns[0]:
        rows[name] = {
            "step s": statistics.median(turn[name] for turn in turns),
            "speed-up": statistics.median(turn["eager"] / turn[name] for turn in turns),
            "of the limit": statistics.median(turn["matmul limit"] / turn[name] for turn in turns),
        }
        if name in first:
            rows[name]["first compile s"] = first[name] - rows[name]["step s"]
    return rows
