"""The ways in which packs keep state outside a block's attributes. Each is guarded or refused, and none gets a fake."""

import contextvars
import functools
import os
import sys
import types

import pytest
import torch
from torch import nn

from kiln.engine.trace.host import Host
from kiln.engine.trace.signature import Refusal, Trace
from kiln.engine.trace.tracer import trace

X = torch.ones(2, 4)


class Slotted:
    __slots__ = ("power",)


class Settings:
    power = 2


PACK = types.ModuleType("kiln_test_pack")
SLOTTED, NESTED, TABLE = Slotted(), ([2],), torch.ones(2)
PARTIAL = functools.partial(torch.pow, exponent=2)
MARKER, CONTEXT = object(), contextvars.ContextVar("power", default=2)


def block(forward, **attributes):
    module = type("Block", (nn.Module,), {"forward": forward, "power": 2, **attributes})()
    module.weight = nn.Parameter(torch.ones(4))
    return module


def traced(module, *args):
    return trace(Host(), module, (X, *args), {})


def imports_locally(self, x):
    from kiln_test_pack import power

    return x**power


def with_default(self, x, table={"power": 2}):  # noqa: B006
    return x ** table["power"]


def through_a_variable(self, x):
    settings = Settings
    return x**settings.power


# Name -> a block's forward, and a change to what it reads.
READS = {
    "own class": (lambda self, x: x ** type(self).power, lambda m, patch: patch.setattr(type(m), "power", 3)),
    "class in a variable": (through_a_variable, lambda m, patch: patch.setattr(Settings, "power", 3)),
    "probed module": (
        lambda self, x: x ** getattr(PACK, "later", 2),
        lambda m, patch: patch.setattr(PACK, "later", 3, raising=False),
    ),
    "local import": (imports_locally, lambda m, patch: patch.setattr(PACK, "power", 3)),
    "default argument": (with_default, lambda m, patch: patch.setitem(with_default.__defaults__[0], "power", 3)),
    "slot": (lambda self, x: x**SLOTTED.power, lambda m, patch: patch.setattr(SLOTTED, "power", 3)),
    "list in a tuple": (lambda self, x: x ** len(NESTED[0]), lambda m, patch: NESTED[0].append(1)),
    "partial": (lambda self, x: PARTIAL(x), lambda m, patch: patch.setitem(PARTIAL.keywords, "exponent", 3)),
    "shape of a global": (
        lambda self, x: x ** len(TABLE),
        lambda m, patch: patch.setitem(globals(), "TABLE", torch.ones(3)),
    ),
    "attribute of a weight": (
        lambda self, x: x * self.weight * getattr(self.weight, "scale", 1),
        lambda m, patch: patch.setattr(m.weight, "scale", 3, raising=False),
    ),
}


@pytest.fixture(autouse=True)
def pack(monkeypatch):
    monkeypatch.setitem(sys.modules, PACK.__name__, PACK)
    PACK.power = SLOTTED.power = 2


@pytest.mark.parametrize("name", READS)
def test_a_change_to_hidden_state_ends_a_trace(name, monkeypatch):
    forward, change = READS[name]
    module = block(forward)
    found, before = traced(module), module(X * 2)
    assert isinstance(found, Trace), found.reason
    assert found.match(module, (X,), {})
    change(module, monkeypatch)
    assert not torch.equal(module(X * 2), before)
    assert found.match(module, (X,), {}) is None


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, x: x ** CONTEXT.get(), "CONTEXT, a ContextVar"),
        (lambda self, x: x ** int(os.environ.get("POWER", "2")), "reads environ"),
        (lambda self, x: x ** {}.get(id(self), 2), "builtins.id"),
        (lambda self, x: x ** getattr(self.weight, "scale", 2), "added to weight"),
    ],
)
def test_what_cannot_be_guarded_is_refused(forward, words):
    module = block(forward)
    module.weight.scale = 3
    found = traced(module)
    assert isinstance(found, Refusal) and words in found.reason.text


def test_an_object_that_is_no_layer_is_refused_as_a_key():
    class Style:
        pass

    found = traced(block(lambda self, x, style: x ** {}.get(style, 2)), Style())
    assert isinstance(found, Refusal) and "table of its own" in found.reason.text


def test_a_dictionary_with_its_own_lookup_is_refused():
    class Doubling(dict):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

    assert isinstance(traced(block(lambda self, x, table: x * table["a"]), Doubling(a=1)), Refusal)


def test_a_marker_keeps_its_identity():
    module = block(lambda self, x, given: x.sin() if given is MARKER else x.cos())
    found = traced(module, MARKER)
    assert "sin" in found.program.ops[0][0]
    assert found.match(module, (X, object()), {}) is None


def test_a_trace_leaves_no_fake_tensor_behind():
    last = None

    def in_a_closure(self, x):
        nonlocal last
        last = x
        return x + 1

    def on_its_class(self, x):
        self.__class__.last = x
        return x + 1

    def on_its_type(self, x):
        type(self).last = x
        return x + 1

    def on_a_module(self, x):
        PACK.last = x
        return x + 1

    def in_a_default(self, x, kept=[]):  # noqa: B006
        kept.append(x)
        return x + 1

    for forward in (in_a_closure, on_its_class, on_its_type, on_a_module, in_a_default):
        module = block(forward)
        found = traced(module)
        assert isinstance(found, Refusal) and "global state" in found.reason.text, forward.__name__
        assert not any(hasattr(holder, "last") for holder in (PACK, type(module), *type(module).__subclasses__()))
    assert last is None and in_a_default.__defaults__ == ([],)


def test_a_cached_property_is_computed_for_real():
    module = block(lambda self, x: x * self.table, table=functools.cached_property(lambda self: torch.ones(4)))
    assert isinstance(traced(module), Trace)
    assert type(module.table) is torch.Tensor
