"""Runs a function on several ranks, which are real processes, and splits diffusers' models among them."""

import multiprocessing
import os
import pickle
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from .card import is_mock
from .paths import ROOT, import_kiln
from .toys import DEVICE, noise, seeded

_PATIENCE_S = 600
_NEEDED = (
    "diffusers:FluxTransformer2DModel diffusers:WanTransformer3DModel diffusers.hooks.tensor_parallel kiln:status "
    "torch.distributed.fsdp torch.distributed.tensor.parallel torch._dynamo torch._higher_order_ops.effects"
)
# The card is chosen first, because `toys.DEVICE` is the current one. Pytest's name for a test file cannot be imported.
_START = """
import importlib.util, pickle, sys, torch
from pathlib import Path
rank, name, path, work = sys.argv[1:]
torch.cuda.set_device(int(rank))
from devkit.paths import import_kiln
import_kiln()
from devkit import ranks
spec = importlib.util.spec_from_file_location(name, path)
spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
ranks._main(*pickle.loads(Path(work).read_bytes()))
"""
_LOST = "It hung or died."
# A result, or what went wrong.
Outcome = tuple[Any, str | None]
KINDS = ("ulysses", "ulysses, uneven", "ring", "ring, uneven", "fsdp", "fsdp, nested", "tensor")


def on_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = _PATIENCE_S) -> list[Any]:
    """What each has returned. On a CPU they are forks, which spares importing torch. On cards each has its own."""
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), list[Any]()
        if DEVICE.type == "cpu":
            _import_all()
        try:
            for rank in range(count):
                arguments = rank, count, folder, timeout, work, args
                start = _main if DEVICE.type == "cpu" else _start_afresh
                processes.append(multiprocessing.get_context("fork").Process(target=start, args=arguments))
                processes[-1].start()
            results = _wait_for(processes, folder)
        finally:
            for each in processes:
                each.kill()
                each.join()
    if problems := [f"Rank {rank}: {problem}" for rank, (_, problem) in sorted(results.items()) if problem]:
        raise AssertionError("\n".join(problems))
    return [results[rank][0] for rank in range(count)]


def _wait_for(processes: list[Any], folder: Path) -> dict[int, Outcome]:
    """Until all have ended, or one has raised. Under NCCL the others would wait for that one until their timeout."""
    deadline, results = time.monotonic() + _PATIENCE_S, dict[int, Outcome]()
    while len(results) < len(processes) and not any(problem not in (None, _LOST) for _, problem in results.values()):
        time.sleep(0.02)
        for rank, process in enumerate(processes):
            if (file := folder / str(rank)).exists():
                results[rank] = pickle.loads(file.read_bytes())
            elif not process.is_alive() or time.monotonic() > deadline:
                results[rank] = None, _LOST
    return results


def _start_afresh(rank: int, count: int, folder: Path, timeout: float, work: Any, args: tuple[Any, ...]) -> None:
    """CUDA does not survive a fork. The allocator is torch's default one, as under torchrun."""
    (file := folder / f"work-{rank}").write_bytes(pickle.dumps((rank, count, folder, timeout, work, args)))
    variables = {name: value for name, value in os.environ.items() if name != "PYTORCH_CUDA_ALLOC_CONF"}
    os.chdir(ROOT)
    arguments = str(rank), work.__module__, work.__code__.co_filename, str(file)
    os.execve(sys.executable, [sys.executable, "-c", _START, *arguments], variables)


def _main(rank: int, count: int, folder: Path, timeout: float, work: Callable[..., Any], args: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    backend = "cpu:gloo" if DEVICE.type == "cpu" else "gloo" if is_mock() else "nccl"
    try:
        dist.init_process_group(backend, f"file://{folder / 'meeting'}", timedelta(seconds=timeout), count, rank)
        result = pickle.dumps((work(*args), None))
    except BaseException:
        result = pickle.dumps((None, traceback.format_exc()))
    import_kiln().free_cache()
    (partial := folder / f"result-{rank}").write_bytes(result)
    partial.rename(folder / str(rank))
    # The others may still be receiving from this one. The parent ends all of them, and then removes the folder.
    deadline = time.monotonic() + _PATIENCE_S
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    os._exit(0)


def _import_all() -> None:
    """Before forking, so that the ranks need not."""
    for name in _NEEDED.split():
        pkgutil.resolve_name(name)


def collectives() -> int:
    """How many this rank has issued, in all groups."""
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def device() -> torch.device:
    """This rank's."""
    return DEVICE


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
        with on_any_device():
            model.enable_parallelism(config=diffusers.TensorParallelConfig(tp_degree=size))
    else:
        way = kind.partition(",")[0]
        if way == "ring":
            _allow_flash_attention()
            model.set_attention_backend("_native_flash")
        if uneven and DEVICE.type == "cpu":
            mock.patch("diffusers.hooks.context_parallel._all_gather_anything", _gather_unequal).start()
        with on_any_device():
            config = diffusers.ContextParallelConfig(**{f"{way}_degree": size, f"{way}_anything": uneven})
            model.enable_parallelism(config=config)


@contextmanager
def on_any_device() -> Iterator[None]:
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
    """Ring attention needs a kernel that also gives its log-sum-exp. Those that diffusers knows take no float32."""

    aten = torch.ops.aten

    def attend(query: Any, key: Any, value: Any, *rest: Any, scale: float | None = None) -> tuple[Any, ...]:
        if query.is_cpu:
            result, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
        else:
            result, sums, *_ = aten._scaled_dot_product_efficient_attention(query, key, value, None, True, scale=scale)
        sums = sums[..., : query.size(2)]
        state = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        result = torch.empty_like(query).copy_(result)
        return result, sums.contiguous(), None, None, query.size(2), key.size(2), *state, query.new_empty(0)

    if not _libraries:
        _libraries.append(torch.library.Library("aten", "IMPL"))
        _libraries[0].impl("_scaled_dot_product_flash_attention", attend, DEVICE.type.upper())
