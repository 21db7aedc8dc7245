"""Eager against Kiln on the user's own model and device."""

import dataclasses
import itertools
import math
import statistics
import time
from typing import Any

import comfy.model_management
import torch

from ...ir.distance import between
from ...report import payoff
from ...report.peak_memory import PeakMemory
from ...report.summary import Summary
from ...runtime.engine import DEFAULT
from . import lifecycle, sampling
from . import model as kiln_model
from .display import Display

_ROUNDS, _MAX_ROUNDS = 3, 9
_EAGER, _EXACT, _INT8 = "Eager", "Kiln", "Kiln int8"


def run(
    patcher: Any, positive: Any, negative: Any, latent: Any, steps: int, seed: int, vae: Any, display: Display
) -> tuple[str, torch.Tensor]:
    """The figures, and the three results side by side."""
    sampling.check(patcher)
    summaries: dict[str, list[Summary]] = {_EXACT: [], _INT8: []}
    models = {_EAGER: kiln_model.unpatch(patcher.clone())}
    of_switch = lifecycle.switch.choice.options if lifecycle.switch.choice.on else None
    for name, precision in ((_EXACT, "exact"), (_INT8, "int8")):
        collecting = dataclasses.replace(display, collect=summaries[name].append)
        models[name] = sampling.with_options(patcher, collecting, of_switch, when="now", precision=precision)
    empty = sampling.empty_latent(patcher, latent)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    peaks: dict[str, int] = {}
    results: dict[str, torch.Tensor] = {}
    # The first round loads the model and compiles, so it is not part of the step time.
    for number in range(1 + _MAX_ROUNDS):
        pairs = itertools.combinations((seconds[name] for name in models), 2)
        if number > _ROUNDS and all(payoff.verdict(*pair) != "measuring" for pair in pairs):
            break
        total = f"of {1 + _ROUNDS}" if number <= _ROUNDS else f"of up to {1 + _MAX_ROUNDS}, because the times vary"
        for name, model in list(models.items()):
            display.busy(f"Timing {name}, round {number + 1} {total}")
            DEFAULT.empty_pool()
            comfy.model_management.soft_empty_cache()
            with PeakMemory(DEFAULT.backend(patcher.load_device).memory_reader()) as peak, lifecycle.switch.suspended():
                start = time.perf_counter()
                results[name] = sampling.sample(model, positive, negative, empty, steps, seed).cpu()
                seconds[name] += [time.perf_counter() - start] * bool(number)
            peaks[name] = peak.bytes
            if name == _INT8 and not any(each.eight_bits and each.eight_bits.errors for each in summaries[name]):
                # It would be the exact side again.
                del models[name]
    images = {name: _image(patcher, vae, result) for name, result in results.items()}
    lines = [
        f"{name}: {statistics.median(seconds[name]) / steps:.3g} s a step, peak memory {peaks[name] / 2**20:,.0f} MiB"
        for name in models
    ]
    lines += _exact_lines(seconds[_EAGER], seconds[_EXACT], summaries[_EXACT], steps)
    lines.append(f"Difference in the latent: {between(results[_EXACT], results[_EAGER]).whole:.1e} (relative L2)")
    lines += [str(each.eight_bits) for each in summaries[_INT8][-1:]]
    if _INT8 in models:
        lines += [f"int8 against {name}: {_speed_up(seconds[name], seconds[_INT8])}" for name in (_EAGER, _EXACT)]
    ratios = ", ".join(f"{name} {_psnr(images[name], images[_EAGER])}" for name in models if name != _EAGER)
    lines.append(f"PSNR of the {'images' if vae else 'previews'} against {_EAGER}: {ratios}")
    return "\n".join(lines), torch.cat([each[:1] for each in images.values()], dim=2)


def _speed_up(before: list[float], after: list[float], has_graphs: bool = True) -> str:
    doubts = {"tie": ", a tie within the noise", "measuring": ", but the times vary too much to tell"}
    doubt = doubts.get(payoff.verdict(before, after) if has_graphs else "tie", "")
    ratio = statistics.median(before) / statistics.median(after)
    return f"{ratio:.2f}x (median of {len(after)} interleaved rounds){doubt}"


def _exact_lines(eager: list[float], kiln: list[float], summaries: list[Summary], steps: int) -> list[str]:
    costs = {name: cost for summary in summaries for name, cost in summary.graph_costs.items()}
    served, others = (sum(getattr(each, name) for each in summaries) for name in ("graph_calls", "eager_calls"))
    return [
        f"Speed-up: {_speed_up(eager, kiln, bool(costs))}",
        f"Compile time: {payoff.compile_time(costs, sum(summary.compiled for summary in summaries))}",
        f"Compiling pays off: {payoff.pays_off(eager, kiln, costs, steps)}",
        f"Graphs ran {served} of {served + others} block calls",
    ]


def _image(patcher: Any, vae: Any, latent: torch.Tensor) -> torch.Tensor:
    """Frames of red, green and blue between 0 and 1. A preview has the latent's first channels."""
    if vae is not None and latent.dim() > 3:
        image = vae.decode(latent[:1])
    else:
        scaled = patcher.model.process_latent_in(latent[:1]).float()
        channels = scaled[0, [index % scaled.size(1) for index in range(3)]].movedim(0, -1)
        image = channels[(None,) * 3] / 6 + 0.5
    return image.reshape(-1, *image.shape[-3:])[..., :3].float().clamp(0, 1).cpu()


def _psnr(image: torch.Tensor, reference: torch.Tensor) -> str:
    error = float((image - reference).square().mean())
    return f"{-10 * math.log10(error):.1f} dB" if error else "identical"
