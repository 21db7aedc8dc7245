"""Gives a model's calls an APPLY_MODEL wrapper from its patcher's `pre_run` to its `cleanup`, whatever samples it.

The host takes wrappers only from a guider's first patcher. So for that time `apply_model` is wrapped on the instance.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP

from .boards import boards

KEY = "kiln"
# Of `transformer_options`, among the arguments.
_PLACE = 5


class _ApplyModel:
    def __init__(self, patcher: Any, wrapper: Callable[..., Any] | None, finish: Callable[[bool], None]) -> None:
        self.patcher, self.finish, self.covered = patcher, finish, vars(patcher.model).get("apply_model")
        self.wrappers: list[Callable[..., Any]] | None = [wrapper] if wrapper else []
        # A pack may sample while it handles an error.
        self.earlier_error = id(sys.exc_info()[1])
        functools.update_wrapper(self, type(patcher.model).apply_model, updated=())

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        apply_model = self.covered or functools.partial(type(model).apply_model, model)
        if self.wrappers is None:
            return apply_model(*args, **kwargs)
        options = args[_PLACE] if len(args) > _PLACE else kwargs.setdefault("transformer_options", {})
        # In place, because the caller may read what the model writes there.
        kinds = options.get("wrappers", {})
        ours = kinds.get(WrappersMP.APPLY_MODEL, {}) | {KEY: self.wrappers}
        options["wrappers"] = kinds | {WrappersMP.APPLY_MODEL: ours}
        try:
            return apply_model(*args, **kwargs)
        finally:
            options["wrappers"] = kinds

    def end(self, is_finished: bool) -> None:
        """If another pack has wrapped this since, it has to stay. It then passes calls on."""
        if self.wrappers is None:
            return
        self.wrappers, model = None, self.patcher.model
        if _on(model) is self:
            del model.apply_model
            if self.covered is not None:
                vars(model)["apply_model"] = self.covered
        self.finish(is_finished)


def _on(model: Any) -> _ApplyModel | None:
    found = getattr(getattr(model, "apply_model", None), "__func__", None)
    return found if isinstance(found, _ApplyModel) else None


def has_begun(model: Any) -> bool:
    return bool((found := _on(model)) and found.wrappers is not None)


def begin(patcher: Any, wrapper: Callable[..., Any] | None, finish: Callable[[bool], None] = lambda _: None) -> None:
    """With no wrapper, the model is kept from that of the guider's first. `finish` is told whether no error came."""
    calls = _ApplyModel(patcher, wrapper, finish)
    # Packs are handed this, and take the model from its `__self__`.
    vars(patcher.model)["apply_model"] = types.MethodType(calls, patcher.model)
    reference = weakref.ref(calls)

    def end_at_last() -> None:
        if left := reference():
            left.end(True)

    # For a sampler that never cleans up.
    boards.at_end(end_at_last)


def end(model: Any) -> None:
    if calls := _on(model):
        calls.end(id(error := sys.exc_info()[1]) == calls.earlier_error or error is None)


def cleanup(patcher: Any) -> None:
    if (calls := _on(patcher.model)) and calls.patcher is patcher:
        end(patcher.model)
