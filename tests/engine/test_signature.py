"""A trace is reused only while everything that it read is unchanged."""

import copy
import functools
import random
import time

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.ir import execute, fakes
from kiln.engine.runtime.execution import deliver
from kiln.engine.trace.host import Host
from kiln.engine.trace.signature import Refusal, Trace
from kiln.engine.trace.tracer import trace

pytestmark = pytest.mark.interpreted


class Settings:
    def __init__(self, power):
        self.power = power


# Each step reads one attribute or option in another way. The values are the ones that it may have.
STEPS = {
    "scale": ([0.5, 2.0, 2, True], lambda m, x, o: x * m.scale),
    "shift": ([0.0, 1.0, 3], lambda m, x, o: x + m.shift),
    "flip": ([True, False], lambda m, x, o: x.flip(-1) if m.flip else x),
    "window": ([None, 2, 3], lambda m, x, o: x if m.window is None else x.roll(m.window, 0)),
    "order": ([(0, 1, 2, 3), (3, 2, 1, 0)], lambda m, x, o: torch.stack([x[i] for i in m.order])),
    "levels": ([[], [1.5], [1.5, 2.5]], lambda m, x, o: x + sum(m.levels)),
    "table": ([{}, {"a": 2.5}, {"a": 3.5}], lambda m, x, o: x - m.table.get("a", 1)),
    "settings": ([Settings(1), Settings(2)], lambda m, x, o: x.abs() ** m.settings.power),
    "function": ([torch.sin, torch.cos, nn.functional.gelu], lambda m, x, o: m.function(x)),
    "child": ([nn.ReLU(), nn.LeakyReLU(0.1), nn.LeakyReLU(0.3)], lambda m, x, o: m.child(x)),
    "partial": ([functools.partial(torch.clamp, min=v) for v in (-0.5, 0.5)], lambda m, x, o: m.partial(x)),
    "option_flag": ([True, False], lambda m, x, o: -x if o.get("option_flag") else x),
    "option_key": ([{}, {"k": None}], lambda m, x, o: x.exp() if "k" in o["option_key"] else x),
    "option_copy": ([1.5, 2.5], lambda m, x, o: x / o.copy()["option_copy"]),
    "option_loop": ([1.5, 2.5], lambda m, x, o: x + {k: o[k] for k in o}["option_loop"]),
    "option_spread": ([1.5, 2.5], lambda m, x, o: x - {**o}["option_spread"]),
    "option_list": ([[0, 1], [1, 0], [1]], lambda m, x, o: x + o["option_list"].index(1) + len(o["option_list"])),
}


def generated_class(names):
    steps = [STEPS[name][1] for name in names]

    class Generated(Residual):
        def forward(self, x, options):
            x = self.layer(x)
            for step in steps:
                x = step(self, x, options)
            return x

    return Generated


def instance(kind, values):
    module = seeded(kind())
    for name, value in values.items():
        if not name.startswith("option"):
            setattr(module, name, copy.deepcopy(value))
    return module, {name: copy.deepcopy(value) for name, value in values.items() if name.startswith("option")}


def generated_pair(seed):
    """Two blocks of one class and shape, with their options, that differ in one thing which they read."""
    rng = random.Random(seed)
    changed = list(STEPS)[seed % len(STEPS)]
    names = [*rng.sample([name for name in STEPS if name != changed], 2), changed]
    values = {name: rng.choice(STEPS[name][0]) for name in names}
    first, second = rng.sample(STEPS[changed][0], 2)
    kind = generated_class(names)
    return instance(kind, values | {changed: first}), instance(kind, values | {changed: second})


def interpret(traced, values):
    inputs = traced.pick_inputs([*values, *traced.rest])
    return deliver(traced, values, list(execute.run(traced.program, inputs)))


