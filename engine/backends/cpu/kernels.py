"""The tuned operators, as a loaded graph calls them. Saved graphs name these methods, so they keep their meaning."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# A function that takes weights has one of these endings for each of their precisions.
_ENDINGS = {torch.float32: "", torch.bfloat16: "_bfloat16", torch.float16: "_float16"}
_MATMUL_ENDINGS = _ENDINGS | {torch.int8: "_int8"}
_ATTENTIONS = {torch.float32: "kiln_attention", torch.bfloat16: "kiln_attention_bfloat16"}
# The functions of each native library, with their argument types. The method that calls them has the library's name.
NATIVE = {
    "attention": {name: ["pointer"] * 5 + ["int64_t"] * 15 + ["float"] for name in _ATTENTIONS.values()},
    "matmul": {f"kiln_matmul{ending}": ["pointer"] * 4 + ["int64_t"] * 3 for ending in _MATMUL_ENDINGS.values()},
    "winograd": {f"kiln_winograd{ending}": ["pointer"] * 5 + ["int64_t"] * 6 for ending in _ENDINGS.values()},
}


class Kernels:
    def __init__(self, native: Mapping[str, Callable[..., None]]) -> None:
        self._native = native

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return result

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A linear layer. All is float32 but the weight."""
        # An empty tensor's address is null.
        x, weight, bias = x.contiguous(), weight.contiguous(), x.new_empty(0) if bias is None else bias.contiguous()
        outer, inner = weight.shape
        out = x.new_empty(*x.shape[:-1], outer)
        multiply = self._native["kiln_matmul" + _MATMUL_ENDINGS[weight.dtype]]
        multiply(x, weight, bias, out, x.numel() // inner, inner, outer)
        return out

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """From [batch, heads, tokens, width] to float32 [batch, tokens, heads, width]. bfloat16 needs an even width."""
        q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (q, k, v))
        # bfloat16 goes in pairs, and an odd key is given a partner.
        paired = q.dtype == torch.bfloat16
        q = q.contiguous() if paired and q.stride(2) % 2 else q
        batch, heads, queries, width = q.shape
        keys, value_width = v.shape[2:]
        out = q.new_empty(batch, queries, heads, value_width, dtype=torch.float32)
        packed = q.new_empty(batch * heads * (keys + paired) * (width + value_width))
        sizes = (batch, heads, queries, keys, width, value_width, *q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
        self._native[_ATTENTIONS[q.dtype]](q, k, v, packed, out, *sizes, scale)
        return out

    def winograd(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A 3x3 convolution with padding 1, from and to float32 [batch, height, width, channels]."""
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        batch, height, width, channels = x.shape
        # Enough tiles at a time for every thread to have work, and few enough to stay in the cache.
        tasks_per_chunk = -(-weight.shape[0] // 64)
        group = min(batch * -(-height // 4) * -(-width // 4), 128 * -(-4 * torch.get_num_threads() // tasks_per_chunk))
        scratch = x.new_empty(-(-channels // 64) * 36 * (group * 64 + 16))
        out = x.new_empty(batch, height, width, weight.shape[0])
        convolve = self._native["kiln_winograd" + _ENDINGS[weight.dtype]]
        convolve(x, weight, bias, scratch, out, *x.shape, weight.shape[0], group)
        return out
