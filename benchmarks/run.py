"""Times Kiln against eager and its peers. Run it with nothing else running, and trust only the ratios."""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import scale
from devkit.paths import DEV, import_kiln

Suite = Callable[[int], dict[str, Any]]


def suites(peers: bool, only: Sequence[str] = ()) -> dict[str, Suite]:
    import torch

    from benchmarks import card, overhead, pipelines, ranks, soak, steps, tokens, waiting
    from benchmarks.in_process import isolated
    from benchmarks.race import Decode, Work, checkpoint_change, lora_change, peak_memory, race

    def scaled(kind: Callable[..., Work], family: str, *args: Any, **named: Any) -> Work:
        return kind(scale.family(family), *args, size=scale.side(512), **named)

    everyone = ("stock eager", "eager", "TorchCompileModel", "Kiln")
    controlled = scaled(Work, "sdxl_full", ("eager", "Kiln"), ("--bf16-unet",), torch.bfloat16, control_net=True)
    return {
        "sd15": partial(race, scaled(Work, "sd15_full", everyone, restart=True)),
        "flux": partial(race, scaled(Work, "flux_full", everyone, restart=True)),
        "sd15-any-size": partial(race, scaled(Work, "sd15_full", ("Kiln", "Kiln any-size"))),
        "vae": partial(race, scaled(Decode, "kl_full", ("stock eager", "eager", "Kiln"))),
        **{f"step-{name}": partial(isolated, steps.sampling, row, peers) for name, row in steps.ROWS.items()},
        "step-vae": partial(isolated, steps.decoding, peers),
        "ranks": ranks.race,
        "waiting": waiting.measure,
        "first-image": waiting.first_image,
        "narrow": partial(isolated, overhead.narrow_models),
        "audit": partial(isolated, overhead.audit_cost),
        "own-python": partial(isolated, overhead.own_python),
        **{f"card-{name}": partial(card.measure, name, only) for name in card.MODELS},
        "tokens": lambda rounds: tokens.growth(),
        "sdxl-controlnet": lambda rounds: peak_memory(controlled),
        "lora": partial(lora_change, scale.family("flux_full")),
        "checkpoint": partial(checkpoint_change, scale.family("flux_full")),
        "soak": lambda rounds: soak.soak(),
        "diffusers": pipelines.race,
        "diffusers-memory": lambda rounds: pipelines.peak_memory(),
    }


def main() -> None:
    import_kiln()
    from benchmarks import table
    from benchmarks.card import CONTENDERS
    from benchmarks.results import Results

    known = suites(peers=False)
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"all, card, or any of: {', '.join(known)} (default: sd15 flux)")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--json", type=Path, default=DEV / "bench.json")
    parser.add_argument("--peers", action="store_true", help="add both kinds of torch.compile to the step-* suites")
    parser.add_argument("--only", nargs="+", default=(), choices=CONTENDERS, help="the rows of the card-* suites")
    parser.add_argument("--small", action="store_true", help="small models, whose figures only show that a suite runs")
    parser.add_argument("--store", action="store_true", help="keep the rows, and write docs/results.md from all kept")
    args = parser.parse_args()
    if args.store and args.small:
        parser.error("the figures of --small mean nothing, so they cannot be stored")
    if args.small:
        os.environ[scale.VARIABLE] = "1"
    known = suites(args.peers, args.only)
    names = list(known) if args.suites == ["all"] else args.suites or ["sd15", "flux"] * (not args.store)
    on_the_card = [name for name in known if name.startswith("card-")]
    names = [each for name in names for each in (on_the_card if name == "card" else [name])]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no suite {unknown[0]!r}. Choose from: {', '.join(known)}")
    results = Results(args.json)
    for name in names:
        results.add(name, rows := known[name](args.rounds))
        if args.store:
            table.store(name, rows, args.rounds)
    if args.store:
        table.update()


if __name__ == "__main__":
    main()