@pytest.mark.parametrize("seed", range(3 * len(STEPS)))
@torch.no_grad()
def test_blocks_that_differ_in_what_they_read_never_share_a_trace(seed):
    x = noise(4, 64)
    (first, first_options), (second, second_options) = pair = generated_pair(seed)
    traces = [trace(Host(), module, (x, options), {}) for module, options in pair]
    assert all(isinstance(traced, Trace) for traced in traces), [getattr(t, "reason", None) for t in traces]
    assert traces[0].match(second, (x, second_options), {}) is None
    assert traces[1].match(first, (x, first_options), {}) is None
    for traced, (module, options) in zip(traces, pair, strict=True):
        twin = seeded(copy.deepcopy(module), seed=1)
        values = traced.match(twin, (x, options), {})
        assert values is not None, "other weights alone are no difference"
        torch.testing.assert_close(interpret(traced, values), twin(x, options))


@pytest.mark.parametrize("seed", [3, 11])
@pytest.mark.interpreted(False)
def test_generated_blocks_each_get_their_own_compiled_graph(seed):
    x = noise(4, 64)
    keys = []
    for module, options in generated_pair(seed):
        with counted() as rise:
            expected = module(x, options)
            actual = kiln.compile_module(module)(x, options)
            keys.append(trace(Host(), module, (x, options), {}).program.key())
        assert (rise["graph_calls"], rise["fallbacks"]) == (1, 0)
        assert relative_error(actual, expected) < 1e-5
    assert keys[0] != keys[1]


@torch.no_grad()
def test_what_is_not_read_makes_no_difference():
    x = noise(4, 64)
    kind = generated_class(["option_flag"])
    module = seeded(kind())
    traced = trace(Host(), module, (x, {"sigma": 1.0}), {})
    module.block_id = 7
    assert traced.match(module, (x, {"sigma": 2.0, "uuids": [object()]}), {})
    assert not traced.match(module, (x, {"option_flag": True}), {})


ACTIVATION = torch.sin
STATE = {"gain": 1.0}
SETTINGS = Settings(1)


class ReadsGlobals(Residual):
    def forward(self, x):
        return ACTIVATION(super().forward(x)) * STATE["gain"] + SETTINGS.power


