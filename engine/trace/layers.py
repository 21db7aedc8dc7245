"""What a trace finds on a torch module, beyond any object's attributes: its tables, hooks, onloads and settings."""

import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ..callouts.candidates import stack
from ..errors import Code
from ..guard.libraries import is_foreign
from ..guard.plain import is_leaf, is_plain
from ..guard.reads import LayerKey
from ..private import tree_map_only
from .bytecode import scan

HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# For an attribute that is looked up as on any other object.
ORDINARY = object()
_TABLES = ("_parameters", "_modules", "_buffers")
_TORCHS_MODULE = "torch.nn.modules.module"


class Layers:
    """A layer is named by its read."""

    def __init__(self, proxies: Any) -> None:
        """`proxies` is the factory that this is a part of."""
        self._proxies, self._reads, self._recorder = proxies, proxies.reads, proxies.recorder
        # Calls to run in place of some modules, by the id of the real module.
        self.intercepted: dict[int, Callable[..., Any]] = {}
        # By layer and name: what patches have set, and what the host has onloaded for the length of the layer's call.
        self.settings: dict[tuple[int, str], Any] = {}
        self._onloaded: dict[tuple[int, str], Any] = {}
        # What a model sets on itself in a dry run, which goes nowhere.
        self._scratch: dict[tuple[int, str], Any] = {}
        # What the block has set in place of a plain value, and has yet to put back.
        self._changed: dict[tuple[int, str], Any] = {}
        # The layers whose `__dict__` it has, which would not show that.
        self._opened: set[int] = set()
        self._keys: dict[int, LayerKey] = {}

    def key(self, proxy: Any) -> LayerKey | None:
        """For a layer that is used as a dict's key. The trace then serves that very layer alone."""
        if (index := self._proxies.origin(proxy)) is None:
            return None
        if index not in self._keys:
            kind = type(real := self._reads.values[index])
            is_ordinary = kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
            if not (issubclass(kind, torch.nn.Module) and is_ordinary):
                return None
            self._keys[index] = key = LayerKey(real)
            self._proxies.plain(self._reads.read(index, "test", key.stands_for))
        return self._keys[index]

    def check_restored(self) -> None:
        """Before anything that meets the real layers: the block's return, a call-out or a cast."""
        for index, name in self._changed:
            self._proxies.refuse(f"it keeps state between calls in {self._reads.types[index].__name__}.{name}")

    def pending_names(self) -> set[str]:
        """Of the settings that the real layers do not have."""
        return {name for _, name in (*self.settings, *self._changed)}

    def attribute(self, index: int, name: str) -> Any:
        reads, real = self._reads, self._reads.values[index]
        own = vars(real)
        for overlay in (self.settings, self._onloaded, self._scratch, self._changed):
            if (index, name) in overlay:
                return overlay[index, name]
        if name == "__dict__":
            self._opened.add(index)
            if any(holder == index for holder, _ in (*self.settings, *self._changed)):
                self._proxies.refuse(f"it keeps state between calls in {reads.path(index)}")
        if name == "_compiled_call_impl":
            return None
        if name == "_call_impl" and self._is_torchs(real, name):
            return self._call(index)
        if name == "forward" and name in own and (forward := self._with_onload(index)):
            return forward
        table = next((table for table in _TABLES if name in own[table]), None)
        if table and name not in own and not hasattr(type(real), name) and self._is_torchs(real, "__getattr__"):
            reads.read(reads.fixed(type(real)), "attr", name)
            reads.read(reads.read(index, "attr", "__dict__"), "key", name)
            return self._proxies.entry(reads.read(index, "attr", table), name)
        return ORDINARY

    def takes_setting(self, index: int, name: str, value: Any) -> bool:
        """Patches put their settings on a layer at each call. That is no state, unless the old one has been read."""
        if self.intercepted:
            self._scratch[index, name] = value
            return True
        real, source = self._reads.values[index], self._proxies.origin(value)
        if not (is_plain(value) or (source is not None and not self._proxies.from_call(source))):
            return False
        if isinstance(value, torch.nn.Parameter | torch.nn.Module) or any(name in vars(real)[each] for each in _TABLES):
            return False
        if hasattr(type(real), name):
            return False
        if self._reads.has_read(index, "attr", name):
            return self._changes_for_a_while(index, name, value)
        if is_taken := self._recorder.is_in_patch() and self._is_torchs(real, "__setattr__"):
            self.settings[index, name] = value
        return is_taken

    def _changes_for_a_while(self, index: int, name: str, value: Any) -> bool:
        """As a layer does that saves its padding, runs with another, and puts it back."""
        real, old = self._reads.values[index], self._reads.values[self._reads.read(index, "attr", name)]
        if not (is_plain(value) and is_plain(old) and name in vars(real) and self._is_torchs(real, "__setattr__")):
            return False
        # Code that can be called out to is, since only here can the refusal be put down to it.
        is_patch = self._recorder.watcher.candidates.around(stack(), Code.UNTRACEABLE)
        if is_patch or index in self._opened or (index, name) in self._onloaded:
            return False
        was_kept = (index, name) not in self._changed
        self._changed[index, name] = value
        if value is old and (was_kept or _is_clean_up()):
            del self._changed[index, name]
        return True

    def _is_torchs(self, module: torch.nn.Module, method: str) -> bool:
        member = self._proxies.class_member(type(module), method)
        return type(member) is types.FunctionType and member.__globals__["__name__"] == _TORCHS_MODULE

    def _call(self, index: int) -> Any:
        reads, real, proxy = self._reads, self._reads.values[index], self._proxies.proxy(index)
        if self.intercepted:
            # In a dry run Kiln's own `forward` is on the blocks and their containers, and hooks are passed over.
            return functools.partial(self.intercepted.get(id(real), type(real).forward), proxy)
        has_hooks = False
        for name in HOOKS:
            hooks = reads.read(index, "attr", name)
            if not reads.values[hooks]:
                reads.expect(hooks, OrderedDict())
            elif not self._ask(hooks, self._recorder.host.are_idle):
                has_hooks = True
        if has_hooks:
            return types.MethodType(self._proxies.class_member(type(real), "_call_impl"), proxy)
        return proxy.forward

    def _ask(self, index: int, question: Callable[[Any], Any]) -> Any:
        """The guard asks again at each call."""
        with self._recorder.paused():
            return self._proxies.plain(self._reads.read(index, "test", question))

    def _with_onload(self, index: int) -> Any:
        """A layer's own `forward`, if the one that has replaced it only fetches its weights."""
        proxies, onload = self._proxies, self._ask(index, self._recorder.host.onload)
        if onload is None or not (record_cast := proxies.record_cast):
            return None

        def forward(*args: Any, **kwargs: Any) -> Any:
            weights = record_cast(proxies.proxy(index), {"names": onload.names})
            onloaded = {
                (index, name): value for name, value in (*zip(onload.names, weights, strict=True), *onload.settings)
            }
            if onload.device is not None:
                args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(onload.device), (args, kwargs), is_leaf)
            self._onloaded |= onloaded
            try:
                own = proxies.class_member(type(self._reads.values[index]), "forward")
                return own(proxies.proxy(index), *args, **kwargs)
            finally:
                for key in onloaded:
                    self._onloaded.pop(key, None)

        return forward


def _is_clean_up() -> bool:
    """Whether the line at hand also runs after an error. Kiln goes on after a check that runs out of memory."""
    frame = next((each for each in stack() if is_foreign(each.f_globals.get("__name__"))), None)
    line = frame and scan(frame.f_code).get(frame.f_lineno)
    return bool(frame and line and (line.is_handler or frame.f_code.co_name == "__exit__"))
