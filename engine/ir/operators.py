"""Which operators a graph may repeat, which a worker can have, and what it has to import for them."""

import functools
import importlib.metadata
import re
import sys
from importlib.machinery import PathFinder
from typing import Any

import torch

from .program import CALL_OUT, Program

_TORCHS = frozenset("aten prim prims quantized _quantized mkldnn onednn mkl inductor sparse".split())
_COLLECTIVE = re.compile(r"c10d|_dtensor|symm_mem|fsdp|nccl")
# Their operators compute within one process.
_LOCAL = _TORCHS | {
    "profiler",
    "comfy_kitchen",
    "bitsandbytes",
    "torchao",
    "torchvision",
    "sageattention",
    "flash_attn",
}


def may_communicate(operator: Any) -> bool:
    """Whether it might reach other processes, if there are any."""
    return operator.namespace not in _LOCAL


def is_torchs_collective(operator: Any) -> bool:
    return bool(_COLLECTIVE.search(operator.namespace))


def is_wait(operator: Any) -> bool:
    return is_torchs_collective(operator) and operator.__name__.startswith("wait_tensor")


def is_collective(operator: Any) -> bool:
    """With other ranks: one that may reach them, and does nothing here but give new tensors."""
    schema = operator._schema
    gives_tensors = bool(schema.returns) and all(
        "Tensor" in str(each.type) and not each.alias_info for each in schema.returns
    )
    is_local = is_wait(operator) or operator.__name__.startswith("_wrap_tensor") or not may_communicate(operator)
    return gives_tensors and not (is_local or schema.is_mutable or operator.namespace == "c10d")


def has_effects(operator: Any, named: dict[str, Any]) -> bool:
    """Beyond its results and the writes that it declares. A check would repeat those, and a compiler drop them."""
    if operator.namespace == "aten":
        has_statistics = any(named.get(name) is not None for name in ("running_mean", "running_var", "running_min"))
        updates = named.get("training", named.get("use_input_stats", "_no_" not in operator.__name__))
        return bool(has_statistics and updates) or operator.overloadpacket is torch.ops.aten._print
    from ..private import get_effect

    gives_nothing = not (operator._schema.returns or operator._schema.is_mutable)
    return bool(gives_nothing or get_effect(operator))


@functools.cache
def _module(name: str) -> str | None:
    """The module that registers a custom operator, if it can be imported by name. A node pack cannot."""
    from ..private import OPDEFS

    namespace, packet, _ = name.split(".")
    definition = OPDEFS.get(f"{namespace}::{packet}")
    module = str(definition._init_fn.__module__) if definition else namespace
    package = sys.modules.get(top := module.partition(".")[0])
    found = PathFinder.find_spec(top) if package and top.isidentifier() and top != "__main__" else None
    return module if found and found.origin == getattr(package, "__file__", None) else None


def is_portable(name: str) -> bool:
    return name.partition(".")[0] in _TORCHS or _module(name) is not None


@functools.cache
def release_of(module: str) -> str | None:
    try:
        return importlib.metadata.version(module.partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return None


def releases_for(program: Program) -> list[str | None]:
    """Of the packages whose operators it calls. A graph may have spelled those out, as they were in another."""
    return list(map(release_of, modules_for(program)))


def modules_for(program: Program) -> list[str]:
    names = {name for name, *_ in program.ops if name != CALL_OUT and name.partition(".")[0] not in _TORCHS}
    return sorted(set(filter(None, map(_module, names))))
