"""Runs a whole model on proxies, and hands each block call to a visitor in place of running it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..callouts.callees import Known
from ..private import tree_map_only
from ..report.stats import log
from .host import Host
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .refusal import Uncapturable
from .signature import Trace
from .tracer import Tracer, type_of

# Is also told whether the sizes are made up. Returns the block's trace and its guard's values, or None to end the run.
Visitor = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], bool], tuple[Trace, list[Any]] | None]


def dry_run(
    host: Host, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], block_ids: set[int], visit: Visitor
) -> bool:
    """Returns whether it got to the model's end."""
    tracer = Tracer(host, model, args, kwargs, Known())
    recorder, proxies = tracer.recorder, tracer.proxies
    guessed = recorder.contents.guessed = set[int]()
    is_stopped = False

    def intercept(block: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_stopped
        index = proxies.origin(block)
        assert index is not None
        with recorder.left():
            is_guess = any(isinstance(each, Tensor) and guessed & {*each.shape} for each in (*args, *kwargs.values()))
            visited = visit(tracer.reads.values[index], _as_real(args, proxies), _as_real(kwargs, proxies), is_guess)
            if visited is None:
                is_stopped = True
                raise Uncapturable("a block cannot be traced")
            trace, values = visited
            for read, _ in trace.results.changes:
                # A list that the model has from a global or a default is the real one.
                recorder.watcher.writes.check(values[trace.guard.slots[read]])
            outputs = list(map(recorder.made_elsewhere, trace.output_types))
            # A patch's settings would go to the real layers, and the trace may be another block's.
            results = dataclasses.replace(trace.results, settings=[])
            returned = results.deliver(lambda read: values[trace.guard.slots[read]], outputs)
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


def _as_real(value: Any, proxies: ProxyFactory) -> Any:
    """Guards read dicts in C, which a tracked dict would look empty to. A patch gets proxies of the block's trace."""
    if type(value) in (dict, TrackedDict):
        entries = proxies.all_entries(value) if type(value) is TrackedDict else value.items()
        return {_as_real(key, proxies): _as_real(item, proxies) for key, item in entries}
    if type(value) in (tuple, list) and (type(value) is tuple or any(map(callable, value))):
        return type(value)(_as_real(item, proxies) for item in value)
    index = proxies.origin(value) if callable(value) else None
    return value if index is None else proxies.reads.values[index]
