"""Counts for one step of full-size models on the mock card, which computes nothing here. None is a time on a GPU."""

import importlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch

from devkit import int8
from devkit.card import build
from devkit.models import FAMILIES, Case, on_card
from devkit.models.diffusion import empty_network
from devkit.models.weights import Weights
from devkit.paths import DEV, import_kiln

from . import in_process, rates, regional, scale


class Model(NamedTuple):
    family: str
    dtype: torch.dtype
    # For `Case.sample`.
    settings: dict[str, Any]
    config: dict[str, Any] = {}
    # The host's name for the format of the blocks' linear layers, and their type.
    quantisation: tuple[str, torch.dtype] | None = None
    has_sage: bool = False


_flux = Model("flux_full", torch.bfloat16, dict(size=1024, tokens=512), dict(depth=19, depth_single_blocks=38))
MODELS = {
    "sd15": Model("sd15_full", torch.float16, dict(size=512)),
    "sdxl": Model("sdxl_full", torch.float16, dict(size=1024)),
    "flux": _flux,
    "flux-fp8": _flux._replace(quantisation=("float8_e4m3fn", torch.float8_e4m3fn)),
    "flux-int8": _flux._replace(quantisation=("int8_tensorwise", torch.int8)),
    "flux-sage": _flux._replace(has_sage=True),
    "qwen-image": Model("qwen_image_full", torch.bfloat16, dict(size=1328, tokens=128), dict(num_layers=60)),
    "wan": Model("wan_full", torch.bfloat16, dict(size=(832, 480), frames=21, cfg=1.0), dict(num_layers=40)),
}
CONTENDERS = ("eager", "torch.compile", "Kiln", "reduce-overhead", "int8")
# Each step of a run is like the next only after Kiln's guards have settled and its replays are captured.
_OPENING_STEPS = 6
_TIMED_STEPS = 5


def measure(name: str, only: Sequence[str], rounds: int) -> dict[str, Any]:
    """Each in a process on the card. No time to compile is measured, so both compilers keep their caches."""
    folder, model = DEV / "bench-card", MODELS[name]
    # Nothing is computed, so only the depth takes time.
    model = scale.choose(model, model._replace(config={}))
    variables = {"KILN_CACHE_DIR": folder / "kiln", "TORCHINDUCTOR_CACHE_DIR": folder / "torch", "KILN_CARD_MIB": 81920}
    variables |= {
        "KILN_KEY_FILE": folder / "key",
        "KILN_CARD_COUNT_ONLY": 1,
        "KILN_PREBUILD": 0,
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
    }
    with (
        mock.patch.dict(os.environ, {key: str(value) for key, value in variables.items()} | build.environment()),
        # A spawned process takes this over, and torch finds the card on it.
        mock.patch.object(sys, "path", [*sys.path, *os.environ["PYTHONPATH"].split(os.pathsep)]),
    ):
        rows = {}
        for contender in only or CONTENDERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                rows[contender] = child.submit(_on_the_card, model, contender, rounds).result()
    if "Kiln" in rows and "reduce-overhead" in rows:
        # A replay does the same work.
        rows["reduce-overhead"] = {key: each for key, each in rows["Kiln"].items() if "calculated" in key} | rows[
            "reduce-overhead"
        ]
    for column, base in (
        ("ms", "eager"),
        ("launches", "torch.compile"),
        ("MB", "torch.compile"),
        ("peak MiB", "eager"),
    ):
        for row in rows.values() if base in rows else ():
            row[f"{column} / {base}"] = row[column] and row[column] / rows[base][column]
    return rows


def _on_the_card(model: Model, contender: str, rounds: int) -> dict[str, Any]:
    from devkit.card import kitchen, sage

    kiln = import_kiln()
    on_card.start_host()
    # Pinned copies would take real memory. So would weights that come back from the card, so none is unloaded.
    importlib.import_module("comfy.cli_args").args.disable_pinned_memory = True
    with (
        mock.patch.multiple("comfy.model_management", MAX_PINNED_MEMORY=-1, unload_all_models=lambda: None),
        # The stock node turns dynamic VRAM off.
        on_card.dynamic_vram(contender != "torch.compile"),
        kitchen.library(),
        sage.in_flux() if model.has_sage else ExitStack(),
        # Its watch on the error would make some steps unlike the next.
        mock.patch.dict(os.environ, {"KILN_AUDIT": "off"} if contender == "int8" else {}),
        # All timings tie here, and no error can be measured.
        int8.winning() if contender == "int8" else ExitStack(),
        mock.patch("kiln.engine.runtime.compare.Comparison.error", lambda _: 0.0),
    ):
        case = load(model)
        row = _row(case, _patched(case.model, contender), model.settings, rounds)
    if contender in CONTENDERS[2:]:
        in_process.require_graphs()
    kiln.free_cache()
    return row


