"""diffusers: Kiln against eager and `compile_repeated_blocks`, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from devkit.paths import ROOT, import_kiln

from . import scale

_PEER = "compile_repeated_blocks"


def _serve(name: str, way: str, dtype: str) -> None:
    """Makes one image for each line that it reads, and answers with the figures."""
    import torch

    from devkit import pipelines
    from devkit.jobs import pause

    kiln = import_kiln()
    from kiln.engine.report.peak_memory import PeakMemory

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_default_dtype(getattr(torch, dtype))
    pipe = pipelines.build(name, full=scale.choose(True, False), depth=1 if name == "flux" else 2)
    torch.set_default_dtype(torch.float32)
    # The peer compiles the denoiser alone, so a race of times leaves out the other parts.
    timing = name == "flux"
    if way == "Kiln":
        kiln.compile_pipe(pipe, ignores=("vae", "text_encoder", "text_encoder_2") if timing else ())
    elif way == _PEER:
        pipe.transformer.compile_repeated_blocks(fullgraph=True)
    process, side = psutil.Process(), scale.side(512)
    print("ready", file=replies, flush=True)
    for _ in sys.stdin:
        ticks: list[float] = []

        def tick(pipe: Any, step: int, timestep: Any, tensors: Any, ticks: list[float] = ticks) -> Any:
            ticks.append(time.perf_counter())
            return tensors

        start = time.perf_counter()
        with PeakMemory(lambda: process.memory_info().rss) as peak:
            pipelines.generate(pipe, side, side, callback_on_step_end=tick, output_type="latent" if timing else "pt")
        figures = {"run": time.perf_counter() - start, "step": ticks[-1] - ticks[-2], "peak": peak.bytes}
        # A worker that builds ahead would run beside whichever contender comes next.
        pause()
        if way == "Kiln" and not kiln.status()["counters"]["graph_calls"]:
            raise RuntimeError(f"No graph ran: {kiln.status()['fallbacks']}")
        print(json.dumps(figures), file=replies, flush=True)


@contextmanager
def _process(name: str, way: str, dtype: str, folder: Path) -> Iterator[Any]:
    env = os.environ | {
        "TMPDIR": str(folder),
        "KILN_CACHE_DIR": str(folder / "cache"),
        "KILN_KEY_FILE": str(folder / "key"),
    }
    command = [sys.executable, "-m", __name__, name, way, dtype]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, cwd=ROOT
    ) as child:
        assert child.stdin and child.stdout
        child.stdout.readline()

        def generate() -> Any:
            assert child.stdin and child.stdout
            print(file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield generate


def race(rounds: int) -> dict[str, Any]:
    """A warm start keeps each compiler's cache, torch's temporary folder included."""
    with ExitStack() as stack:
        folders = {way: Path(stack.enter_context(tempfile.TemporaryDirectory())) for way in ("eager", _PEER, "Kiln")}
        with ExitStack() as running:
            ways = {way: running.enter_context(_process("flux", way, "float32", folders[way])) for way in folders}
            cold = {way: generate()["run"] for way, generate in ways.items()}
            turns = [{way: generate() for way, generate in ways.items()} for _ in range(rounds)]
        rows = {}
        for way, folder in folders.items():
            rows[way] = {
                "step s": statistics.median(turn[way]["step"] for turn in turns),
                "speed-up": statistics.median(turn["eager"]["step"] / turn[way]["step"] for turn in turns),
            }
            if way != "eager":
                rows[way]["cold start s"] = cold[way] - statistics.median(turn[way]["run"] for turn in turns)
                with _process("flux", way, "float32", folder) as generate:
                    rows[way]["warm start s"] = generate()["run"] - generate()["run"]
        return rows


def peak_memory() -> dict[str, Any]:
    """Over the first image, so that compiling and verifying count."""
    rows = {}
    for way in ("eager", "Kiln"):
        with (
            tempfile.TemporaryDirectory() as folder,
            _process("sdxl_controlnet_inpaint", way, "bfloat16", Path(folder)) as generate,
        ):
            rows[way] = {"peak MiB": generate()["peak"] // 2**20}
    return rows


if __name__ == "__main__":
    _serve(*sys.argv[1:])
