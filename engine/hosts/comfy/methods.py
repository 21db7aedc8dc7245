"""Wraps the methods through which a VAE, a text encoder and a ControlNet run, since the host offers no wrapper there.

They are wrapped on the host's classes and on the subclasses that packs have. An object without a mark passes through.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...runtime import boundary
from . import contract, control_net, marks
from .model import Runners

# Each is given the method, the object and the call's arguments.
Wrappers = Mapping[str, Callable[..., Any]]


def _as_run(name: str | None, method: Callable[..., Any], part: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The host's methods call each other, and only the outermost makes a run."""
    mark, thread = marks.of(part), threading.get_ident()
    if mark is None or (root := marks.root_of(part)) is None or (thread, root) in mark.active:
        return method(part, *args, **kwargs)
    given = next((value for value in (*args, *kwargs.values()) if hasattr(value, "shape")), None)
    resolution = f"{name} {'x'.join(map(str, getattr(given, 'shape', ())[1:]))}" if name else "text"
    runs, is_finished = Runners(mark.setup, mark.display), False
    mark.active.add((thread, root))
    try:
        call = functools.partial(method, part, *args, **kwargs)
        result = runs.step(root, lambda _: (resolution, _device(part, root)), call)
        is_finished = True
        return result
    finally:
        mark.active.remove((thread, root))
        boundary.harmlessly(runs.finish, is_finished)


def _device(part: Any, root: torch.nn.Module) -> torch.device:
    named = getattr(part, "device", None) or getattr(getattr(part, "patcher", None), "load_device", None)
    return torch.device(named or next((weight.device for weight in root.parameters()), "cpu"))


VAE = {name: functools.partial(_as_run, name) for name in ("decode", "encode", "decode_tiled", "encode_tiled")}
CLIP = {name: functools.partial(_as_run, None) for name in ("encode_from_tokens", "encode_from_tokens_scheduled")}
CONTROL_NET = {"pre_run": control_net.pre_run, "cleanup": control_net.cleanup, "copy_to": control_net.copy_to}
_BASES: dict[str, Wrappers] = {"comfy.sd:VAE": VAE, "comfy.sd:CLIP": CLIP, "comfy.controlnet:ControlBase": CONTROL_NET}


def _family(base: Any) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


def _host_classes(names: Mapping[str, Wrappers]) -> list[tuple[type, Wrappers]]:
    bases = ((contract.find(name), wrappers) for name, wrappers in names.items())
    return [(kind, wrappers) for base, wrappers in bases if base for kind in _family(base)]


def _wrapped(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, self, *args, **kwargs)

    # Another pack's `functools.wraps` copies this, so it names the function that is Kiln's.
    vars(wrapped)["kiln"] = wrapped
    return wrapped


def _methods(kind: type, wrappers: Wrappers) -> list[tuple[type, str, Any]]:
    found = ((base, name, vars(base).get(name)) for base in kind.__mro__ for name in wrappers)
    return [(base, name, method) for base, name, method in found if inspect.isfunction(method)]


def wrap(kind: type, wrappers: Wrappers) -> bool:
    """Returns whether the class has any of these methods."""
    for base, name, method in (found := _methods(kind, wrappers)):
        if not hasattr(method, "kiln"):
            setattr(base, name, _wrapped(method, wrappers[name]))
    return bool(found)


def watch(bases: Mapping[str, Wrappers] = _BASES) -> None:
    for kind, wrappers in _host_classes(bases):
        wrap(kind, wrappers)


def unwatch(bases: Mapping[str, Wrappers] = _BASES) -> None:
    """If another pack has wrapped a wrapper since, it has to stay. It then finds no mark."""
    for kind, wrappers in _host_classes(bases):
        for base, name, method in _methods(kind, wrappers):
            if vars(method).get("kiln") is method:
                setattr(base, name, method.__wrapped__)
