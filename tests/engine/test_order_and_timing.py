"""What a comparison of results cannot show: the order of a dict's keys, and values that are computed too early."""

import collections
import copy
import functools
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, last_reason, noise, seeded
from kiln.engine.runtime import compare

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


def both(model):
    model = seeded(model)
    return copy.deepcopy(model), kiln.compile_module(model, options={"sizes": "per-resolution"})


def called_out(x):
    return x * x.abs().max().item()


class Touches(Residual):
    def forward(self, x, table, patch):
        table["a"] = table.pop("a")
        table["new"], table["newer"] = 4.0, 5.0
        del table["new"]
        table["new"] = 6.0
        return super().forward(patch(x) if patch else x) * next(iter(table.copy().values()))


@pytest.mark.parametrize(("kind", "patch"), [(dict, None), (collections.OrderedDict, called_out)])
def test_a_key_that_is_put_back_goes_to_the_end(kind, patch):
    (plain, model), x = both(Stack(Touches(), Touches())), noise(4, 64)
    with counted() as rise:
        for second in (1.0, 2.0):
            ours, theirs = (kind(a=1.0, b=second, c=3.0) for _ in range(2))
            assert relative_error(model(x, ours, patch), plain(x, theirs, patch)) < 1e-5
            assert list(ours.items()) == list(theirs.items())
    assert rise["graph_calls"] == 4


def test_a_call_out_that_moves_a_key_of_the_blocks_own_dict_is_followed():
    def touch(x, table):
        if x.sum().item() > 0:
            table["a"] = table.pop("a")

    class Asking(Residual):
        def forward(self, x, patch):
            patch(x, table := {"a": 1.0, "b": 2.0})
            return x * next(iter(table.values()))

    (plain, model), x = both(Stack(Asking(), Asking())), noise(4, 64).abs()
    with counted() as rise:
        for each in (-x, x):
            assert relative_error(model(each, touch), plain(each, touch)) < 1e-5
    assert rise["graph_calls"] == 4


def test_a_dict_with_its_own_way_to_remove_is_left_to_the_host():
    class Tallying(dict):
        removed = 0

        def __delitem__(self, key):
            self.removed += 1
            super().__delitem__(key)

    class Removes(Residual):
        def forward(self, x, table):
            del table[next(iter(table))]
            return super().forward(x)

    _, model = both(Stack(Removes(), Removes()))
    with counted():
        model(noise(4, 64), table := Tallying(a=1, b=2))
    assert table.removed == 2 and "Tallying" in last_reason()


class Fields(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Mirror(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Holder:
    def __init__(self, **entries):
        vars(self).update(entries)

    def __setitem__(self, key, value):
        self.__dict__[key] = value


class Deferred:
    def __init__(self, **entries):
        self.entries = entries

    def __setitem__(self, key, value):
        self.entries[key] = value

    @functools.cached_property
    def gain(self):
        return self.entries["gain"]


@pytest.mark.parametrize("kind", [Fields, Mirror, Holder, Deferred])
def test_an_attribute_follows_the_entry_that_the_block_has_set(kind):
    class Sets(Residual):
        def forward(self, x, options):
            options["gain"] = 2.0
            return super().forward(x) * options.gain

    (plain, model), x = both(Stack(Sets(), Sets())), noise(4, 64)
    with counted():
        for old in (2.0, 3.0):
            assert relative_error(model(x, kind(gain=old)), plain(x, kind(gain=old))) < 1e-5
    assert "that it has changed" in last_reason()


def cached_gain():
    """A hook that sets the gain, and a function that keeps the first that it sees."""
    state = {"gain": 1.0}

    def hook(*_):
        state["gain"] += 1

    return hook, functools.cache(lambda: state["gain"]), state


def test_looking_ahead_fills_no_cache():
    hook, gain, _ = cached_gain()

    class Scales(Stack):
        def forward(self, x):
            return super().forward(x) * gain()

    (plain, model), x = both(Scales(Residual(), Residual())), noise(4, 64)
    model.blocks[1].register_forward_hook(hook)
    with counted() as rise:
        result = model(x)
        assert gain() == 2 and relative_error(result, plain(x)) < 1e-5
    assert rise["graph_calls"] == 2


def test_a_guard_fills_no_cache_before_a_call_out():
    hook, gain, state = cached_gain()

    class Scales(Residual):
        def forward(self, x):
            return super().forward(x) * gain()

    (_, model), x = both(Stack(Scales())), noise(4, 64)
    model.blocks[0].layer.register_forward_hook(hook)
    with counted() as rise:
        for _ in range(2):
            gain.cache_clear()
            model(x)
            assert gain() == state["gain"]
    assert rise["graph_calls"] == 2


def test_a_block_that_clears_a_cache_does_so_at_each_call(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")
    _, gain, state = cached_gain()

    class Clears(Residual):
        def forward(self, x):
            gain.cache_clear()
            return super().forward(x)

    (_, model), x = both(Stack(Clears())), noise(4, 64)
    with counted():
        for _ in range(2):
            state["gain"] = gain() + 1
            model(x)
            assert gain() == state["gain"]
    assert "cache_clear" in last_reason()


def test_a_guard_computes_no_cached_property_before_a_call_out():
    class Lazy(Residual):
        gain = 1.0

        @functools.cached_property
        def first_gain(self):
            return self.gain

        def forward(self, x, patch):
            patch(self, x)
            return super().forward(x) * self.first_gain

    def measure(block, x):
        block.gain = x.abs().max().item()

    (plain, model), x = both(Stack(Lazy(), Lazy())), noise(4, 64)
    for _ in range(2):
        with counted() as rise:
            assert relative_error(model(x, measure), plain(x, measure)) < 1e-5
    assert rise["graph_calls"] == 2


class Nests(Residual):
    def __init__(self):
        super().__init__()
        self.stack, self.names, self.state = [], set(), types.SimpleNamespace(depth=0)

    def forward(self, x, stack):
        stack.append(1)
        self.stack.append(1)
        self.names.add(name := len(self.names))
        self.state.depth += 1
        x = super().forward(x) * (len(stack) + len(self.stack) + len(self.names) + self.state.depth)
        self.state.depth -= 1
        self.names.remove(name)
        self.stack.pop()
        stack.pop()
        return x


@pytest.mark.parametrize("calls_before", [0, 5], ids=["verification", "audit"])
def test_a_check_that_runs_out_of_memory_leaves_no_item_behind(calls_before, monkeypatch):
    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, *call):
            raise torch.OutOfMemoryError("out of memory")

    def failing_once(*call):
        monkeypatch.setattr(compare, "call_block", call_block)
        with Full():
            return call_block(*call)

    (plain, model), x, stack, call_block = both(Stack(Nests(), Nests())), noise(4, 64), [], compare.call_block
    with counted() as rise:
        for _ in range(calls_before):
            model(x, stack)
        monkeypatch.setattr(compare, "call_block", failing_once)
        while compare.call_block is failing_once and (calls_before := calls_before + 1) < 50:
            assert relative_error(model(x, stack), plain(x, [])) < 1e-5
    assert compare.call_block is call_block and rise["graph_calls"] and not stack
