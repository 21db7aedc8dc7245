"""Real servers that run the same work in different ways."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from devkit import prompts
from devkit.events import Event
from devkit.paths import ROOT
from devkit.prompts import Node, Prompt
from devkit.server import Server
from kiln.engine.report.peak_memory import PeakMemory
from kiln.engine.settings import FEATURES

TIMEOUT_S = 1800
_FAST_ATTENTION = ("--use-pytorch-cross-attention",)


@dataclass(frozen=True)
class Way:
    args: tuple[str, ...] = ()
    chain: tuple[Node, ...] = ()
    # For KILN_DISABLE.
    without: str = ""
    has_switch: bool = False

    @property
    def is_kiln(self) -> bool:
        return self.has_switch or any(node["class_type"].startswith("Kiln") for node in self.chain)


# Peers get the faster attention. Kiln runs with the host's defaults.
WAYS = {
    "stock eager": Way(),
    "eager": Way(_FAST_ATTENTION),
    "TorchCompileModel": Way(_FAST_ATTENTION, (prompts.node("TorchCompileModel", backend="inductor"),)),
    "torch.compile on blocks": Way(_FAST_ATTENTION, (prompts.node("TorchCompileBlocks"),)),
    "Kiln": Way(chain=(prompts.compile_model(),)),
    "Kiln's switch": Way(has_switch=True),
    "Kiln any-size": Way(chain=(prompts.compile_model(sizes="any-size"),)),
    "Kiln int8": Way(chain=(prompts.compile_model(precision="int8"),)),
    "Kiln reduce-overhead": Way(chain=(prompts.compile_model(mode="reduce-overhead"),)),
}
WAYS |= {
    f"Kiln without {feature}": replace(WAYS["Kiln reduce-overhead" if feature == "runs" else "Kiln"], without=feature)
    for feature in FEATURES
}


@dataclass
class Contender:
    way: Way
    server: Server
    folder: Path
    peak: int = 0
    last_peak: int = 0
    workers_peak: int = 0
    samples: list[float] = field(default_factory=list)

    def run(self, prompt: Prompt, waits: bool = True) -> tuple[float, list[Event]]:
        """Seconds from the queue to the end, and what the server said. Keeps the peaks of resident memory."""
        process = psutil.Process(self.server.pid)
        start = time.perf_counter()
        with PeakMemory(lambda: process.memory_info().rss) as own, PeakMemory(_children(process)) as workers:
            _, events = self.server.watch(prompt, timeout=TIMEOUT_S)
        self.peak, self.workers_peak = max(self.peak, own.bytes), max(self.workers_peak, workers.bytes)
        self.last_peak = own.bytes
        seconds = time.perf_counter() - start
        if waits:
            self.wait_for_builds()
        return seconds, events

    def wait_for_builds(self) -> None:
        """A worker that builds ahead would run beside whichever contender comes next."""
        while self.way.is_kiln and self.server.status()["compiling"]:
            time.sleep(0.3)

    def restart(self) -> None:
        """With a new, empty temporary folder, as after a reboot."""
        self.server.stop()
        self.server.env["TMPDIR"] = self.server.env["TEMP"] = tempfile.mkdtemp(dir=self.folder)
        self.server.start()

    def counters(self) -> dict[str, int]:
        return dict(self.server.status()["counters"])


def _children(process: psutil.Process) -> Callable[[], int]:
    next_look = 0.0

    def resident() -> int:
        # Listing processes is slow, and must not take time from what is being measured.
        nonlocal next_look
        if time.monotonic() < next_look:
            return 0
        next_look, total = time.monotonic() + 1, 0
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_info().rss
        return total

    return resident


@contextmanager
def started(
    names: Sequence[str], args: Sequence[str] = (), cpu: bool = True, is_cold: bool = True
) -> Iterator[dict[str, Contender]]:
    """A cold one has no cache of Kiln's or torch's, and no precompiled header. Otherwise all share Kiln's."""
    with ExitStack() as stack:
        contenders: dict[str, Contender] = {}
        for name in names:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kiln-bench-")))
            (folder / "tmp").mkdir()
            home = folder if is_cold or not contenders else contenders[names[0]].folder
            env = {"TMPDIR": str(folder / "tmp"), "TEMP": str(folder / "tmp"), "KILN_DISABLE": WAYS[name].without}
            env |= {"KILN_CACHE_DIR": str(home / "cache"), "KILN_KEY_FILE": str(home / "key")}
            env["KILN_AUTO"] = str(int(WAYS[name].has_switch))
            packs = {"benchmarks": ROOT / "benchmarks" / "pack", "regional": ROOT / "benchmarks" / "regional"}
            server = Server(folder / "base", packs=packs, args=[*WAYS[name].args, *args], env=env, cpu=cpu)
            contenders[name] = Contender(WAYS[name], stack.enter_context(server), folder)
        yield contenders
