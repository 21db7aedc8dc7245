"""Code that goes another way on a proxy than on the real object, where the first call happens not to show it."""

import collections
import contextlib
import copy
import functools
import operator

import numpy
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.ir import flags

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


def or_one(compute):
    def gain(value):
        try:
            return compute(value)
        except TypeError:
            return 1.0

    return gain


def count_while_added(pair):
    pair[0].add(3)
    count = len(pair[1])
    pair[0].remove(3)
    return float(count)


def ordered(keys):
    return collections.OrderedDict.fromkeys(keys)


def scalar(value):
    return torch.tensor(value, device="cpu")


def first(values):
    return 1.0 + next(iter(values))


def is_whole(values):
    return 1.0 + isinstance(next(iter(values)), int)


def is_single(tensor):
    return 1.0 + isinstance(tensor, torch.FloatTensor)


def thinned():
    values = set(range(64))
    for value in set(values) - {1, 8}:
        values.remove(value)
    return values


def equals(make):
    return lambda table: 1.0 + (make() == table)


def is_ordered(table):
    return 1.0 + isinstance(table | {}, collections.OrderedDict)


PARTIAL, NOT_LISTED = functools.partial(abs), functools.partial(abs)
# A gain from an argument, a first argument, a second one, and the number of calls that graphs serve.
CASES = {
    "a caught error": (or_one(lambda n: float(abs(n))), numpy.float32(1), numpy.float32(2), 0),
    "a view of a dict": (or_one(lambda d: next(reversed(d.values()))), {"a": 1.0}, {"a": 2.0}, 0),
    "a tensor's text": (lambda t: 1.0 + ("2." in str(t)), scalar(1.0), scalar(2.0), 0),
    "a formatted tensor": (lambda t: 1.0 + (f"{t}" == "2.0"), scalar(1.0), scalar(2.0), 0),
    "an order": (lambda p: 1.0 + (p[0] == p[1]), [ordered("ab"), ordered("ab")], [ordered("ab"), ordered("ba")], 2),
    "one set twice": (count_while_added, [{1}, {1}], [{1}] * 2, 2),
    "a listed partial": (lambda p: 1.0 + (p[0] in p[1:]), [PARTIAL, NOT_LISTED], [PARTIAL, PARTIAL], 2),
    "a tensor's type": (is_single, scalar(1.0), scalar(1), 2),
    "a set's order": (first, set([0, 8]), set([8, 0]), 2),  # noqa: C405
    "a frozen set's order": (first, frozenset([0, 8]), frozenset([8, 0]), 2),
    "a set that a copy reorders": (first, {8, 1}, thinned(), 1),
    "a set's types": (is_whole, {1}, {1.0}, 2),
    "a key's type": (is_whole, {1: 0}, {1.0: 0}, 2),
    "a range's end": (lambda r: float(r.stop), range(0, 3, 2), range(0, 4, 2), 2),
    "an ordered dict": (equals(lambda: ordered("a")), {"b": None}, {"a": None}, 2),
    "a default dict": (equals(lambda: collections.defaultdict(int, a=1)), {"a": 2}, {"a": 1}, 2),
    "a union": (is_ordered, {"a": None}, ordered("a"), 1),
}


def both(block):
    model = seeded(Stack(block))
    return copy.deepcopy(model), kiln.compile_module(model, options={"sizes": "per-resolution"})


