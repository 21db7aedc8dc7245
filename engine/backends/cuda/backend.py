"""The GPUs' back end: Inductor's Triton kernels. It also serves ROCm and, without replay, Intel's XPU."""

import functools
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ... import settings
from ...ir import cards
from ...ir.program import Program
from ...ir.sizes import Expr
from ...passes import int8
from ...passes.base import Pass
from ...passes.heads import MergedHeads
from ...passes.joins import JoinedLast, SeparateLinears
from ...private import int_mm
from ...report import prerequisites
from ...report.stats import log
from ..base import Backend, Flags
from ..executable import Executable
from ..graph import Artifact, Kernel
from . import int8_attention, kitchen, moving, obstacles, write_back
from .choices import Choices
from .epilogues import GeluEpilogue
from .joined_linears import JoinedLinears
from .kitchen import KitchenElementwise, QuantisedLayers
from .load import TritonGraph
from .replay import Replayed, Replayer

_ROOM = 4 * 2**30


class CudaBackend(Backend):
    worker_uses_device = True
    largest_sample = 4096
    builders = ("build.py", "write_back.py")

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.can_replay = device.type == "cuda"
        self._replayer = Replayer(device)
        self._torch: Any = getattr(torch, device.type, None)

    @functools.cached_property
    def serves_single_layers(self) -> bool:  # type: ignore[override]
        """Not without a compiler, since a graph file may have none for them."""
        return "layers" not in settings.disabled() and not (self.unsupported() or self.missing_toolchain())

    def unsupported(self) -> str | None:
        return prerequisites.unsupported_device(self.device)

    def missing_toolchain(self) -> str | None:
        return prerequisites.missing_toolchain(self.device.type)

    def has_room_for_worker(self) -> bool:
        with suppress(RuntimeError):
            free, total = self._torch.mem_get_info(self.device)
            return bool(free > max(total / 2, _ROOM))
        return False

    def device_facts(self) -> dict[str, str]:
        if self.unsupported():
            return {"device": self.device.type}
        properties = self._torch.get_device_properties(self.device)
        if self.device.type == "cuda":
            model = properties.gcnArchName if torch.version.hip else f"capability {properties.major}.{properties.minor}"
        else:
            model = properties.name
        triton, python = str(prerequisites.triton_version()), "{}.{}".format(*sys.version_info)
        return {"device": f"{self.device.type} {model}", "Triton": triton, "Python": python}

    def device_name(self) -> str:
        return str(self._torch.get_device_name(self.device))

    def keyed(self, program: Program) -> Program:
        return cards.as_first(program)

    def has_slow_precision(self, program: Program) -> bool:
        return all(kind[2] == torch.float32 for kind in program.inputs if kind[2].is_floating_point)

    def variant(self, program: Program, wants_int8: bool) -> Flags | str:
        products, flags = super().variant(program, wants_int8), list[tuple[str, Any]]()
        if wants_int8 and (package := int8_attention.fastest(program, self.tuner)):
            flags.append((int8_attention.FLAG, package))
        if any(type(each) is QuantisedLayers for each in self.passes(False)) and kitchen.may_be_faster(
            program, self.tuner
        ):
            flags.append((kitchen.OWN_KERNEL, True))
        return (*(() if isinstance(products, str) else products), *flags) or products

    def approximations(self, product: int8.Product = int_mm) -> list[Pass]:
        return [*super().approximations(product), int8_attention.Int8Attention()]

    def passes(self, autotune: bool) -> list[Pass]:
        disabled, is_nvidia = settings.disabled(), self.device.type == "cuda" and not torch.version.hip
        passes: list[Pass] = []
        if "quantised" not in disabled:
            passes += [KitchenElementwise(), *[QuantisedLayers()] * is_nvidia]
        if "fusion" not in disabled:
            passes += [JoinedLast(), SeparateLinears(), JoinedLinears(), *[GeluEpilogue()] * is_nvidia]
        return [*passes, MergedHeads()]

    def compile(self, program: Program, autotune: bool, dump_dir: Path | None = None) -> bytes:
        """On its own card, since the first may be of another kind, or another process's."""
        with self._torch.device(self.device):
            built = Artifact.unpack(super().compile(cards.placed(program, self.device), autotune, dump_dir))
        return pickle.dumps(tuple(built._replace(program=built.program and tuple(program))))

    def build(self, program: Program, autotune: bool) -> tuple[str, Any, list[Expr]]:
        from .build import build

        program, updates = (program, None) if "fusion" in settings.disabled() else write_back.deferred(program)
        code, assumptions = build(program, autotune)
        built_on = {moving.BUILT_ON: self.device.index} if self.device.index else {}
        return "triton", code | {"updates": updates} | built_on, assumptions

    def load(self, artifact: Artifact) -> Kernel:
        source = artifact.code.get(moving.BUILT_ON, 0)
        move = functools.partial(moving.move_kernel, source=source, target=self.device.index)
        with torch.inference_mode(False), self._torch.device(self.device):
            code = moving.moved_code(artifact.code, self.device)
            return TritonGraph(code, self.cache, self.identity, Choices(self.tuner, self.device), move)

    def replayed(self, inner: Executable, program: Program, name: str) -> Executable:
        if not (self.can_replay and program.is_on_one_device()):
            return inner
        if why := next(filter(None, map(obstacles.first_in, getattr(inner, "programs", [program]))), None):
            log.info("Kiln runs %s without CUDA graph replay: %s", name, why)
            return inner
        return Replayed(self._replayer, inner, program, name)

    def is_capturing(self) -> bool:
        return self.can_replay and torch.cuda.is_current_stream_capturing()

    def pool_sizes(self) -> dict[str, int]:
        return {f"{self.device} graphs": size} if (size := self._replayer.size()) else {}

    def release(self) -> int:
        return self._replayer.release()

    def timestamp(self) -> Any:
        event = self._torch.Event(enable_timing=True)
        event.record(self._torch.current_stream(self.device))
        return event

    def elapsed(self, stamps: list[Any]) -> list[float]:
        stamps[-1].synchronize()
        return [stamps[0].elapsed_time(stamp) / 1000 for stamp in stamps]

    def taken_by_others(self) -> float:
        return 0.0

    def memory_reader(self) -> Callable[[], int]:
        if self.unsupported():
            return super().memory_reader()
        # All that the driver has handed out, since dynamic VRAM and graph pools lie outside torch's count.
        return lambda: int((info := self._torch.mem_get_info(self.device))[1] - info[0])
