"""Times Kiln against eager and its peers. Run it with nothing else running, and trust only the ratios."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devkit.paths import DEV, import_kiln

Suite = Callable[[int], dict[str, Any]]


def suites() -> dict[str, Suite]:
    import torch

    from benchmarks import overhead, pipelines, soak
    from benchmarks.race import Decode, Work, lora_change, peak_memory, race

    everyone = ("stock eager", "eager", "TorchCompileModel", "Kiln")
    eager_and_kiln = ("stock eager", "eager", "Kiln")
    bf16: dict[str, Any] = {"args": ("--bf16-unet",), "dtype": torch.bfloat16}
    works = {
        "sd15": Work("sd15_full", everyone, restart=True),
        "flux": Work("flux_full", everyone, restart=True),
        "sd15-any-size": Work("sd15_full", ("Kiln", "Kiln any-size")),
        "sd15-blocks": Work("sd15_full", ("eager", "torch.compile on blocks", "Kiln")),
        "flux-blocks": Work("flux_full", ("eager", "torch.compile on blocks", "Kiln")),
        "wan": Work("wan_full", eager_and_kiln, size=384),
        "qwen-image": Work("qwen_image_full", eager_and_kiln),
        "sdxl": Work("sdxl_full", ("stock eager", "Kiln")),
        "sd15-bf16": Work("sd15_full", eager_and_kiln, **bf16),
        "flux-bf16": Work("flux_full", eager_and_kiln, **bf16),
        "flux-fp8": Work("flux_full", ("eager", "Kiln"), args=("--fp8_e4m3fn-unet",)),
        "vae": Decode("kl_full", eager_and_kiln),
    }
    return {name: functools.partial(race, work) for name, work in works.items()} | {
        "sdxl-controlnet": lambda rounds: peak_memory(Work("sdxl_full", ("eager", "Kiln"), control_net=True, **bf16)),
        "lora": functools.partial(lora_change, "flux_full"),
        "soak": lambda rounds: soak.soak(),
        "overhead": overhead.overhead,
        "diffusers": pipelines.race,
        "diffusers-memory": lambda rounds: pipelines.peak_memory(),
    }


def main() -> None:
    import_kiln()
    from benchmarks.results import Results

    known = suites()
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"all, or any of: {', '.join(known)} (default: sd15 flux)")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--json", type=Path, default=DEV / "bench.json")
    args = parser.parse_args()
    names = list(known) if args.suites == ["all"] else args.suites or ["sd15", "flux"]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no suite {unknown[0]!r}. Choose from: {', '.join(known)}")
    results = Results(args.json)
    for name in names:
        results.add(name, known[name](args.rounds))


if __name__ == "__main__":
    main()
