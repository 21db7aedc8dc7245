"""The best matmul rate of this machine, which sets the limit that step times are held against."""

import functools
import time

import torch

from .scale import choose

_SHAPES = ((1024, 1024, 1024), (2048, 640, 2560), (1280, 3072, 3072))


def matmul_rate(dtype: torch.dtype, device: str) -> float:
    """FLOPs a second: the best over a few shapes, and on a CPU over the BLAS library and oneDNN."""
    best = 0.0
    for rows, inner, outer in choose(_SHAPES, _SHAPES[:1]):
        scale = 1 if device == "cpu" else 4
        a, b = (torch.randn(n * scale, inner * scale, dtype=dtype, device=device) for n in (rows, outer))
        kernels = [functools.partial(torch.nn.functional.linear, a, b)]
        if device == "cpu" and torch.backends.mkldnn.is_available():
            kernels.append(functools.partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], ""))
        for kernel in kernels * 3:
            start = time.perf_counter()
            for _ in range(3):
                result = kernel()
            result[0, 0].item()
            best = max(best, 3 * 2 * rows * inner * outer * scale**3 / (time.perf_counter() - start))
    return best
