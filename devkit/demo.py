"""Run the shipped SD1.5 workflow on a real server without and with Compile Model, and compare the two."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from PIL import Image

from devkit import models, prompts
from devkit.card.build import restart_on_the_card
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
    parser.add_argument("--size", type=int, help="the image's side in pixels (default: 512, or 64 with --small)")
    parser.add_argument("--small", action="store_true", help="a small seeded model, to be done in a minute or two")
    parser.add_argument("--card", action="store_true", help="--small with a LoRA, on the mock NVIDIA card")
    options = parser.parse_args()
    options.small |= options.card
    options.size = options.size or (64 if options.small else 512)
    if options.checkpoint and options.small:
        parser.error("--small and --card bring a model of their own. Leave out --checkpoint")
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


def with_lora(prompt: prompts.Prompt) -> prompts.Prompt:
    lora = prompts.lora("sd15")
    lora["inputs"]["model"] = prompt["compile"]["inputs"]["model"]
    return prompt | {"lora": lora, "compile": prompts.node("KilnCompileModel", model=["lora", 0])}


def measure(server: Server, prompt: prompts.Prompt, name: str, timed: bool) -> Result:
    steps, started = prompt["sampler"]["inputs"]["steps"], time.perf_counter()

    def show(event: Event) -> None:
        when = f"  {event.time - started:5.0f} s" if timed else ""
        if event.type == "progress_text":
            print(f"{when}  {event.data['text']}", flush=True)
        elif event.type == "progress" and event.data["node"] == "sampler" and event.data["max"] == steps:
            print(f"{when}  step {event.data['value']} of {steps}", flush=True)

    entry, events = server.watch(prompt, show, timeout=24 * 3600)
    image = shutil.copyfile(server.files(entry, "images")[0], OUTPUT / f"{name}.png")
    return Result(image, server.latent(entry), step_seconds(events, steps))


def report(eager: Result, kiln: Result, server: Server, on_mock_card: bool) -> None:
    before, after = (numpy.asarray(Image.open(result.image), dtype=int) for result in (eager, kiln))
    status = server.status()
    counters = status["counters"]
    if on_mock_card:
        print(f"\nWithout Kiln  {eager.image}\nWith Kiln     {kiln.image}")
        dynamic = "on" if "prepared for dynamic VRAM loading" in server.log() else "off"
        print("Speed         not measured: the card is a mock, and the CPU does its arithmetic")
        print(f"Mock card     {server.get('/card')['triton']} Triton launches, with dynamic VRAM {dynamic}")
    else:
        print(f"\nWithout Kiln  {eager.step_seconds:.3f} s a step   {eager.image}")
        print(f"With Kiln     {kiln.step_seconds:.3f} s a step   {kiln.image}")
        print(f"Speed         {eager.step_seconds / kiln.step_seconds:.2f}x stock ComfyUI, after the first step")
    print(f"Difference    {relative_error(kiln.latent, eager.latent):.1e} in the latent (relative L2), ", end="")
    print(f"at most {abs(after - before).max()} of 255 in a pixel")
    print(f"Graphs        {counters['compiles']} compiled, {counters['disk_loads']} loaded from disk; ", end="")
    print(f"they ran {counters['graph_calls']} of {counters['graph_calls'] + counters['eager_calls']} block calls")
    for fallback in status["fallbacks"]:
        print(f"Fell back     {fallback['block']}: {fallback['reason']}")
    if not counters["graph_calls"]:
        sys.exit("No graph ran.")


def main() -> None:
    options = parse_arguments()
    if options.card:
        restart_on_the_card()
    if options.checkpoint:
        checkpoint, steps = options.checkpoint.absolute(), options.steps
    else:
        what = "a small SD1.5" if options.small else "full-size SD1.5 (a 2 GB file, built once)"
        print(f"Using {what} with seeded weights.", flush=True)
        checkpoint = models.checkpoint_file("sd15" if options.small else "sd15_full")
        steps = options.steps or NOISE_STEPS
    prompt = workflow(checkpoint, options.size, steps)
    prompt = with_lora(prompt) if options.card else prompt
    accelerated = torch.cuda.is_available() or torch.xpu.is_available() or torch.backends.mps.is_available()
    device = "a mock NVIDIA card, which is no GPU" if options.card else "the GPU" if accelerated else "the CPU"

    # Kiln's cache is kept, so that a second demo compiles nothing. The mock's graphs stay apart from a real card's.
    OUTPUT.mkdir(parents=True, exist_ok=True)
    kept = {"KILN_CACHE_DIR": OUTPUT / ("mock-cache" if options.card else "cache"), "KILN_KEY_FILE": OUTPUT / "key"}
    env = {name: os.environ.get(name) or str(path) for name, path in kept.items()}
    # An earlier release kept its server here, with a link back to the checkout.
    shutil.rmtree(OUTPUT / "server", ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="kiln-demo-") as base:
        server = Server(Path(base), model_paths={"checkpoints": checkpoint.parent}, env=env, cpu=not accelerated)
        server.log_file = OUTPUT / "server.log"
        print(f"Starting {server.host} on {device}. Its log: {server.log_file}", flush=True)
        with server:
            try:
                print("Without Kiln:", flush=True)
                eager = measure(server, prompts.without(prompt, "compile"), "eager", timed=not options.card)
                print("With Kiln:", flush=True)
                kiln = measure(server, prompt, "kiln", timed=not options.card)
            except (HttpError, PromptError) as error:
                sys.exit(f"The workflow failed. {error}\nSee {server.log_file}")
            report(eager, kiln, server, options.card)
    if not options.checkpoint:
        print("\nThe pictures are noise, because the weights are seeded. Pass --checkpoint FILE for real ones.")


if __name__ == "__main__":
    main()
