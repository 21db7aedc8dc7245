"""Code that goes another way on a proxy than on the real object, where the first call happens not to show it."""

import collections
import copy
import functools

import numpy
import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded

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
