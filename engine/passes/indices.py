"""Which integers an operator accepts, where compiled code would abort, wrap around or say nothing."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..ir import execute

# These take a tensor, a dimension and the indices.
_ALONG = "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce index_fill".split()
_LISTS = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
_DIVISIONS = ("floor_divide", "remainder", "fmod", "div", "divide")
_INDEX_NAMES = {"index", "indices", "target", "repeats", "sorter"}
_MASKS = (torch.bool, torch.uint8)


class Limit(NamedTuple):
    """An argument, or an item of it, has to lie from `low` to `high`. A divisor has neither, and may not be zero."""

    argument: int
    item: int | None = None
    low: Any = None
    high: Any = None

    def of(self, args: Any) -> Any:
        return args[self.argument] if self.item is None else args[self.argument][self.item]


def family(name: str) -> str:
    """The same for all of an operator's overloads, in place or not. Empty for one that is not torch's own."""
    namespace, packet, _ = name.split(".")
    return packet.removesuffix("_") if namespace == "aten" else ""


@functools.cache
def may_reject(name: str) -> bool:
    """Whether the operator can fail on some values of an integer tensor."""
    if family(name) in ("div", "divide"):
        return name.endswith("_mode")
    if family(name) in (*_DIVISIONS, "one_hot", "_assert_async"):
        return True
    # Not those that only give indices, through an `out` argument.
    declared = execute.operator(name)._schema.arguments
    given = (each for each in declared if "Tensor" in str(each.type) and not each.alias_info)
    return bool(family(name)) and any(each.name in _INDEX_NAMES for each in given)


def is_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def limits(name: str, args: list[Any]) -> list[Limit] | None:
    """For an operator that `may_reject`. None if only running it can tell."""
    kind, source = family(name), args[0]
    if kind in _DIVISIONS:
        is_whole = is_integer(args[1]) and (is_integer(source) or isinstance(source, int))
        return [Limit(1)] if is_whole else []
    if kind in _LISTS:
        return list(_listed(source, args[1]))
    if kind in _ALONG:
        argument, size = 2, size_along(source, args[1])
    elif kind == "take_along_dim":
        argument, size = 1, size_along(source, args[2] if len(args) > 2 else None)
    elif kind in ("embedding", "take", "put"):
        argument, size = 1, size_along(source, 0 if kind == "embedding" else None)
    elif kind == "one_hot":
        argument, size = 0, args[1]
    else:
        return None
    return [Limit(argument, None, -size if kind in ("take", "put", "index_fill") else 0, size - 1)]


def size_along(tensor: torch.Tensor, dim: int | None) -> Any:
    return tensor.numel() if dim is None or not tensor.dim() else tensor.shape[dim]


def _listed(source: torch.Tensor, indices: list[Any]) -> Iterator[Limit]:
    dim = 0
    for item, index in enumerate(indices):
        is_mask = index is not None and index.dtype in _MASKS
        if index is not None and not is_mask:
            yield Limit(1, item, -source.shape[dim], source.shape[dim] - 1)
        dim += index.dim() if is_mask else 1