def load(model: Model) -> Case:
    """Through the host's loader. The weights are never written, so they take no real memory."""
    import comfy.model_base
    import comfy.sd

    family, recipe = f"{model.family}_counted", FAMILIES[model.family]
    FAMILIES[family] = replace(recipe, config=recipe.config | model.config)
    load_weights = comfy.model_base.BaseModel.load_model_weights

    def without_copying(base: Any, weights: Weights, prefix: str, assign: bool) -> Any:
        return load_weights(base, weights, prefix, assign=True)

    with torch.inference_mode(), mock.patch.object(comfy.model_base.BaseModel, "load_model_weights", without_copying):
        options = {} if model.quantisation else {"dtype": model.dtype}
        return Case(family, comfy.sd.load_diffusion_model_state_dict(_blank_weights(family, model), options))


def _blank_weights(family: str, model: Model) -> Weights:
    with mock.patch("comfy.memory_management.aimdo_enabled", False):
        shapes = {name: tensor.shape for name, tensor in empty_network(family).state_dict().items()}
    weights = {name: torch.empty(shape, dtype=model.dtype) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        if name.startswith("patch_embedding."):
            # Wan keeps this layer in float32.
            weights[name] = torch.empty(shape)
        if model.quantisation and "blocks." in name and name.endswith(".weight") and len(shape) == 2:
            layer, description = name.removesuffix("weight"), json.dumps({"format": model.quantisation[0]})
            weights[name] = torch.empty(shape, dtype=model.quantisation[1])
            weights[f"{layer}weight_scale"] = torch.ones(())
            weights[f"{layer}comfy_quant"] = torch.tensor(list(description.encode()), dtype=torch.uint8)
    return weights


def _patched(patcher: Any, contender: str) -> Any:
    if contender == "torch.compile":
        return regional.compiled_on_blocks(patcher)
    if contender == "eager":
        return patcher
    if contender == "int8":
        return in_process.compiled(patcher, precision="int8")
    return in_process.compiled(patcher, "default" if contender == "Kiln" else contender)


def _row(case: Case, patcher: Any, settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    """From one run. The counting of bytes slows a step down, so it has the last two to itself."""
    from devkit.card import control, traffic
    from kiln.engine.runtime.engine import DEFAULT

    last = _OPENING_STEPS + _TIMED_STEPS * rounds
    seconds, launches, peaks, tallies = [], [], [], []
    began, held = [0.0, 0], [0]

    def after_step(step: int, *_: Any) -> None:
        seconds.append(time.thread_time() - began[0])
        launches.append(traffic.launches() - began[1])
        pool = sum(DEFAULT.backend(torch.device("cuda", 0)).pool_sizes().values())
        peaks.append(torch.cuda.max_memory_allocated() - held[0] + pool)
        # What a replay moves cannot be seen.
        if step == last - 1 and not control.counters()["replays"]:
            tallies.append(stack.enter_context(traffic.measuring()))
        elif step == last and tallies:
            # Kiln compares its graphs with the host when it first meets a dispatch mode.
            tallies[0].clear()
        elif step > last:
            stack.close()
        torch.cuda.reset_peak_memory_stats()
        held[0] = torch.cuda.memory_allocated()
        began[:] = time.thread_time(), traffic.launches()

    with ExitStack() as stack:
        case.sample(patcher, steps=last + 2, callback=after_step, **settings)
    if launches[-1] != launches[last - 1]:
        raise RuntimeError(f"Counting bytes changed a step's launches from {launches[last - 1]} to {launches[-1]}.")
    return {
        "ms": statistics.median(seconds[_OPENING_STEPS:last]) * 1e3,
        "launches": launches[last - 1],
        "MB": round(tallies[0].total() / 1e6) if tallies else None,
        "peak MiB": round(peaks[last - 1] / 2**20),
        "share in int8": rates.int8_share(tallies[0].products) if tallies else None,
        **(rates.calculated_ms(tallies[0].products, tallies[0].total()) if tallies else {}),
    }
