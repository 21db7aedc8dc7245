"""Traces torch's fused attention in place of the host's default, which sizes its chunks by the memory that is free."""

from typing import Any

import comfy.ldm.modules.attention as attention
import comfy.ldm.modules.diffusionmodules.model as vae_model
import torch
from comfy.cli_args import args

from ...guard.plain import unwrapped
from ...trace.host import Substitute
from . import contract

# Chunks under 32 MiB would come from the C heap, which the results between them then keep from being reused.
_CHUNK_BYTES = 64 * 2**20
_FEWEST_QUERIES = 32


def substitutes() -> list[Substitute]:
    if contract.problem(contract.ATTENTION) or args.use_quad_cross_attention or args.use_split_cross_attention:
        return []
    found = [Substitute(vae_model, "slice_attention", _vae_attention)]
    # Models import the wrapper by name, so the place to step in is the function inside it.
    wrapper = attention.attention_sub_quad
    for cell in wrapper.__closure__ or ():
        if unwrapped(cell.cell_contents) is getattr(wrapper, "__wrapped__", None):
            found.append(Substitute(cell, "cell_contents", _fused_attention))
    return found


def in_small_chunks() -> list[Substitute]:
    """Left alone, the default fills the memory that is free: gigabytes for a video, where a graph needs none."""
    if contract.problem(contract.ATTENTION) or attention.optimized_attention is not attention.attention_sub_quad:
        return []
    chunked = unwrapped(attention.efficient_dot_product_attention)

    def smaller(query: Any, key: Any, value: Any, *, query_chunk_size: int, **settings: Any) -> Any:
        per_query = max(key.shape[0] * key.shape[2] * key.element_size(), 1)
        queries = max(_CHUNK_BYTES // per_query, _FEWEST_QUERIES)
        return chunked(query, key, value, query_chunk_size=min(query_chunk_size, queries), **settings)

    return [Substitute(attention, "efficient_dot_product_attention", smaller)]


def _fused_attention(
    query: Any,
    key: Any,
    value: Any,
    heads: int,
    mask: Any = None,
    attn_precision: Any = None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    dtype = query.dtype
    if attention.get_attn_precision(attn_precision, dtype) == torch.float32:
        # Asked for by the model or with --force-upcast-attention. The host's fused attention ignores it.
        query, key, value = query.float(), key.float(), value.float()
    if mask is not None:
        # The default adds any mask to the scores, a boolean one too, and the result has to be the host's.
        mask = mask.to(query.dtype)
    return attention.attention_pytorch.__wrapped__(query, key, value, heads, mask, None, *rest, **kwargs).to(dtype)


def _vae_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """`q` is [batch, pixels, channels]; `k`, `v` and the result are [batch, channels, pixels]."""
    heads = (tensor.unsqueeze(1).contiguous() for tensor in (q, k.transpose(1, 2), v.transpose(1, 2)))
    return torch.nn.functional.scaled_dot_product_attention(*heads).squeeze(1).transpose(1, 2).contiguous()