CHANGES = {
    "global function": lambda patch, m: patch.setitem(globals(), "ACTIVATION", torch.cos),
    "global dict": lambda patch, m: patch.setitem(STATE, "gain", 2.0),
    "global object": lambda patch, m: patch.setattr(SETTINGS, "power", 2),
    "base class method": lambda patch, m: patch.setattr(Residual, "forward", lambda self, x: x),
    "layer class method": lambda patch, m: patch.setattr(nn.Linear, "forward", lambda self, x: x),
    "torch function": lambda patch, m: patch.setattr(nn.functional, "linear", lambda x, *rest: x),
    "layer's own forward": lambda patch, m: patch.setattr(m.layer, "forward", lambda x: x),
    "cuDNN switched": lambda patch, m: patch.setattr(torch.backends.cudnn, "enabled", False),
    "hook": lambda patch, m: m.layer.register_forward_hook(lambda *args: None),
    "attribute": lambda patch, m: patch.setattr(m.norm, "eps", 0.1),
    "bias removed": lambda patch, m: patch.setattr(m.layer, "bias", None),
    "weight's type": lambda patch, m: m.double(),
    "weight's layout": lambda patch, m: patch.setattr(m.layer.weight, "data", m.layer.weight.t().contiguous().t()),
    "layer replaced": lambda patch, m: patch.setattr(m, "norm", nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_trace_goes_stale(change, monkeypatch):
    module, args = seeded(ReadsGlobals()), (noise(4, 64),)
    traced = trace(Host(), module, args, {})
    assert isinstance(traced, Trace)
    assert traced.match(module, args, {})
    CHANGES[change](monkeypatch, module)
    assert traced.match(module, args, {}) is None


@torch.no_grad()
def test_inputs_and_settings_are_part_of_the_signature():
    module, x = seeded(Residual()), noise(64, 64)
    traced = trace(Host(), module, (x,), {})
    assert traced.match(module, (x + 1,), {})
    for other in (x[:4], x.t(), x.double()):
        assert traced.match(module, (other,), {}) is None
    with torch.autocast(x.device.type, torch.bfloat16):
        assert traced.match(module, (x,), {}) is None


@torch.no_grad()
def test_only_a_tensors_layout_counts_however_often_it_has_matched():
    module, x = seeded(Residual()), noise(1, 4, 64)
    traced = trace(Host(), module, (x,), {})
    with torch.inference_mode():
        of_inference = x + 1
    same = [x, of_inference, x.clone().requires_grad_()]
    others = [x.to("meta"), x.as_strided(x.shape, (7, 64, 1)), x.view(torch.int32), x[0], x[:, :3]]
    for tensor in same * 2:
        assert traced.match(module, (tensor,), {})
        assert not any(traced.match(module, (other,), {}) for other in others)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_tensors_that_are_not_plain_memory_never_pass_for_one():
    module, pairs = seeded(Residual()), torch.view_as_complex(noise(4, 64, 2))
    x = pairs.imag
    traced = trace(Host(), module, (x,), {})
    others = [pairs.conj().imag, torch.nested.nested_tensor(list(x)), x.to_sparse(), x.to_sparse_csr()]
    for other in others:
        assert traced.match(module, (x,), {})
        assert traced.match(module, (other,), {}) is None


@pytest.mark.parametrize("name", ["class", "a b", "a.b", "'\"\n", "\ufb01", "__", "leaf", "v0"])
@torch.no_grad()
def test_any_text_can_name_an_attribute_or_an_option(name):
    class Block(Residual):
        def forward(self, x, options):
            return x + getattr(self, name) + options[name]

    module, x = seeded(Block()), noise(4, 64)
    module.fi = 1
    setattr(module, name, 1)
    traced = trace(Host(), module, (x, {name: 1}), {})
    assert traced.match(module, (x, {name: 1}), {})
    assert not traced.match(module, (x, {name: 2}), {}) and not traced.match(module, (x, {}), {})
    setattr(module, name, 2)
    assert not traced.match(module, (x, {name: 1}), {})


@torch.no_grad()
def test_tracing_many_sizes_does_not_fill_torchs_cache_of_fake_results(monkeypatch):
    monkeypatch.setattr(fakes, "_MAX_CACHED", 20)
    module, before = seeded(Residual()), len(FakeTensorMode.cache)
    for rows in range(100, 130):
        assert isinstance(trace(Host(), module, (noise(rows, 64),), {}), Trace)
    assert len(FakeTensorMode.cache) - before <= 20


OUTSIDE = torch.ones(64)
CALLS = []


def keep_state(module, x):
    module.last = x
    return x


REFUSED = {
    "values": lambda m, x, o: x if x.sum() > 0 else -x,
    "random numbers": lambda m, x, o: x + torch.randn_like(x),
    "cannot repeat": lambda m, x, o: x * time.time(),
    "foreign code": lambda m, x, o: o["patch"](x),
    "neither an argument": lambda m, x, o: x + OUTSIDE,
    "keeps state": lambda m, x, o: keep_state(m, x),
    "global state": lambda m, x, o: CALLS.append(1) or x,
    "its own weights": lambda m, x, o: x + m.layer.bias.add_(1),
    "memory": torch.Tensor.data_ptr,
}


@pytest.mark.parametrize("words", REFUSED)
@torch.no_grad()
def test_what_a_graph_cannot_repeat_is_refused_even_if_the_block_swallows_errors(words):
    step = REFUSED[words]

    class Block(Residual):
        def forward(self, x, options):
            x = self.layer(x)
            try:
                return step(x) if words == "memory" else step(self, x, options)
            except BaseException:
                return x

    module = seeded(Block())
    before = copy.deepcopy(module.state_dict())
    traced = trace(Host(), module, (noise(4, 64), {"patch": torch.sin}), {})
    assert isinstance(traced, Refusal)
    assert words in traced.reason.text
    assert not CALLS
    assert not hasattr(module, "last")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_equal_blocks_share_one_trace_and_hold_no_weight():
    kiln.free_cache()
    x = noise(4, 64)
    with counted() as rise:
        for seed in range(2):
            model = seeded(Stack(*(Residual() for _ in range(3))), seed)
            expected = model(x)
            assert relative_error(kiln.compile_module(model)(x), expected) < 1e-5
    assert rise["graph_calls"] == 6
    assert len(kiln.status()["graphs"]) == 1
    assert rise["traces"] <= 2
