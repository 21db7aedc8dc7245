"""The tuned operators, as a loaded graph calls them. Saved graphs name these methods, so they keep their meaning."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# Each function of the native libraries: its library and argument types.
NATIVE = {
    "kiln_attention": ("attention", ["pointer"] * 5 + ["int64_t"] * 15 + ["float"]),
    "kiln_winograd": ("winograd", ["pointer"] * 6 + ["int64_t"] * 8),
}
_WINOGRAD_SCRATCH_FLOATS = 12 * 2**20


class Kernels:
    def __init__(self, native: Mapping[str, Callable[..., None]]) -> None:
        self._native = native

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return result

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Takes float32 [batch, heads, tokens, width]; returns [batch, tokens, heads, width]."""
        q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (q, k, v))
        batch, heads, queries, width = q.shape
        keys, value_width = v.shape[2:]
        out = q.new_empty(batch, queries, heads, value_width)
        packed = q.new_empty(batch * heads * keys * (width + value_width))
        sizes = (batch, heads, queries, keys, width, value_width, *q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
        self._native["kiln_attention"](q, k, v, packed, out, *sizes, scale)
        return out
