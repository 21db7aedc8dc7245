"""Run the shipped SD1.5 workflow on a real server without and with Compile Model, and compare the two."""

import argparse
import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from PIL import Image

from devkit import models, prompts
from devkit.events import Event, step_seconds
from devkit.meter import relative_error
from devkit.paths import DEV, ROOT
from devkit.server import HttpError, PromptError, Server

OUTPUT = DEV / "demo"
NOISE_STEPS = 4  # enough to time, and more would only give other noise


@dataclass
class Result:
    image: Path
    latent: torch.Tensor
    step_seconds: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py demo", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="a checkpoint (default: seeded SD1.5)")
    parser.add_argument("--steps", type=int, help=f"default: the workflow's, or {NOISE_STEPS} with seeded weights")
    parser.add_argument("--size", type=int, default=512, help="the image's side in pixels (default: 512)")
    options = parser.parse_args()
    if options.checkpoint and not options.checkpoint.is_file():
        parser.error(f"there is no file {options.checkpoint}")
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, because the first step is not timed")
    return options


def workflow(checkpoint: Path, size: int, steps: int | None) -> prompts.Prompt:
    prompt = json.loads((ROOT / "workflows" / "api" / "sd15.json").read_text(encoding="utf-8"))
    del prompt["report"]
    prompt["checkpoint"]["inputs"]["ckpt_name"] = checkpoint.name
    prompt["latent"]["inputs"].update(width=size, height=size)
    if steps:
        prompt["sampler"]["inputs"]["steps"] = steps
    prompt["save_latent"] = prompts.node("SaveLatent", samples=["sampler", 0], filename_prefix="latent")
    return prompt


def measure(server: Server, prompt: prompts.Prompt, name: str) -> Result:
    steps, started = prompt["sampler"]["inputs"]["steps"], time.perf_counter()

    def show(event: Event) -> None:
        if event.type == "progress_text":
            print(f"  {event.time - started:5.0f} s  {event.data['text']}", flush=True)
        elif event.type == "progress" and event.data["node"] == "sampler" and event.data["max"] == steps:
            print(f"  {event.time - started:5.0f} s  step {event.data['value']} of {steps}", flush=True)

    entry, events = server.watch(prompt, show, timeout=24 * 3600)
    image = shutil.copyfile(server.files(entry, "images")[0], OUTPUT / f"{name}.png")
    return Result(image, server.latent(entry), step_seconds(events, steps))


def report(eager: Result, kiln: Result, status: dict) -> None:
    before, after = (numpy.asarray(Image.open(result.image), dtype=int) for result in (eager, kiln))
    counters = status["counters"]
    print(f"\nWithout Kiln  {eager.step_seconds:.3f} s a step   {eager.image}")
    print(f"With Kiln     {kiln.step_seconds:.3f} s a step   {kiln.image}")
    print(f"Speed         {eager.step_seconds / kiln.step_seconds:.2f}x stock ComfyUI, after the first step")
    print(f"Difference    {relative_error(kiln.latent, eager.latent):.1e} in the latent (relative L2), ", end="")
    print(f"at most {abs(after - before).max()} of 255 in a pixel")
    print(f"Graphs        {counters['compiles']} compiled, {counters['disk_loads']} loaded from disk")
    for fallback in status["fallbacks"]:
        print(f"Fell back     {fallback['block']}: {fallback['reason']}")


def main() -> None:
    options = parse_arguments()
    if options.checkpoint:
        checkpoint, steps = options.checkpoint.absolute(), options.steps
    else:
        print("Using full-size SD1.5 with seeded weights (a 2 GB file, built once).", flush=True)
        checkpoint, steps = models.checkpoint_file("sd15_full"), options.steps or NOISE_STEPS
    prompt = workflow(checkpoint, options.size, steps)
    accelerated = torch.cuda.is_available() or torch.xpu.is_available() or torch.backends.mps.is_available()

    # The base directory is kept, and Kiln's cache with it, so that a second demo compiles nothing.
    server = Server(OUTPUT / "server", model_paths={"checkpoints": checkpoint.parent}, cpu=not accelerated)
    print(f"Starting {server.host} on the {'GPU' if accelerated else 'CPU'}. Its log: {server.log_file}", flush=True)
    with server:
        try:
            print("Without Kiln:", flush=True)
            eager = measure(server, prompts.without(prompt, "compile"), "eager")
            print("With Kiln:", flush=True)
            kiln = measure(server, prompt, "kiln")
        except (HttpError, PromptError) as error:
            sys.exit(f"The workflow failed. {error}\nSee {server.log_file}")
        report(eager, kiln, server.status())
    if not options.checkpoint:
        print("\nThe pictures are noise, because the weights are seeded. Pass --checkpoint FILE for real ones.")


if __name__ == "__main__":
    main()
