"""What a back end is. The defaults suit one that keeps no memory and runs its work at once."""

import functools
import inspect
import os
import pickle
import platform
import shutil
import time
from collections.abc import Callable, Set
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from ..ir import dump, pieces
from ..ir.program import Program, digest
from ..ir.sizes import Expr
from ..passes import int8
from ..passes.base import Pass
from ..passes.joins import SeparateLinears
from ..private import int_mm
from ..report import eight_bits, prerequisites
from ..report.clock import Clock, RaceRules
from ..store.cache import Cache
from ..store.sources import source_hash
from .executable import Executable
from .graph import PIECES, Artifact, Kernel, PieceKernels
from .tuner import Tuner

Flags = tuple[tuple[str, Any], ...]

_TUNING = RaceRules(margin=0.95, budget_s=1.0)


def _before_and_after(before: Program, after: Program) -> tuple[str, ...]:
    return "# Before", dump.text(before), "# After", dump.text(after)


class Backend(Clock):
    # Its name in `settings.BACKENDS`.
    kind = "inductor"
    # Whether a linear or convolution layer gains by itself, with nothing to fuse.
    serves_single_layers = False
    builds_in_worker = True
    # Whether a worker holds memory on the device, which the host can neither see nor reclaim.
    worker_uses_device = False
    can_replay = False
    # Whether its graphs are there to be faster than the host.
    aims_at_speed = True
    # No side of a product that is only timed is longer.
    largest_sample = 512
    # The files beside its own that make code from a program.
    builders: tuple[str, ...] = ()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tuner = Tuner(self, _TUNING, lambda: self.cache, lambda: self.identity)

    def is_for(self, device: torch.device) -> bool:
        indices = {self.device.index, device.index}
        return device.type == self.device.type and (len(indices) == 1 or None in indices)

    def unsupported(self) -> str | None:
        """Why it cannot serve its device, whatever is installed."""
        return None

    def missing_toolchain(self) -> str | None:
        """What to install before it can build."""
        return None

    def toolchain(self) -> object:
        """It changes when a compiler that it builds with does. A failure to build stands until then."""
        found = filter(None, (prerequisites.cpp_compiler(), shutil.which(os.environ.get("CC") or "gcc")))
        return [(path, (file := os.stat(path)).st_size, file.st_mtime) for path in found], platform.python_version()

    def has_room_for_worker(self) -> bool:
        """Whether the host, at work, would not miss what a worker holds on the device."""
        return True

    def device_facts(self) -> dict[str, str]:
        raise NotImplementedError

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """Part of each graph's name: graphs move between machines whose facts are equal. They appear in messages."""
        return {"torch": str(torch.__version__), "system": platform.system()} | self.device_facts()

    @functools.cached_property
    def identity(self) -> str:
        """Finer than `facts`: a graph that passed on one model of card has not passed on another."""
        return digest(self.facts, self.device_name())

    def device_name(self) -> str:
        return ""

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that shapes the built code and is not in a graph's name."""
        own, passes = Path(inspect.getfile(type(self))), [*self.approximations(), *self.passes(False)]
        followed = [*map(own.with_name, self.builders), *(Path(inspect.getfile(type(each))) for each in passes)]
        names = [type(each).__name__ for each in passes]
        return digest(source_hash(followed, alone=[own, Path(__file__)]), names)[:6]

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self.fingerprint)

    def keyed(self, program: Program) -> Program:
        """With flags for anything outside Kiln that its graph will stand in for, so that the name covers it."""
        return program

    def has_slow_precision(self, program: Program) -> bool:
        """Whether the program's types leave a compiler little to gain."""
        return False

    def variant(self, program: Program, wants_int8: bool) -> Flags | str:
        """The flags for another graph that may be faster, or else why there is none. It may time kernels."""
        if not (wants_int8 and (products := int8.products_in(program))):
            return eight_bits.TOO_SMALL
        x, weight, *_ = max(products, key=lambda operands: operands[0].numel() * len(operands[1]))
        sizes = [min(size, self.largest_sample) for size in (x.numel() // x.size(-1), *weight.shape)]
        key = int8.FLAG, x.dtype, *(size.bit_length() for size in sizes)
        if (chosen := self.tuner.recall(key)) is None:
            chosen = self.tuner.choose(key, int8.bare_products(sizes, x.dtype, self.device), lambda *_: True)
        return ((int8.FLAG, True),) if chosen == "int8" else eight_bits.NO_FAST_PRODUCTS

    def approximations(self, product: int8.Product = int_mm) -> list[Pass]:
        """The passes that compute with fewer bits, for a program with a variant's flags."""
        # The integer sums take twice the bytes of a result, so the parts of a wide layer are made one by one.
        return [SeparateLinears(), int8.Int8Products(product)]

    def passes(self, autotune: bool) -> list[Pass]:
        return []

    def compile(self, program: Program, autotune: bool, dump_dir: Path | None = None) -> bytes:
        start = time.perf_counter()
        if not pieces.has_call_outs(program):
            kind, code, guards = self._lower(program, autotune, dump_dir)
        else:
            parts = pieces.split(program)
            built = [self._lower(piece.program, autotune, dump_dir) if piece.program else None for piece in parts]
            kind, code = PIECES, ([each and each[:2] for each in built], pieces.boundaries(parts))
            guards = list(dict.fromkeys(guard for each in built if each for guard in each[2]))
        generic = tuple(program) if program.symbols else None
        return pickle.dumps(tuple(Artifact(kind, code, generic, guards, time.perf_counter() - start)))

    def _lower(self, program: Program, autotune: bool, dump_dir: Path | None) -> tuple[str, Any, list[Expr]]:
        lowered = program
        approximations = self.approximations() if int8.is_approximate(program) else []
        for number, each in enumerate([*approximations, *self.passes(autotune)], 1):
            before, lowered = lowered, each(lowered)
            if dump_dir:
                name = f"{program.key()}-pass-{number}-{type(each).__name__}"
                dump.write(dump_dir, name, functools.partial(_before_and_after, before, lowered))
        with torch.inference_mode(False), torch.no_grad():
            kind, code, assumptions = self.build(lowered, autotune)
        return kind, code, list(dict.fromkeys((*lowered.assumptions, *assumptions)))

    def kernel(self, artifact: Artifact) -> Kernel:
        if artifact.kind != PIECES:
            return self.load(artifact)
        built, boundaries = artifact.code
        return PieceKernels(
            [each and self.load(artifact._replace(kind=each[0], code=each[1])) for each in built], boundaries
        )

    def build(self, program: Program, autotune: bool) -> tuple[str, Any, list[Expr]]:
        """An artifact's kind and code, and what it assumes about the program's symbols."""
        raise NotImplementedError

    def load(self, artifact: Artifact) -> Kernel:
        raise NotImplementedError

    def launch_scope(self, cast_dtypes: Set[torch.dtype]) -> Callable[[], AbstractContextManager[Any]]:
        """Makes the context around gathering a block's weights, which have these types, and running its graph."""
        return nullcontext

    def reference_scope(self, program: Program) -> AbstractContextManager[Any]:
        """Around the host's own block while a graph is verified, to keep that from setting the peak of memory."""
        return nullcontext()

    def replayed(self, inner: Executable, program: Program, name: str) -> Executable:
        """For `reduce-overhead`. The name is for messages."""
        return inner

    def pool_sizes(self) -> dict[str, int]:
        return {}

    def release(self) -> int:
        """Empties the pool, and returns the bytes freed. Safe at any moment, also in the middle of a step."""
        return 0

    def taken_by_others(self) -> float:
        """A clock that runs at the share of the device that other processes use, where that can be told."""
        times = psutil.cpu_times()
        return float(times.user + getattr(times, "nice", 0) + times.system - time.process_time()) / (
            psutil.cpu_count() or 1
        )

    def memory(self) -> tuple[int, int]:
        """The bytes that torch can still get on the device, and all."""
        if self.device.type == "cpu":
            return (memory := psutil.virtual_memory()).available, memory.total
        module, device = getattr(torch, self.device.type), self.device
        free, total = module.mem_get_info(device)
        return free + module.memory_reserved(device) - module.memory_allocated(device), total

    def memory_reader(self) -> Callable[[], int]:
        """Gives the bytes in use on the device, by anyone."""
        process = psutil.Process()
        return lambda: int(process.memory_info().rss)
