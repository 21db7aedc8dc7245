"""Finds the blocks of a model by its structure, with no list of names."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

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


def _find(parent: nn.Module, prefix: str, containers: list[nn.Module]) -> Iterator[Block]:
    containers.append(parent)
    for name, child in parent.named_children():
        if _is_container(child):
            yield from _find(child, f"{prefix}{name}.", containers)
        elif _has_weights(child) and (_is_composite(child) or _multiplies(child)):
            yield Block(prefix + name, weakref.ref(child), is_single_layer=not _is_composite(child))


class _Found:
    """It stands for as long as these modules have the same children."""

    def __init__(self, blocks: list[Block], containers: list[nn.Module]) -> None:
        self.blocks, self._containers = blocks, list(map(weakref.ref, containers))
        self._children = self._list_children()

    def _list_children(self) -> list[Any]:
        alive = (reference() for reference in self._containers)
        return [each if each is None else list(map(id, each._modules.values())) for each in alive]

    def stands(self) -> bool:
        return self._list_children() == self._children and all(each.module() is not None for each in self.blocks)


class BlockFinder:
    """Remembers what it has found, until a module is added, removed or replaced."""

    def __init__(self) -> None:
        self._inside: weakref.WeakKeyDictionary[nn.Module, _Found] = weakref.WeakKeyDictionary()
        self._whole: weakref.WeakKeyDictionary[nn.Module, list[Block]] = weakref.WeakKeyDictionary()

    def inside(self, parent: nn.Module) -> list[Block]:
        """The outermost blocks below a module, with paths relative to it."""
        if (found := self._inside.get(parent)) is None or not found.stands():
            containers: list[nn.Module] = []
            found = self._inside[parent] = _Found(list(_find(parent, "", containers)), containers)
        return found.blocks

    def of_model(self, root: nn.Module) -> list[Block]:
        """A module that has no list of blocks is one block itself, and stays one."""
        if root not in self._whole:
            is_one_block = not _is_container(root) and not any(_lists_of_blocks(root))
            self._whole[root] = [Block("", weakref.ref(root), False)] * is_one_block
        return self._whole[root] or self.inside(root)

    def entry_points(self, root: nn.Module) -> list[nn.Module]:
        """The modules through which a host calls a model that has blocks: the root, or a part such as its decoder."""
        parts = {block.path.partition(".")[0] for block in self.of_model(root) if "." in block.path}
        modules = [root, *(module for name, module in root.named_children() if name in parts)]
        return [module for module in modules if type(module).forward is not nn.Module.forward]
