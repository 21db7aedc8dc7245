"""What a CPU graph's machine code depends on."""

import platform
from pathlib import Path

import torch

from ...ir.program import digest

# Only instruction sets count: other flags vary between cloud machines of one type.
_ISA_PREFIXES = tuple("avx amx sse ssse fma f16c bmi gfni asimd sve sme bf16 i8mm fphp".split())


def processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="ascii", errors="replace").splitlines()
        listed = next(line for line in lines if line.startswith(("flags", "Features"))).split()
        features = sorted(flag for flag in listed if flag.startswith(_ISA_PREFIXES))
    except (OSError, StopIteration):
        features = [platform.processor()]
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} (features {digest(features)[:8]})"
