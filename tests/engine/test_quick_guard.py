"""A quick guard stands in for a block's full guard, so it has to see every change that the full guard sees."""

import copy
import gc
import sys
import types
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.guard import versions
from kiln.engine.guard.quick_guard import QuickGuard
from kiln.engine.trace import tracer
from kiln.engine.trace.host import Host
from kiln.engine.trace.signature import Signature, Trace

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.skipif(
        sys.version_info[:2] == (3, 13) and not versions.RELIABLE,
        reason="this Python hides writes, so it gets no quick guard",
    ),
]

GAIN = 1.5
TABLE = {"gain": [1.5]}
EMPTY = {}


class Settings:
    shared = 0.25

    def __init__(self):
        self.power = 2


class Computed:
    """Its values come from a place that nothing watches."""

    def __init__(self):
        self.store = [0.5]

    def __getattr__(self, name):
        if name != "offset":
            raise AttributeError(name)
        return self.store[0]


def new_block():
    """With classes of its own, which a test may change."""
    shift = 0.5

    class Base(nn.Module):
        damping = 0.5

        def squash(self, x):
            return x.tanh()

    class Inner(Base):
        def __init__(self):
            super().__init__()
            self.steps = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.1))
            self.register_buffer("offsets", torch.ones(64))
            self.scale, self.extras, self.levels, self.table, self.late = 2, [], [1.5], {}, OrderedDict(a=1, b=2)
            self.settings, self.computed, self.loose = Settings(), Computed(), types.SimpleNamespace(gain=1.5)

        def forward(self, x, floor=[0.5]):  # noqa: B006
            x = self.squash(self.steps(x)) * self.scale * self.damping + self.offsets + shift + floor[0]
            x = x + len(self.extras) + sum(self.levels) + self.table.get("k", 0) + next(iter(self.late.values()))
            x = x.abs() ** self.settings.power + self.settings.shared + self.computed.offset + self.loose.gain
            return x * GAIN * TABLE["gain"][0] + EMPTY.get("k", 0) + getattr(self, "absent", 0)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.flip = Inner(), False

        def forward(self, x, options):
            return self.inner(x.flip(0) if self.flip or options.get("flip") else x)

    return seeded(Outer())


def other_base(inner):
    return type("Other", (nn.Module,), {"damping": 0.75, "squash": type(inner).squash})


def swapped_class(tensor):
    tensor.__class__ = type("Special", (nn.Parameter,), {})


# Each takes the block's inner module and a monkeypatch.
CHANGES = {
    "attribute": lambda m, _: setattr(m, "scale", 3),
    "equal value of another type": lambda m, _: setattr(m, "scale", 2.0),
    "attribute through __dict__": lambda m, _: vars(m).update(scale=3),
    "whole __dict__": lambda m, _: setattr(m, "__dict__", vars(m) | {"scale": 3}),
    "attribute that was absent": lambda m, _: setattr(m, "absent", 1),
    "buffer that was absent": lambda m, _: m._buffers.update(absent=torch.ones(())),
    "class attribute": lambda m, _: setattr(type(m).__base__, "damping", 0.75),
    "class attribute hidden by a subclass": lambda m, _: setattr(type(m), "damping", 0.75),
    "class attribute hidden by the instance": lambda m, _: setattr(m, "damping", 0.75),
    "attribute hidden by a property": lambda m, _: setattr(type(m), "scale", property(lambda self: 3)),
    "method": lambda m, _: setattr(type(m).__base__, "squash", lambda self, x: x),
    "bases": lambda m, _: setattr(type(m), "__bases__", (other_base(m),)),
    "class": lambda m, _: setattr(m.steps[1], "__class__", nn.ReLU),
    "forward": lambda m, _: setattr(m.steps[0], "forward", torch.sin),
    "hook": lambda m, _: m.steps[0].register_forward_hook(lambda *_: None),
    "pre-hook": lambda m, _: m.register_forward_pre_hook(lambda *_: None),
    "layer": lambda m, _: m.steps.__setitem__(1, nn.LeakyReLU(0.3)),
    "added layer": lambda m, _: m.steps.append(nn.ReLU()),
    "setting of a layer": lambda m, _: setattr(m.steps[1], "negative_slope", 0.3),
    "removed bias": lambda m, _: setattr(m.steps[0], "bias", None),
    "weight's data": lambda m, _: setattr(m.steps[0].weight, "data", m.steps[0].weight.data.t()),
    "weight's class": lambda m, _: swapped_class(m.steps[0].weight),
    "precision": lambda m, _: m.double(),
    "empty list": lambda m, _: m.extras.append(1),
    "list": lambda m, _: m.levels.__setitem__(0, 2.5),
    "empty dict, filled in one go": lambda m, _: m.table.update({"k": 1}),
    "order of a dict": lambda m, _: m.late.move_to_end("a"),
    "object": lambda m, _: setattr(m.settings, "power", 3),
    "object's class": lambda m, patch: patch.setattr(Settings, "shared", 0.75),
    "what __getattr__ gives": lambda m, _: m.computed.store.__setitem__(0, 0.75),
    "namespace": lambda m, _: setattr(m.loose, "gain", 2.5),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 2.5),
    "inside a global": lambda m, patch: patch.setitem(TABLE, "gain", [2.5]),
    "empty global": lambda m, patch: patch.setitem(EMPTY, "k", 1),
    "closure": lambda m, _: setattr(type(m).forward.__closure__[0], "cell_contents", 0.75),
    "default": lambda m, _: type(m).forward.__defaults__[0].__setitem__(0, 0.75),
    "torch's function": lambda m, patch: patch.setattr(nn.functional, "leaky_relu", lambda x, *_: x),
}


