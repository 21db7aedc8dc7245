"""How a server's peak memory grows when a video gets ten times as many frames."""

from typing import Any

from devkit import prompts

from . import scale
from .contenders import started

_FRAMES = (2, 20)


def _peaks(way: str, frames: int) -> list[int]:
    """In MiB, on a new server. Kiln's first run compiles and verifies, so it gets a second one."""
    with started([way]) as contenders:
        contender, peaks = contenders[way], []
        chain, family, size = contender.way.chain, scale.family("wan_full"), scale.side(256)
        contender.server.run(prompts.sampling(family, size=64, frames=1, steps=1, cfg=1))
        for seed in range(2 if chain else 1):
            contender.run(prompts.sampling(family, *chain, size=size, frames=frames, steps=1, cfg=1, seed=seed))
            peaks.append(contender.last_peak // 2**20)
        if chain and not contender.counters()["graph_calls"]:
            raise RuntimeError(f"No graph ran: {contender.server.status()['fallbacks']}")
        return peaks


def growth() -> dict[str, Any]:
    few, many = _FRAMES
    rows = {}
    for way in scale.choose(("stock eager", "eager", "Kiln"), ("Kiln",)):
        for name, low, high in zip((way, f"{way}, later runs"), _peaks(way, few), _peaks(way, many), strict=False):
            rows[name] = {f"peak MiB, {few} latent frames": low, f"{many} frames": high, "growth MiB": high - low}
    return rows
