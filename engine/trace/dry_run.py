"""Runs a whole model on proxies, and hands each block call to a visitor in place of running it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..callouts.callees import Known
from ..guard.reads import READERS, Read
from ..private import tree_map_only
from ..report.stats import log
from .host import Host
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .refusal import Uncapturable
from .signature import MODULE, Trace
from .tracer import Tracer, type_of

# Is also told whether the sizes are made up. Returns the block's trace, or None to end the run.
Visitor = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], bool], Trace | None]


def dry_run(
    host: Host, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], block_ids: set[int], visit: Visitor
) -> bool:
    """Returns whether it got to the model's end."""
    tracer = Tracer(host, model, args, kwargs, Known(is_ahead=True))
    recorder, proxies = tracer.recorder, tracer.proxies
    guessed = recorder.contents.guessed = set[int]()
    is_stopped = False

    def intercept(block: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_stopped
        with recorder.left():
            is_guess = any(isinstance(each, Tensor) and guessed & {*each.shape} for each in (*args, *kwargs.values()))
            call = _RealCall(proxies, block, args, kwargs)
            if (trace := visit(*call.roots, is_guess)) is None:
                is_stopped = True
                raise Uncapturable("a block cannot be traced")

            def value_of(read: int) -> Any:
                return call.for_the_model(trace.guard.reads, trace.guard.slots[read])

            for read, _ in trace.results.changes:
                # A list that the model has from a global or a default is the real one.
                recorder.watcher.writes.check(value_of(read))
            outputs = list(map(recorder.made_elsewhere, trace.output_types))
            # A patch's settings would go to the real layers, and the trace may be another block's.
            results = dataclasses.replace(trace.results, settings=[])
            returned = results.deliver(value_of, outputs)
            # Views of the outputs were made while the recorder was not looking.
            return tree_map_only(Tensor, lambda tensor: recorder.made_elsewhere(type_of(tensor)), returned)

    proxies.layers.intercepted = dict.fromkeys(block_ids, intercept)
    try:
        tracer.run(describing=False)
        return True
    except Uncapturable as ending:
        # It may be only the model's effects that no graph could have.
        if tracer.has_returned and not is_stopped:
            return True
        log.debug(
            "Kiln could not look to the end of %s: %s", type(model).__name__, (recorder.refusal or ending.reason).text
        )
        return False
    finally:
        tracer.release()


class _RealCall:
    """A block's call as its own trace needs it, and the way back for what the block hands on."""

    def __init__(self, proxies: ProxyFactory, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._proxies = proxies
        # What the model gave, by the id of what has taken its place in `roots`.
        self._given: dict[int, Any] = {}
        self.roots = self._as_real(block), self._as_real(args), self._as_real(kwargs)

    def _as_real(self, value: Any) -> Any:
        """Guards read dicts in C, where a tracked dict looks empty. A patch gets proxies of the block's trace."""
        proxies = self._proxies
        made: Any
        if type(value) in (dict, TrackedDict):
            entries = proxies.all_entries(value) if type(value) is TrackedDict else value.items()
            made = {self._as_real(key): self._as_real(item) for key, item in entries}
        elif type(value) in (tuple, list) and (type(value) is tuple or any(map(callable, value))):
            made = type(value)(map(self._as_real, value))
        elif callable(value) and (index := proxies.origin(value)) is not None:
            made = proxies.reads.values[index]
        else:
            return value
        # The copy of a global takes the block's writes.
        if not proxies.recorder.watcher.writes.is_outside(value):
            self._given[id(made)] = value
        return made

    def for_the_model(self, reads: list[Read], slot: int) -> Any:
        """Never a real object, which the model's code could change."""
        value, is_real = self._read(reads, slot)
        if id(value) in self._given:
            return self._given[id(value)]
        if is_real and self._proxies.origin(value) is None and not isinstance(value, Tensor):
            return self._proxies.proxy(self._proxies.reads.fixed(value))
        return value

    def _read(self, reads: list[Read], slot: int) -> tuple[Any, bool]:
        """No other of the guard's reads is made, since one may compute a cached property before its time."""
        parent, kind, key = reads[slot]
        if parent is None:
            return (key, True) if kind == "fixed" else (self.roots[slot], slot == MODULE)
        holder, is_real = self._read(reads, parent)
        return READERS[kind](holder, key), is_real or callable(holder)
