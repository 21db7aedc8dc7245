"""Blocks that keep a table with their layers for keys, or change a layer's setting and put it back."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, last_reason, noise, seeded

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]

POWERS = {}


def both(kind):
    model = seeded(Stack(kind(), kind()))
    return copy.deepcopy(model), kiln.compile_module(model, options={"sizes": "per-resolution"})


class Causal(Residual):
    def forward(self, x, tails, is_first):
        tails = {} if tails is None else tails
        if is_first:
            tails.pop(self.layer, None)
        tail = tails.get(self.layer, torch.zeros_like(x[:1]))
        tails[self.layer] = x[-1:] * 2
        return self.layer(x + torch.cat([tail, x[:-1]]))


def test_each_layer_has_its_own_entry_in_the_callers_table():
    (plain, model), theirs, ours = both(Causal), {}, {}
    with counted() as rise:
        for seed, is_first in enumerate([True, *[False] * 4, True, False]):
            x = noise(4, 64, seed=seed)
            assert relative_error(model(x, ours, is_first), plain(x, theirs, is_first)) < 1e-5
        assert relative_error(model(x, None, False), plain(x, None, False)) < 1e-5
    assert (rise["graph_calls"], rise["fallbacks"]) == (16, 0)
    assert [id(key) for key in ours] == [id(block.layer) for block in model.blocks]


def test_a_layer_that_takes_anothers_place_has_no_entry_and_the_other_is_freed():
    (plain, model), tables, x = both(Causal), ({}, {}), noise(4, 64)
    replaced = weakref.ref(model.blocks[0].layer)
    with counted() as rise:
        for number in range(6):
            for each in (plain, model) if number == 4 else ():
                each.blocks[0].layer = copy.deepcopy(each.blocks[0].layer)
            assert relative_error(model(x, tables[0], False), plain(x, tables[1], False)) < 1e-5
    tables[0].clear()
    gc.collect()
    assert rise["graph_calls"] == 12 and replaced() is None


def test_a_layer_that_is_entered_in_a_global_table_later_goes_to_the_host(monkeypatch):
    class Powered(Residual):
        def forward(self, x):
            return self.layer(x) * POWERS.get(self, 2)

    (plain, model), x = both(Powered), noise(4, 64)
    with counted() as before:
        for _ in range(4):
            model(x)
    for each in (plain, model):
        monkeypatch.setitem(POWERS, each.blocks[1], 3)
    with counted() as after:
        assert relative_error(model(x), plain(x)) < 1e-5
    assert (before["graph_calls"], after["eager_calls"]) == (8, 2)


class Unpadded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x, restores):
        saved, self.conv.padding = self.conv.padding, (0,)
        try:
            inner = self.conv(x)
        finally:
            if restores:
                self.conv.padding = saved
        return x + inner.mean() + self.conv(x).mean()


@pytest.mark.parametrize("restores", [True, False])
def test_a_setting_may_change_if_it_is_put_back(restores):
    (plain, model), x = both(Unpadded), noise(2, 4, 6)
    with counted() as rise:
        assert relative_error(model(x, restores), plain(x, restores)) < 1e-5
    assert [each.conv.padding for each in model.blocks] == [(int(restores),)] * 2
    assert rise["eager_calls"] == (0 if restores else 2)
    assert rise["graph_calls"] == 2 if restores else "Conv1d.padding" in last_reason()


def test_a_setting_is_not_left_changed_by_a_check_that_runs_out_of_memory(monkeypatch):
    from kiln.engine.runtime import compare

    class Careless(Unpadded):
        def forward(self, x):
            saved, self.conv.padding = self.conv.padding, (0,)
            inner = self.conv(x)
            self.conv.padding = saved
            return x + inner.mean() + self.conv(x).mean()

    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, *call):
            raise torch.OutOfMemoryError("out of memory")

    def failing_once(*call, call_block=compare.call_block):
        monkeypatch.setattr(compare, "call_block", call_block)
        with Full():
            return call_block(*call)

    monkeypatch.setattr(compare, "call_block", failing_once)
    (plain, model), x = both(Careless), noise(2, 4, 6)
    with counted() as rise:
        assert relative_error(model(x), plain(x)) < 1e-5
    assert rise["eager_calls"] == 2 and "Conv1d.padding" in last_reason()


def test_a_call_out_sees_a_setting_that_is_changed_around_it():
    class Calling(Unpadded):
        def forward(self, x, patch):
            saved, self.conv.padding = self.conv.padding, (0,)
            try:
                inner = patch(self.conv, x)
            finally:
                self.conv.padding = saved
            return x + inner.mean()

    seen = []

    def patch(layer, x):
        seen.append(layer.padding)
        return layer(x)

    (plain, model), x = both(Calling), noise(2, 4, 6)
    with counted() as rise:
        assert relative_error(model(x, patch), plain(x, patch)) < 1e-5
    assert seen == [(0,)] * 4 and rise["eager_calls"] == 2 and "Conv1d.padding" in last_reason()