def confirmed(block, call, traced=None):
    traced = traced or tracer.trace(Host(), block, *call)
    assert isinstance(traced, Trace), traced.reason
    quick_guard = QuickGuard(traced.guard, traced.flags, traced.match(block, *call))
    return traced, quick_guard if quick_guard.confirm(traced.match(block, *call)) else None


@pytest.fixture
def call():
    with torch.no_grad():
        yield (noise(4, 64), {}), {}


@pytest.mark.parametrize("change", CHANGES)
def test_it_sees_what_the_full_guard_sees(change, call, monkeypatch):
    block = new_block()
    traced, quick_guard = confirmed(block, call)
    for _ in range(20):
        assert quick_guard.match(block, *call)
    CHANGES[change](block.inner, monkeypatch)
    assert traced.match(block, *call) is None
    assert quick_guard.match(block, *call) is None


def test_the_block_itself_and_its_arguments_are_compared_at_every_call(call):
    block = new_block()
    twin = copy.deepcopy(block)
    _, quick_guard = confirmed(block, call)
    (x, _), _ = call
    assert quick_guard.match(twin, *call) is None
    assert quick_guard.match(block, (x[:2], {}), {}) is None
    assert quick_guard.match(block, (x, {"flip": True}), {}) is None
    block.unread = 1
    assert quick_guard.match(block, *call)
    block.flip = True
    assert quick_guard.match(block, *call) is None
    block.flip, block._modules = False, {"inner": nn.Identity()}
    assert quick_guard.match(block, *call) is None


def test_it_gives_the_inputs_that_the_full_guard_gives(call):
    block = new_block()
    traced, quick_guard = confirmed(block, call)
    quick, full = ([*found.match(block, *call), None, *traced.literals] for found in (quick_guard, traced))
    assert list(map(id, traced.pick_inputs(quick))) == list(map(id, traced.pick_inputs(full)))


def test_a_layer_replaced_before_the_versions_are_taken_is_not_confirmed(call):
    block = new_block()
    traced, _ = confirmed(block, call)
    values = traced.match(block, *call)
    block.inner.steps[0] = seeded(nn.Linear(64, 64), seed=1)
    assert not QuickGuard(traced.guard, traced.flags, values).confirm(traced.match(block, *call))


def test_none_is_confirmed_where_a_value_has_come_to_be_computed(call):
    block = new_block()
    traced, _ = confirmed(block, call)
    twin = copy.deepcopy(block)
    assert confirmed(twin, call, traced)[1]
    # Now it comes from the module's `__getattr__`.
    twin.inner._buffers["scale"] = vars(twin.inner).pop("scale")
    assert not confirmed(twin, call, traced)[1]
    type(block.inner).scale = property(lambda self: 2)
    assert not confirmed(block, call, traced)[1]


@pytest.fixture
def full_matches(monkeypatch):
    made, match = [], Signature.match
    monkeypatch.setattr(Signature, "match", lambda *args: made.append(True) or match(*args))
    return made


def test_steady_steps_need_no_full_guard_and_follow_new_weights(full_matches):
    model, x = seeded(Stack(Residual(), Residual())), noise(4, 64)
    twin = copy.deepcopy(model)
    kiln.compile_module(model)
    with counted() as rise:
        for _ in range(4):
            model(x)
        full_matches.clear()
        for one in (model, twin):
            one.blocks[0].layer.weight.data = noise(64, 64) / 8
        assert relative_error(model(x), twin(x)) < 1e-5
        assert not full_matches
        for one in (model, twin):
            one.blocks[1].layer.weight = nn.Parameter(noise(64, 64, seed=1) / 8, requires_grad=False)
        assert relative_error(model(x), twin(x)) < 1e-5
        assert len(full_matches) == 1
    assert (rise["graph_calls"], rise["eager_calls"]) == (12, 0)


def test_a_python_that_hides_writes_gets_the_full_guard_at_every_call(full_matches, monkeypatch):
    monkeypatch.setattr(versions, "RELIABLE", False)
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    with counted() as rise:
        for _ in range(5):
            full_matches.clear()
            model(noise(4, 64))
    assert (rise["graph_calls"], len(full_matches)) == (10, 2)


class Scaled(Residual):
    gain = 1.5

    def forward(self, x):
        return super().forward(x) * self.gain


def test_steady_calls_earn_a_block_further_traces():
    model, x = kiln.compile_module(seeded(Scaled())), noise(4, 64)
    with counted() as rise:
        for gain in range(14):
            model.gain = gain + 0.5
            for _ in range(17):
                model(x)
    assert (rise["graph_calls"], rise["eager_calls"]) == (14 * 17, 0)


def test_a_hook_or_a_block_added_between_steady_steps_takes_effect():
    model, x = seeded(Stack(Residual(), Residual())), noise(4, 64)
    twin = copy.deepcopy(model)
    kiln.compile_module(model)
    with counted() as rise:
        for _ in range(4):
            model(x)
        for one in (model, twin):
            one.blocks[0].norm.register_forward_hook(lambda *arguments: -arguments[2])
            one.blocks[1] = seeded(Residual(), seed=5)
        assert all(relative_error(model(x), twin(x)) < 1e-5 for _ in range(3))
    assert rise["graph_calls"] >= 8 + 5 and rise["eager_calls"] == 0


def test_a_replaced_layer_and_the_model_are_freed_without_the_collector():
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    with counted() as rise:
        for _ in range(4):
            model(noise(4, 64))
    assert rise["graph_calls"] == 8
    gc.collect()
    gc.disable()
    try:
        replaced, other = (weakref.ref(block.layer.weight) for block in model.blocks)
        model.blocks[0].layer = nn.Identity()
        assert replaced() is None
        del model
        assert other() is None
    finally:
        gc.enable()
