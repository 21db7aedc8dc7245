"""Runs the tests that need a GPU and then times full-size models, writing JSON as it goes. It uses no network."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import offline
from devkit import cuda_tests, host
from devkit.card.build import restart_on_the_card
from devkit.paths import DEV, ROOT, import_kiln

# The family to rehearse with, the full one, the host's flags and the size.
_MODELS: dict[str, tuple[str, str, tuple[str, ...], int]] = {
    "sd15": ("sd15", "sd15_full", ("--fp16-unet",), 512),
    "sdxl": ("sdxl", "sdxl_full", ("--fp16-unet",), 1024),
    "flux": ("flux", "flux_full", ("--bf16-unet",), 1024),
    "flux-fp8": ("flux_fp8_scaled", "flux_fp8_full", ("--bf16-unet",), 1024),
    "wan": ("wan", "wan_full", ("--bf16-unet",), 1024),
}
# Each has at most three cold compiles, to fit into one call.
_CONTESTS = {
    "": ("eager", "torch.compile on blocks", "Kiln", "Kiln reduce-overhead"),
    "int8": ("eager", "Kiln", "Kiln int8"),
    "stock": ("eager", "TorchCompileModel"),
    "without-host": (
        "Kiln",
        "Kiln reduce-overhead",
        *(f"Kiln without {each}" for each in ("runs", "layers", "never-slower")),
    ),
    "without-kernels": ("Kiln", *(f"Kiln without {each}" for each in ("tuning", "quantised", "fusion"))),
    "without-overlap": ("eager", "Kiln", "Kiln without overlap"),
}
_RACES = tuple(f"{model}:{contest}".rstrip(":") for contest in _CONTESTS for model in _MODELS)
_PARTS = ("engine", "host", "two-cards", *_RACES)
_TWO_CARDS, _RANKS = "tests/cuda/test_two_cards.py", "tests/pipelines/test_ranks.py"
_MINUTES = {"cuda": 9, "mock": 90, "cpu": 90}


def _pytest(device: str, seconds: float, *args: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *args]
    env = os.environ if device == "cpu" else cuda_tests.environment()
    try:
        finished = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return {"passed": False, "summary": "out of time"}
    if finished.returncode:
        print(finished.stdout[-8000:], finished.stderr[-2000:])
    counts = finished.stdout.strip().rpartition("\n")[2].partition(" in ")[0]
    return {"passed": finished.returncode == 0, "summary": counts}


def _race(part: str, device: str) -> dict[str, Any]:
    from benchmarks.race import Work, race

    name, _, contest = part.partition(":")
    small, full, flags, size = _MODELS[name]
    ways, is_cold = _CONTESTS[contest], not contest.startswith("without")
    if contest == "without-overlap":
        flags += ("--novram",)
    if device == "cuda":
        return race(Work(full, ways, flags, size=size, steps=20, is_cold=is_cold), 3, device)
    work = Work(small, ways, flags[1:], size=64, steps=4, is_cold=is_cold)
    if device == "cpu":
        return race(work, rounds=1)
    # Its times are those of the CPU's arithmetic, so only the counts are kept.
    rows, counts = race(work, rounds=1, device="cuda"), ("graphs", "eager calls")
    return {way: {"ran on": "the mock card"} | {key: row.get(key) for key in counts} for way, row in rows.items()}


def _has_host() -> bool:
    try:
        host.find_host()
    except host.HostError:
        return False
    return importlib.util.find_spec("comfy_kitchen") is not None


def _on_two_cards(device: str, seconds: float) -> dict[str, Any]:
    import torch

    if device != "cuda" or torch.cuda.device_count() < 2:
        return {"skipped": {"summary": "it needs two real cards"}}
    deadline, rows = time.monotonic() + seconds, {}
    lacking = [name for name in ("diffusers", "accelerate") if importlib.util.find_spec(name) is None]
    lacking += ["NCCL"] * (not (torch.distributed.is_available() and torch.distributed.is_nccl_available()))
    for name, file, missing in (
        ("one process", _TWO_CARDS, ["ComfyUI"] * (not _has_host())),
        ("NCCL", _RANKS, lacking),
    ):
        skipped = {"summary": f"skipped, because it needs {' and '.join(missing)}"}
        rows[name] = skipped if missing else _pytest(device, max(deadline - time.monotonic(), 1), file)
    return rows


def _check(part: str, device: str, seconds: float) -> dict[str, Any]:
    if part == "engine":
        return {"tests": _pytest(device, seconds, "tests/engine")}
    if part == "two-cards":
        return _on_two_cards(device, seconds)
    if not _has_host():
        return {"skipped": {"summary": "no ComfyUI here; make a pack with --pack, or set COMFYUI_DIR"}}
    if part == "host":
        return {"tests": _pytest(device, seconds, "tests/cuda", *[f"--ignore={_TWO_CARDS}"] * (device == "cuda"))}
    try:
        return _race(part, device)
    except Exception as error:
        return {"race": {"passed": False, "summary": f"{type(error).__name__}: {error}"[:500]}}


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(_PARTS)} (default: all, in this order)")
    parser.add_argument("--device", choices=_MINUTES, default="cuda", help="mock and cpu rehearse it, on small models")
    parser.add_argument("--minutes", type=float, help="no part starts after this long (default: 9, or 90 to rehearse)")
    parser.add_argument("--json", type=Path, default=DEV / "gpu-check.json")
    parser.add_argument("--pack", nargs="?", const="3.12", metavar="PYTHON", help="only gather files for offline use")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(_PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from: {', '.join(_PARTS)}")
    if args.pack:
        offline.pack(args.pack)
        return 0
    if args.device == "mock":
        restart_on_the_card()
        print("This is a mock card and no GPU. It shows that the checks run, and gives no times.\n", flush=True)
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. Use --device mock or --device cpu to rehearse.")
    import_kiln()
    from benchmarks.results import Results

    results, passed = Results(args.json), True
    deadline = time.monotonic() + 60 * (args.minutes or _MINUTES[args.device])
    with tempfile.TemporaryDirectory() as scratch:
        offline.unpack(Path(scratch))
        for part in args.parts or _PARTS:
            left = deadline - time.monotonic()
            late = {"skipped": {"passed": False, "summary": "out of time; run this part by itself"}}
            rows = _check(part, args.device, left) if left > 0 else late
            passed &= all(row.get("passed", True) for row in rows.values())
            results.add(part, rows)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
