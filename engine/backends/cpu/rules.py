"""Which kernel each linear layer, attention and convolution goes to, and how it gets its operands."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.fakes import hint
from ...ir.program import Program
from ...passes.heads import ATTENTION, merging_attention
from ...passes.rewrite import replace_operators
from ...private import disable_current_modes, int_mm, is_amx_tile_supported, is_avx512_bf16_supported
from ..tuner import Candidates, Tuner
from . import int8, native, toolchain
from .kernels import NATIVE, Kernels

# Operators exist in the worker only, to carry these calls through Inductor. A loaded graph calls `Kernels` directly.
_operators = torch.library.Library("kiln", "FRAGMENT")
_operators.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", tags=torch.Tag.needs_fixed_stride_order)
_operators.define("matmul(Tensor x, Tensor weight, Tensor? bias) -> Tensor", tags=torch.Tag.needs_fixed_stride_order)
_operators.define("attention(Tensor q, Tensor k, Tensor v, float scale) -> Tensor", tags=torch.Tag.flexible_layout)
_operators.define("winograd(Tensor x, Tensor weight, Tensor bias) -> Tensor", tags=torch.Tag.needs_fixed_stride_order)


@torch.library.register_fake("kiln::winograd")
def _winograd_result(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:3], weight.shape[0])


@torch.library.register_fake("kiln::matmul")
@torch.library.register_fake("kiln::linear")
def _linear_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@torch.library.register_fake("kiln::attention")
def _attention_result(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3], dtype=torch.float32)


@functools.cache
def native_kernels(name: str) -> Kernels:
    binary = toolchain.own_library(name).result()
    if binary is None:
        raise RuntimeError(f"{name} did not build")
    library = native.open_library(binary)
    return Kernels({function: native.bind(library, function, types) for function, types in NATIVE[name].items()})


_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# A size that is a symbol is taken to be at least this, since the graph will also serve larger ones.
_GENERIC_SIZE = 1024
# Up to this many multiplications, calling a kernel costs more than its work. Kiln's own are then taken unmeasured.
_LITTLE_WORK = 2**22


def _is_little(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes) and math.prod(sizes) <= _LITTLE_WORK


def has_bfloat16_vectors() -> bool:
    """Zen 4 and later, for instance. Where there is AMX too, torch's attention uses that."""
    has_instructions = is_avx512_bf16_supported() and not is_amx_tile_supported()
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Rules:
    """Each takes an operator's arguments, and returns its result computed another way, or None to leave it as it is."""

    def __init__(self, tuner: Tuner, autotune: bool) -> None:
        self._tuner, self._autotune = tuner, autotune
        self._chosen: dict[str, str] = {}

    def _fastest(self, key: str, candidates: Callable[[], Candidates]) -> str:
        """The first candidate is torch's own. Their inputs are made only to measure."""
        if key not in self._chosen:
            with disable_current_modes():
                self._chosen[key] = self._tuner.recall(key) or self._tuner.choose(key, candidates())
        return self._chosen[key]

    def apply(self, program: Program) -> Program:
        rules: dict[str, Callable[..., Tensor | None]] = {
            "aten.linear.default": self.linear,
            ATTENTION: self.attention,
            "aten.conv2d.default": self.convolution,
            int8.OPERATOR: functools.partial(int8.linear, self._product, self._integer_product),
        }
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if not has_onednn or rules.keys().isdisjoint(name for name, *_ in program.ops):
            return program
        toolchain.start_helpers()
        return replace_operators(program, rules, any_layout=merging_attention(program))

    @staticmethod
    def _likely(size: Any) -> int:
        return size if isinstance(size, int) else max(hint(size), _GENERIC_SIZE)

    def _sample(self, size: Any, *classes: int) -> int:
        """The size to measure at: the largest class that fits, or with max-autotune the size itself."""
        value = self._likely(size)
        return value if self._autotune else max(c for c in classes if c <= value or c == classes[0])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not _plain_layer(x, weight, bias) or weight.dim() != 2 or x.dim() < 2:
            return None
        return self._product(x, weight, bias)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = self._sample(math.prod(x.shape[:-1]), 2, 16, 256)
        outer, inner = (self._sample(size, 64, 256, 1024) for size in weight.shape)
        has_own = toolchain.own_library("matmul").result()

        def candidates() -> Candidates:
            a, b = torch.ones(rows, inner, dtype=x.dtype), torch.ones(outer, inner, dtype=x.dtype)
            wide, offsets = a.float(), _ones(outer)
            own = {"matmul": lambda: native_kernels("matmul").matmul(wide, b, offsets)}
            # Where the rows follow the resolution, oneDNN would keep more code for each one.
            spared = has_own and rows > 2 and x.dtype == torch.float32
            # In half precision the bias has to go in before the rounding, which costs torch's kernel more.
            inside = None if x.dtype == torch.float32 else offsets.to(x.dtype)
            onednn = {} if spared else {"onednn": lambda: Kernels({}).linear(a, b, inside)}
            return {"torch": lambda: F.linear(a, b, inside)} | own | onednn

        # Laying out a weight takes as long as multiplying some rows with it.
        little = _is_little(math.prod(x.shape[:-1]) + 16, *weight.shape)
        choice = "matmul" if little else self._fastest(f"linear {x.dtype} {rows}x{inner}x{outer}", candidates)
        result: Tensor
        if choice == "onednn":
            result = torch.ops.kiln.linear(x.contiguous(), weight.contiguous(), bias)
        elif choice == "matmul" and has_own:
            offsets = None if bias is None else bias.float()
            result = torch.ops.kiln.matmul(x.float().contiguous(), weight.contiguous(), offsets)
        elif bias is not None and x.dtype == torch.float32:
            # BLAS would fill the result with the bias first. Added afterwards, it fuses with what follows.
            result = F.linear(x, weight) + bias
        else:
            result = F.linear(x, weight, bias)
        return result.to(x.dtype)

    def _integer_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` is float32 and holds int8 values. Without instructions for them, torch's product is 40 times slower."""

        def candidates() -> Candidates:
            a, b = _ones(64, 1024), torch.ones(1024, 1024, dtype=torch.int8)
            narrow = a.to(torch.int8)
            return {
                "torch": lambda: int_mm(narrow, b.t()),
                "matmul": lambda: native_kernels("matmul").matmul(a, b, None),
            }

        # One size for all, even with max-autotune: at a model's own, the slow one would take minutes to time.
        if toolchain.own_library("matmul").result() and self._fastest("linear int8", candidates) == "matmul":
            result: Tensor = torch.ops.kiln.matmul(x.contiguous(), weight.contiguous(), None)
            return result
        return int_mm(x.to(torch.int8), weight.contiguous().t()).float()

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        ordinary = q.dim() == k.dim() == v.dim() == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]
        if attn_mask is not None or is_causal or not ordinary or q.dtype not in _FLOATS or 0 in (*q.shape, *v.shape):
            return None
        # Torch's kernel is much slower when the keys do not fill its vectors, as with CLIP's 77.
        queries, keys = self._sample(q.shape[2], 8, 64, 256, 1024), self._sample(k.shape[2], 8, 64, 77, 256, 1024)
        width = self._sample(int(q.shape[3]), 40, 128, 512)
        stays_narrow = q.dtype == torch.bfloat16 and int(q.shape[3]) % 2 == 0 and has_bfloat16_vectors()
        taken = torch.bfloat16 if stays_narrow else torch.float32

        def candidates() -> Candidates:
            # Models keep a token's heads side by side, which slows some kernels more than others.
            heads = max(1024 // width, 4)
            tokens = queries, keys, keys
            a, b, c = (torch.rand(1, n, heads, width, dtype=q.dtype).transpose(1, 2)[:, :2] for n in tokens)
            return {
                "torch": lambda: F.scaled_dot_product_attention(a, b, c),
                "onednn": lambda: native_kernels("attention").attention(a.to(taken), b.to(taken), c.to(taken), 0.1),
            }

        key = f"attention {q.dtype} {queries}x{keys}x{width}"
        choice = "onednn" if _is_little(*q.shape, k.shape[2], 16) else self._fastest(key, candidates)
        if choice != "onednn" or not toolchain.own_library("attention").result():
            return None
        factor = int(q.shape[3]) ** -0.5 if scale is None else float(scale)
        result: Tensor = torch.ops.kiln.attention(q.to(taken), k.to(taken), v.to(taken), factor)
        return result.transpose(1, 2).to(q.dtype)

    def convolution(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = (1, 1),
        padding: Any = (0, 0),
        dilation: Any = (1, 1),
        groups: int = 1,
    ) -> Tensor | None:
        if x.dim() != 4 or groups != 1 or set(dilation) != {1}:
            return None
        if weight.shape[2:] == (1, 1) and set(padding) == {0} and set(stride) == {1}:
            # Torch's convolution would copy the image and the result. Unflattened, each row would be a product.
            result = self.linear(x.flatten(2).mT, weight.flatten(1), bias)
            result = None if result is None else result.unflatten(1, x.shape[2:])
        elif weight.shape[2:] == (3, 3) and set(padding) == set(stride) == {1}:
            result = self._winograd(x.permute(0, 2, 3, 1), weight, bias)
        else:
            return None
        return None if result is None else result.permute(0, 3, 1, 2)

    def _winograd(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Always in float32 arithmetic: its transforms lose a digit, which half precision cannot spare."""
        if not _plain_layer(x, weight, bias) or any(size % 16 for size in weight.shape[:2]):
            return None
        side = self._sample(math.isqrt(max(self._likely(math.prod(x.shape[:3])), 1)), 4, 8, 32)
        outer, inner = (self._sample(size, 16, 64, 256) for size in weight.shape[:2])

        def candidates() -> Candidates:
            image, filters = (
                torch.ones(1, inner, side, side, dtype=x.dtype),
                torch.ones(outer, inner, 3, 3, dtype=x.dtype),
            )
            last, offsets = _ones(1, side, side, inner), _ones(outer)
            return {
                "torch": lambda: F.conv2d(image, filters, padding=1),
                "winograd": lambda: native_kernels("winograd").winograd(last, filters, offsets),
            }

        choice = self._fastest(f"convolution {x.dtype} {side}x{side}x{inner}x{outer}", candidates)
        if choice != "winograd" or not toolchain.own_library("winograd").result():
            return None
        result: Tensor = torch.ops.kiln.winograd(x.float().contiguous(), weight, _offsets(weight, bias))
        return result.to(x.dtype)


def _ones(*shape: int) -> Tensor:
    """Native code takes these for float32, whatever the default type is."""
    return torch.ones(shape, dtype=torch.float32)


def _plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    has_work = not any(isinstance(size, int) and size == 0 for size in (*x.shape, *weight.shape))
    one_offset_each = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype)
    return x.dtype in _FLOATS and weight.dtype == x.dtype and has_work and one_offset_each


def _offsets(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.new_zeros(weight.shape[0], dtype=torch.float32) if bias is None else bias.float()
