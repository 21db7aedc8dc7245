"""Runs a function on several ranks, which are real processes, and splits diffusers' models among them."""

import datetime
import multiprocessing
import os
import pickle
import pkgutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from .paths import import_kiln
from .toys import DEVICE, noise, seeded

_PATIENCE_S = 600
_NEEDED = (
    "diffusers:FluxTransformer2DModel diffusers:WanTransformer3DModel diffusers.hooks.tensor_parallel kiln:status "
    "torch.distributed.fsdp torch.distributed.tensor.parallel torch._dynamo torch._higher_order_ops.effects"
)
KINDS = ("ulysses", "ulysses, uneven", "ring", "ring, uneven", "fsdp", "fsdp, nested", "tensor")


def on_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = _PATIENCE_S) -> list[Any]:
    """What each has returned. On a CPU they are forks, which spares importing torch. On cards each has its own."""
    _import_all()
    context: Any = multiprocessing.get_context("fork" if DEVICE.type == "cpu" else "spawn")
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_main, args=(rank, count, Path(folder), timeout, work, args))
            for rank in range(count)
        ]
        try:
            for each in processes:
                each.start()
            for each in processes:
                each.join(_PATIENCE_S)
        finally:
            for each in processes:
                each.kill()
        files = [Path(folder, str(rank)) for rank in range(count)]
        results = [pickle.loads(each.read_bytes()) if each.exists() else (None, "It hung or died.") for each in files]
    if problems := [f"Rank {rank}: {problem}" for rank, (_, problem) in enumerate(results) if problem]:
        raise AssertionError("\n".join(problems))
    return [result for result, _ in results]


def _main(rank: int, count: int, folder: Path, timeout: float, work: Callable[..., Any], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if DEVICE.type == "cuda":
        torch.cuda.set_device(rank)
    backend, limit = "cpu:gloo" if DEVICE.type == "cpu" else "nccl", datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{folder / 'meeting'}", limit, count, rank)
    try:
        result: tuple[Any, str | None] = work(*args), None
        dist.barrier()
    except BaseException:
        result = None, traceback.format_exc()
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    import_kiln().free_cache()
    os._exit(0)


def _import_all() -> None:
    """Before forking, so that the ranks need not."""
    for name in _NEEDED.split():
        pkgutil.resolve_name(name)


def collectives() -> int:
    """How many this rank has issued, in all groups."""
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if DEVICE.type == "cuda" else DEVICE


def transformer(name: str, uneven: bool = False) -> tuple[Any, dict[str, Any]]:
    """A small Flux or Wan, and the arguments for a call."""
    import diffusers

    if name == "flux":
        model: Any = diffusers.FluxTransformer2DModel(
            in_channels=16, num_layers=2, num_single_layers=2, attention_head_dim=32, num_attention_heads=4,
            joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12),
        )  # fmt: skip
        image, text = (251, 9) if uneven else (256, 8)
        given = dict(hidden_states=noise(1, image, 16), encoder_hidden_states=noise(1, text, 32))
        given |= dict(pooled_projections=noise(1, 32), img_ids=noise(image, 3), txt_ids=torch.zeros(text, 3))
    else:
        model = diffusers.WanTransformer3DModel(
            num_attention_heads=4, attention_head_dim=32, in_channels=4, out_channels=4, text_dim=32, freq_dim=32,
            ffn_dim=512, num_layers=3, rope_max_seq_len=32,
        )  # fmt: skip
        latent = noise(1, 4, 3, 18, 22) if uneven else noise(1, 4, 4, 16, 16)
        given = dict(hidden_states=latent, encoder_hidden_states=noise(1, 8, 32))
    given = {key: each.to(device()) for key, each in (given | {"timestep": torch.ones(1)}).items()}
    return seeded(model).to(device()), given | {"return_dict": False}


def split(model: Any, kind: str) -> None:
    """In one of the `KINDS` of ways."""
    import diffusers
    from torch.distributed.fsdp import fully_shard

    size, uneven = dist.get_world_size(), "uneven" in kind
    mesh = dist.init_device_mesh(DEVICE.type, (size,))
    blocks = [each for each in model.modules() if type(each).__name__ in model._repeated_blocks]
    if kind.startswith("fsdp"):
        inner = [each for block in blocks for name, each in block.named_children() if name in ("ff", "ffn")]
        for part in (*(inner if "nested" in kind else ()), *blocks, model):
            fully_shard(part, mesh=mesh)
    elif kind == "tensor" and not model._tp_plan:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in blocks:
            parallelize_module(block, mesh, {"ffn.net.0.proj": ColwiseParallel(), "ffn.net.2": RowwiseParallel()})
    elif kind == "tensor":
        with _on_any_device():
            model.enable_parallelism(config=diffusers.TensorParallelConfig(tp_degree=size))
    else:
        way = kind.partition(",")[0]
        if way == "ring":
            _allow_flash_attention()
            model.set_attention_backend("_native_flash")
        if uneven and DEVICE.type == "cpu":
            mock.patch("diffusers.hooks.context_parallel._all_gather_anything", _gather_unequal).start()
        with _on_any_device():
            config = diffusers.ContextParallelConfig(**{f"{way}_degree": size, f"{way}_anything": uneven})
            model.enable_parallelism(config=config)


@contextmanager
def _on_any_device() -> Iterator[None]:
    """diffusers asks for an accelerator while it sets this up."""
    with ExitStack() as stack:
        if DEVICE.type == "cpu":
            stack.enter_context(mock.patch("torch._C._get_accelerator", lambda: DEVICE))
            stack.enter_context(mock.patch("torch.accelerator.device_count", lambda: 1))
            stack.enter_context(mock.patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ("cpu",)))
        yield


def _gather_unequal(tensor: torch.Tensor, dim: int, group: Any) -> torch.Tensor:
    """For the model's result. gloo gathers only tensors of one size."""
    parts = [tensor] * dist.get_world_size(group)
    dist.all_gather_object(parts, tensor, group)
    return torch.cat(parts, dim)


_libraries: list[Any] = []


def _allow_flash_attention() -> None:
    """Ring attention needs a kernel that also gives its log-sum-exp. diffusers knows only those of GPUs."""

    def attend(query: Any, key: Any, value: Any, *_: Any, scale: float | None = None) -> tuple[Any, ...]:
        result, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
        state = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
        result = torch.empty_like(query).copy_(result)
        return result, sums.contiguous(), None, None, query.size(2), key.size(2), *state, query.new_empty(0)

    if DEVICE.type == "cpu" and not _libraries:
        _libraries.append(torch.library.Library("aten", "IMPL"))
        _libraries[0].impl("_scaled_dot_product_flash_attention", attend, "CPU")
