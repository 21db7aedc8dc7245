"""Puts the dispatcher in front of a model's blocks, for the length of one model call."""

import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from ..backends.base import Backend
from ..callouts import redirect
from ..trace.blocks import Block
from ..trace.signature import Replacement

Dispatch = Callable[[nn.Module, str, tuple[Any, ...], dict[str, Any]], Any]


class Forwards:
    """Each block's instance `forward` is Kiln's. Calls that pass it by are caught at the class's `forward`.

    They come from wrappers, which have kept the block's method, and from step caches, which run blocks their own way.
    That is watched in a run's first step, and after that for the blocks that it has happened to.
    """

    def __init__(self) -> None:
        # By the id of each block that is watched, while no call of it is in progress.
        self._watched: dict[int, _Forward] = {}
        self.caught: set[str] = set()
        self._has_stepped = False

    @contextmanager
    def step(self, blocks: list[Block], dispatch: Dispatch, backend: Backend) -> Iterator[None]:
        with self.serving(blocks, "", dispatch, backend):
            yield
        self._has_stepped = True

    @contextmanager
    def serving(self, blocks: list[Block], prefix: str, dispatch: Dispatch, backend: Backend) -> Iterator[None]:
        installed: list[_Forward] = []
        try:
            wanted = (block for block in blocks if backend.serves_single_layers or not block.is_single_layer)
            self._install(wanted, prefix, dispatch, installed)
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

    def _install(self, blocks: Iterable[Block], prefix: str, dispatch: Dispatch, installed: list["_Forward"]) -> None:
        for path, reference, is_single_layer in blocks:
            if (module := reference()) is None or type(previous := module.__dict__.get("forward")) is _Forward:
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
        if self.table is None:
            return self._dispatch(self.module, self.path, self.replacement + args, kwargs)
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


class RootForward:
    """Stands as the model's `forward` for a step, but not during its own calls. A pack may wrap it, or keep it."""

    def __init__(self, root: nn.Module, serve: Callable[..., Any]) -> None:
        self.__wrapped__ = types.MethodType(type(root).forward, root)
        self._root, self._thread, self._beneath = root, threading.get_ident(), vars(root).get("forward")
        self._serve: Callable[..., Any] | None = serve
        self._is_busy = False

    def __enter__(self) -> None:
        vars(self._root)["forward"] = self

    def __exit__(self, *raised: object) -> None:
        self._serve = None
        self._lift()

    def _lift(self) -> bool:
        if is_on_top := (attributes := vars(self._root)).get("forward") is self:
            del attributes["forward"]
            if self._beneath is not None:
                attributes["forward"] = self._beneath
        return is_on_top

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._serve is None or self._is_busy or threading.get_ident() != self._thread:
            return self.__wrapped__(*args, **kwargs)
        self._is_busy, was_on_top = True, self._lift()
        try:
            return self._serve(args, kwargs, not was_on_top)
        finally:
            self._is_busy = False
            if was_on_top and vars(self._root).get("forward") is self._beneath:
                self.__enter__()
