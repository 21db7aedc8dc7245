"""Finds the blocks of a model by its structure, with no list of names."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn


class Block(NamedTuple):
    """References are weak, so that the list of a model's blocks never keeps it alive."""

    path: str
    module: "weakref.ref[nn.Module]"
    # A single linear or convolution layer, which a back end may leave to the host.
    is_single_layer: bool


def _layers(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if _has_weights(child)]


def _has_weights(module: nn.Module) -> bool:
    return any(part._parameters or "weight" in vars(part) for part in module.modules())


def _is_composite(module: nn.Module) -> bool:
    # A layer with adapters attached, such as PEFT's, is still one layer.
    return bool(_layers(module)) and not hasattr(module, "weight")


def _lists_of_blocks(module: nn.Module) -> Iterator[list[nn.Module]]:
    for part in module.modules():
        if isinstance(part, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            yield [child for child in part.children() if _is_composite(child)]


def _is_container(module: nn.Module) -> bool:
    """Whether to look for blocks inside: compiling a repeated block once serves all its repeats."""
    if type(module).forward is nn.Module.forward:
        return True
    if isinstance(module, nn.Sequential) and any(map(_is_composite, module)):
        return True
    return any(max(Counter(map(type, blocks)).values(), default=0) > 1 for blocks in _lists_of_blocks(module))


def _multiplies(layer: nn.Module) -> bool:
    weight = getattr(layer, "weight", None)
    return getattr(weight, "ndim", 0) > 1 and not isinstance(layer, nn.Embedding)


def _find(parent: nn.Module, prefix: str) -> Iterator[Block]:
    for name, child in parent.named_children():
        if not _has_weights(child):
            continue
        if _is_container(child):
            yield from _find(child, f"{prefix}{name}.")
        elif _is_composite(child) or _multiplies(child):
            yield Block(prefix + name, weakref.ref(child), is_single_layer=not _is_composite(child))


class BlockFinder:
    """Remembers what it has found, for as long as each module lives."""

    def __init__(self) -> None:
        self._found: weakref.WeakKeyDictionary[nn.Module, list[Block]] = weakref.WeakKeyDictionary()
        self._is_one_block: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    def inside(self, parent: nn.Module) -> list[Block]:
        """The outermost blocks below a module, with paths relative to it."""
        blocks = self._found.get(parent)
        if blocks is None or any(block.module() is None for block in blocks):
            blocks = self._found[parent] = list(_find(parent, ""))
        return blocks

    def of_model(self, root: nn.Module) -> list[Block]:
        """A module that has no list of blocks is one block itself."""
        if root not in self._is_one_block:
            self._is_one_block[root] = not _is_container(root) and not any(_lists_of_blocks(root))
        return [Block("", weakref.ref(root), False)] if self._is_one_block[root] else self.inside(root)

    def entry_points(self, root: nn.Module) -> list[nn.Module]:
        """The modules through which a host calls a model that has blocks: the root, or a part such as its decoder."""
        parts = {block.path.partition(".")[0] for block in self.of_model(root) if "." in block.path}
        modules = [root, *(module for name, module in root.named_children() if name in parts)]
        return [module for module in modules if type(module).forward is not nn.Module.forward]

    def refresh(self, root: nn.Module) -> None:
        """Patches can replace or wrap modules between runs. A stale list costs speed, never the result."""
        if any(_lookup(root, block.path) is not block.module() for block in self._found.get(root, ())):
            del self._found[root]


def _lookup(module: nn.Module | None, path: str) -> nn.Module | None:
    for name in path.split("."):
        module = module._modules.get(name) if module is not None else None
    return module
