"""Stand-ins for tensor subclasses that hold their data themselves, as quantised weights often do.

A fake tensor cannot take such a class. So the code gets a meta tensor that can, and each torch function gets the fake
that this stands for. The class's own methods and `__torch_function__` are traced like any other code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..guard.plain import is_leaf
from ..ir import fakes
from ..ir.fakes import holds_its_data
from ..private import (
    DisableTorchDispatch,
    DisableTorchFunction,
    FakeTensor,
    is_torch_function_enabled,
    make_subclass,
    tree_leaves,
    tree_map,
)

_DEFAULT = torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


def raw_data(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a plain tensor."""
    return make_subclass(torch.Tensor, tensor)


class Packed:
    def __init__(self) -> None:
        # By their storage, which `as_subclass` keeps: the fake, and the meta tensor that keeps this id taken.
        self._fakes: dict[int, tuple[FakeTensor, torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._fakes)

    def stand_in(self, fake: Any, kind: type = torch.Tensor) -> Any:
        if type(fake) is not FakeTensor:
            return fake
        with DisableTorchDispatch(), DisableTorchFunction():
            meta = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
            self._fakes[fakes.storage_id(meta)] = fake, meta
            return meta if kind is torch.Tensor else make_subclass(kind, meta)

    def fake(self, value: Any) -> Any:
        """Anything but a stand-in stays as it is."""
        if type(value) is FakeTensor or not issubclass(type(value), torch.Tensor) or not holds_its_data(value):
            return value
        return self._fakes.get(fakes.storage_id(value), (value,))[0]

    def on_fakes(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        is_flat = not any(type(value) in (list, tuple) for value in (*args, *kwargs.values()))
        if is_flat:
            return tuple(map(self.fake, args)), {name: self.fake(value) for name, value in kwargs.items()}
        return tree_map(self.fake, (args, kwargs), is_leaf=is_leaf)  # type: ignore[no-any-return]

    def call(self, func: Any, types: Any, args: Any, kwargs: Any, run: Callable[..., Any], mode: Any) -> Any:
        """Torch's protocol for a function's call, with `run` for the function itself on fakes."""
        given = [leaf for leaf in _leaves(args, kwargs) if self.fake(leaf) is not leaf]
        if not given:
            return run(func, args, kwargs)
        kinds = [type(leaf) for leaf in given if type(leaf) in types and type(leaf) is not torch.Tensor]
        handler = kinds[0].__torch_function__ if kinds else None  # type: ignore[attr-defined]
        if handler is not None and getattr(handler, "__func__", None) is not _DEFAULT:
            with mode:
                return handler(func, tuple(kind for kind in types if kind is not FakeTensor), args, kwargs)
        result = run(func, *self.on_fakes(args, kwargs))
        # Without that, a class's own handler has made this call, and goes on to give the result its class.
        if is_torch_function_enabled() and not kinds:
            return result
        return tree_map(lambda each: self.stand_in(each, kinds[0] if handler else torch.Tensor), result)

    def let_take_classes(self, fake: FakeTensor) -> None:
        vars(fake)["as_subclass"] = functools.partial(self.stand_in, fake)


def _leaves(args: Any, kwargs: Any) -> list[Any]:
    return tree_leaves((args, kwargs), is_leaf=is_leaf)
