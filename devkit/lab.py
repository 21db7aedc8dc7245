"""A server with the pack of faults, and what tests ask of it again and again."""

from __future__ import annotations

import itertools
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import prompts
from .compiler import until
from .events import Event, progress_texts
from .meter import TOLERANCE, relative_error
from .paths import ROOT
from .prompts import Prompt
from .server import Json, Server

if TYPE_CHECKING:
    import torch

_numbers = itertools.count(1000)


def fresh() -> int:
    """A seed that no prompt has had, so that the host's cache cannot answer in place of the sampler."""
    return next(_numbers)


@dataclass
class Outcome:
    entry: Json
    events: list[Event]
    latent: torch.Tensor
    # How far each of Kiln's counters rose.
    rose: Counter[str]

    def texts(self, node: str = "model_1") -> list[str]:
        return progress_texts(self.events, node)


class Lab(Server):
    def __init__(self, base: Path | None = None, **options: Any) -> None:
        super().__init__(base, packs={"faults": ROOT / "devkit" / "faults"}, **options)

    def __enter__(self) -> Lab:
        super().__enter__()
        return self

    def counters(self) -> Counter[str]:
        return Counter(self.status()["counters"])

    def sample(self, prompt: Prompt) -> Outcome:
        before = self.counters()
        entry, events = self.watch(prompt)
        return Outcome(entry, events, self.latent(entry, "save"), self.counters() - before)

    def eager(self, prompt: Prompt) -> torch.Tensor:
        """The prompt's latent with no Kiln node on the model. A report keeps Kiln from freeing what it holds."""
        for name, node in list(prompt.items()):
            if node["class_type"] in ("KilnCompileModel", "KilnLoadGraph", "KilnWarmUp"):
                prompt = prompts.without(prompt, name)
        prompt = {name: node for name, node in prompt.items() if not node["class_type"].startswith("Kiln")}
        return self.latent(self.run(prompt | {"report": prompts.node("KilnReport")}), "save")

    def compiled(self, prompt: Prompt) -> Outcome:
        """Samples, and asserts that graphs served every block and gave eager's latent."""
        outcome = self.sample(prompt)
        assert outcome.rose["graph_calls"] > 0
        if outcome.rose["fallbacks"] or outcome.rose["eager_calls"]:
            # Only a graph that has been timed as slower on this machine may have been set aside.
            latest = self.status()["fallbacks"][-outcome.rose["fallbacks"] :]
            assert outcome.rose["fallbacks"] and all(row["code"] == "slower" for row in latest), latest
        assert relative_error(outcome.latent, self.eager(prompt)) < TOLERANCE
        return outcome

    def free(self) -> Json:
        return self.post("/kiln/free")

    def host_free(self, request: Json) -> None:
        """The host's worker sleeps through a request that comes while it collects garbage after a prompt."""
        self.post("/free", request)
        until(lambda: not self.post("/faults/wake"))

    def wait_for_pause(self) -> None:
        until(lambda: self.get("/faults/paused"))

    def resume(self) -> None:
        self.post("/faults/resume")

    @contextmanager
    def environment(self, **variables: object) -> Iterator[None]:
        """Kiln holds nothing on the way in or out, so that the variables count as they would after a restart."""
        self.free()
        before = self.post("/faults/environment", {name: str(value) for name, value in variables.items()})
        try:
            yield
        finally:
            self.resume()
            self.interrupt()
            self.free()
            self.post("/faults/environment", before)

    def flux_graphs(self) -> dict[str, str]:
        """Puts the graphs of `flux()` into the shared cache, and returns a key for each kind of block."""
        self.free()
        self.run(flux())
        return {graph["block"]: graph["key"] for graph in self.status()["graphs"]}


def flux(*chain: prompts.Node, size: Any = 64, **options: str) -> Prompt:
    """The cheapest compiled workflow. Whatever was sampled before, it has the same graphs."""
    compile_model = prompts.compile_model(**{"sizes": "per-resolution"} | options)
    return prompts.sampling("flux", compile_model, *chain, seed=fresh(), size=size)


def copy_of_cache(folder: Path, *without: str) -> Path:
    """The shared cache less some graphs: a cold start at a fraction of the cost."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in Path(os.environ["KILN_CACHE_DIR"]).iterdir():
        if file.suffix in (".kiln", ".json") and not file.name.startswith(without):
            shutil.copy(file, folder)
    return folder