@pytest.mark.parametrize("name", CASES)
def test_the_second_call_is_right_too(name, monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")
    gain, *arguments, served = CASES[name]

    class Scaled(Residual):
        def forward(self, x, argument):
            return x * gain(argument)

    (plain, model), x = both(Scaled()), noise(4, 64)
    with counted() as rise:
        for argument in arguments:
            assert relative_error(model(x, argument), plain(x, argument)) < 1e-5
    assert (rise["graph_calls"], rise["eager_calls"]) == (served, 2 - served)


def test_a_switch_that_a_block_sets_is_set_at_each_call(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")
    switches = torch.backends.cuda

    class Switching(Residual):
        def forward(self, x):
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
            return super().forward(x)

    (_, model), before = both(Switching()), switches.fp16_bf16_reduction_math_sdp_allowed()
    try:
        for _ in range(2):
            switches.allow_fp16_bf16_reduction_math_sdp(False)
            with counted():
                model(noise(4, 64))
            assert switches.fp16_bf16_reduction_math_sdp_allowed()
    finally:
        switches.allow_fp16_bf16_reduction_math_sdp(before)


LOG = []
LOGS = {"only": LOG}
APPEND, STORE = functools.partial(list.append, LOG), functools.partial(operator.iadd, LOG)


def through_an_alias():
    log = LOG
    list(map(log.append, [1]))


def in_one_line():
    for log in LOGS.values(): log += [1]  # noqa: E701  # fmt: skip


@functools.lru_cache(0)
def never_kept():
    LOG.append(1)


WRITES = {
    "a partial": lambda: APPEND(1),
    "an operator": lambda: STORE([1]),
    "map": lambda: list(map(list.append, [LOG], [1])),
    "an alias": through_an_alias,
    "one line": in_one_line,
    "an empty cache": lambda: never_kept(),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_global_is_written_to_once_for_each_call(name):
    write = WRITES[name]

    class Writing(Residual):
        def forward(self, x):
            write()
            return super().forward(x)

    _, model = both(Writing())
    LOG.clear()
    with counted() as rise:
        model(noise(4, 64))
    assert (LOG, rise["eager_calls"]) == ([1], 1)


def test_a_written_argument_may_be_a_view_of_a_parameter(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")

    class Doubling(Residual):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(64))

        def forward(self, x, other):
            other.mul_(2)
            return x * self.gain

    blocks, x = (Doubling(), Doubling()), noise(4, 64)
    model = kiln.compile_module(Stack(blocks[0]), options={"sizes": "per-resolution"})
    with counted() as rise:
        model(x, torch.ones(32))
        assert torch.equal(model(x, blocks[0].gain.detach()[32:]), blocks[1](x, blocks[1].gain.detach()[32:]))
    assert (rise["graph_calls"], rise["eager_calls"]) == (1, 1)


def test_an_argument_list_may_turn_out_to_be_the_blocks_own(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")

    class Pushing(Residual):
        def forward(self, x, stack):
            stack.append(1)
            x = x * len(self.own)
            stack.pop()
            return x

    block, x = Pushing(), noise(4, 64)
    block.own = [0]
    _, model = both(block)
    with counted() as rise:
        assert torch.equal(model(x, [0]), x) and torch.equal(model(x, block.own), 2 * x)
    assert rise["graph_calls"] == 2


def by_hand(x):
    context = sdpa_kernel(SDPBackend.MATH)
    context.__enter__()
    x = x * x.sum().item()
    context.__exit__(None, None, None)
    return x


def on_a_stack(x):
    stack = contextlib.ExitStack()
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    x = x * x.sum().item()
    stack.close()
    return x


@pytest.mark.parametrize("patch", [by_hand, on_a_stack])
def test_a_context_that_was_entered_without_with_is_left_when_a_trace_ends_early(patch):
    class Patched(Residual):
        def forward(self, x, options):
            return options["patch"](super().forward(x))

    (_, model), before = both(Patched()), flags.current()
    with counted() as rise:
        model(noise(4, 64), {"patch": patch})
        assert flags.current() == before
    assert rise["graph_calls"] == 1


def test_a_block_with_a_stack_of_contexts_is_compiled():
    class Stacking(Residual):
        def forward(self, x):
            with contextlib.ExitStack() as stack:
                stack.enter_context(contextlib.nullcontext())
                stack.enter_context(torch.autocast("cpu", enabled=False))
                return super().forward(x)

    (plain, model), x = both(Stacking()), noise(4, 64)
    with counted() as rise:
        assert relative_error(model(x), plain(x)) < 1e-6
    assert (rise["graph_calls"], rise["eager_calls"]) == (1, 0)
