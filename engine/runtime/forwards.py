"""Puts the dispatcher in front of a model's blocks, for the length of one model call."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from ..capture import redirect
from ..capture.blocks import Block
from ..capture.signature import Replacement
from .run_state import RunState

Dispatch = Callable[[nn.Module, str, tuple[Any, ...], dict[str, Any]], Any]


class Forwards:
    """Each block's instance `forward` is Kiln's. Calls that pass it by are caught at the class's `forward`.

    They come from wrappers, which have kept the block's method, and from step caches, which run blocks their own way.
    That is watched in a run's first step, and after that for the blocks that it has happened to.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        # By the id of each block that is watched, while no call of it is in progress.
        self._watched: dict[int, _Forward] = {}
        self.caught: set[str] = set()
        self._has_stepped = False

    @contextmanager
    def step(self, blocks: list[Block], dispatch: Dispatch) -> Iterator[None]:
        with self.serving(blocks, "", dispatch):
            yield
        self._has_stepped = True

    @contextmanager
    def serving(self, blocks: list[Block], prefix: str, dispatch: Dispatch) -> Iterator[None]:
        installed: list[_Forward] = []
        try:
            self._install(blocks, prefix, dispatch, installed)
            functions = {type(ours.module).forward for ours in installed if ours.table is not None}
            with redirect.redirected(functions, self._catch) if functions else nullcontext():
                yield
        finally:
            for ours in installed:
                self._watched.pop(id(ours.module), None)
                # A patch that set its own `forward` in mid-step keeps it.
                if (attributes := ours.module.__dict__).get("forward") is ours:
                    del attributes["forward"]
                    if ours.previous is not None:
                        attributes["forward"] = ours.previous

    @contextmanager
    def catching(self, module: nn.Module, path: str, dispatch: Dispatch) -> Iterator[None]:
        """Around code that has replaced the `forward` of a block."""
        self._watched[id(module)] = _Forward(dispatch, module, path, None, self._watched)
        try:
            yield
        finally:
            self._watched.pop(id(module), None)

    def _install(self, blocks: list[Block], prefix: str, dispatch: Dispatch, installed: list["_Forward"]) -> None:
        single_layers = self._run.backend.serves_single_layers
        for path, reference, is_single_layer in blocks:
            module = reference()
            if module is None or (is_single_layer and not single_layers):
                continue
            if type(previous := module.__dict__.get("forward")) is _Forward:
                continue
            ours = _Forward(dispatch, module, prefix + path, previous, None)
            installed.append(ours)
            module.__dict__["forward"] = ours
            is_due = ours.replacement or ours.path in self.caught or not (self._has_stepped or is_single_layer)
            if is_due and type(type(module).forward) is types.FunctionType:
                ours.table, self._watched[id(module)] = self._watched, ours

    def _catch(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ours = self._watched.get(id(args[0])) if args else None
        if ours is None or type(args[0]).forward is not function:
            return redirect.PASS
        self.caught.add(ours.path)
        return ours.dispatch(args[1:], kwargs)


class _Forward:
    """Stands as a block's `forward`."""

    __slots__ = ("_dispatch", "module", "path", "previous", "replacement", "table")

    def __init__(
        self, dispatch: Dispatch, module: nn.Module, path: str, previous: Any, table: dict[int, "_Forward"] | None
    ) -> None:
        self._dispatch, self.module, self.path, self.previous, self.table = dispatch, module, path, previous, table
        is_own = previous is None or previous == types.MethodType(type(module).forward, module)
        self.replacement = () if is_own else (Replacement(previous),)

    @redirect.hidden_from_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(self.replacement + args, kwargs)

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.table is None or self.table.pop(id(self.module), None) is None:
            return self._dispatch(self.module, self.path, args, kwargs)
        try:
            return self._dispatch(self.module, self.path, args, kwargs)
        finally:
            self.table[id(self.module)] = self

    @property
    def __wrapped__(self) -> Any:
        """For hosts that inspect a block's signature."""
        return self.previous or types.MethodType(type(self.module).forward, self.module)
