"""How a server's peak memory grows when a video gets ten times as many frames."""

from typing import Any

from devkit import prompts

from .contenders import started

_FRAMES = (2, 20)


def growth() -> dict[str, Any]:
    """Each length gets a new server, and compiling and verifying count."""
    rows: dict[str, dict[str, Any]] = {}
    for way in ("eager", "Kiln"):
        peaks = []
        for frames in _FRAMES:
            with started([way]) as contenders:
                contender = contenders[way]
                chain = contender.way.chain
                contender.server.run(prompts.sampling("wan_full", size=64, frames=1, steps=1, cfg=1))
                contender.run(prompts.sampling("wan_full", *chain, size=256, frames=frames, steps=1, cfg=1))
                if chain and not contender.counters()["graph_calls"]:
                    raise RuntimeError(f"No graph ran: {contender.server.status()['fallbacks']}")
                peaks.append(contender.peak // 2**20)
        rows[way] = {f"peak MiB, {frames} latent frames": peak for frames, peak in zip(_FRAMES, peaks, strict=True)}
        rows[way]["growth MiB"] = peaks[1] - peaks[0]
    return rows
