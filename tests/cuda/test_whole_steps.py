"""`reduce-overhead`: a whole model call as one replay, where its weights stay in place."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import kiln
from devkit.matrix import wide
from devkit.meter import loaded_graphs, relative_error
from devkit.models import on_card, with_lora
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, counted, last_reason, noise, seeded
from kiln.engine.backends.cuda import replay
from kiln.engine.errors import CompileError
from kiln.engine.options import Options
from kiln.engine.runtime import linked, whole_steps
from kiln.engine.runtime.engine import DEFAULT, Setup
from kiln.engine.runtime.models import CALLS_PER_RUN
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace import tracer
from kiln.engine.trace.host import Host

# The model is linked in its second call, verified in its third and captured in its fourth.
OPENING = 4


class Writing(Residual):
    """Writes into its argument, and returns views."""

    def forward(self, x):
        x += self.layer(self.norm(x)) * x.mean(-1, keepdim=True).tanh()
        return x[:, :32], x.sin()[:, 32:]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gain = nn.Linear(64, 64), 2
        self.blocks = nn.ModuleList([Residual(), Residual()])
        self.ends = nn.ModuleList([Writing(), Writing()])

    def forward(self, x, options):
        x = self.first(x).cos()
        for block in self.blocks:
            x = block(x) * self.gain
            for patch in options.get("patches", ()):
                x = patch(x)
        for block in self.ends:
            seen = x[0]
            x = torch.cat(block(x), -1) + seen
        options["done"] = True
        return x


@pytest.fixture
def steps(monkeypatch):
    """Counts the calls that were served whole, and the replays of any kind."""
    counts = {"whole": 0, "replays": 0}
    compute, launch = whole_steps.execute, replay._DevicePool._replay

    def counted_compute(*args):
        outputs = compute(*args)
        counts["whole"] += 1
        return outputs

    def counted_replay(*args):
        counts["replays"] += 1
        return launch(*args)

    monkeypatch.setattr(whole_steps, "execute", counted_compute)
    monkeypatch.setattr(replay._DevicePool, "_replay", counted_replay)
    kiln.free_cache()
    yield counts
    kiln.free_cache()


def pair():
    model = seeded(Model())
    return model, kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"})


def check(model, fast, steps, calls, **options):
    """Returns how many of the calls were served whole, and how many replays there were."""
    steps.update(whole=0, replays=0)
    with counted() as rose:
        for seed in range(calls):
            x, given = noise(4, 64, seed=seed), dict(options)
            assert relative_error(fast(x, given), model(x, dict(options))) < 1e-4 and given["done"]
    assert (rose["graph_calls"], rose["eager_calls"], rose["audit_failures"]) == (5 * calls, 0, 0)
    assert not any("forward" in vars(module) for module in fast.modules())
    return steps["whole"], steps["replays"]


def test_a_step_is_one_replay_and_compiles_nothing_more(steps):
    model, fast = pair()
    check(model, fast, steps, 1)
    with counted() as rose:
        check(model, fast, steps, OPENING - 1)
    assert check(model, fast, steps, 4) == (4, 4) and not rose["compiles"]


def test_it_follows_what_changes_between_the_blocks(steps):
    model, fast = pair()
    check(model, fast, steps, OPENING)
    for each in (model, fast):
        each.blocks[1].layer.weight.mul_(2)
    assert check(model, fast, steps, 1) == (1, 1)
    for each in (model, fast):
        each.first.weight = nn.Parameter(each.first.weight * -1, requires_grad=False)
    check(model, fast, steps, 2)
    model.gain = fast.gain = 3
    check(model, fast, steps, OPENING)
    shift = noise(64)
    patches = [lambda x: x + shift * (torch.arange(64) / 64).to(x).mul_(2)]
    check(model, fast, steps, OPENING, patches=patches)
    shift.mul_(3)
    assert check(model, fast, steps, 2, patches=patches) == (2, 2)


def untraceable(kind, calls):
    def in_place(x):
        calls.append(1)
        return x.mul_(1.5)

    return {
        "keeps state": lambda x: calls.append(1) or x,
        "keeps state and writes": in_place,
        "reads a value": lambda x: x / float(x.abs().max()),
        "computes on the CPU": lambda x: x.cpu().sin().to(x),
    }[kind]


@pytest.mark.parametrize("kind", ["keeps state", "keeps state and writes", "reads a value", "computes on the CPU"])
def test_a_patch_that_cannot_be_replayed_is_called_at_every_step_between_the_blocks_replays(kind, steps):
    calls = []
    (model, fast), patch = pair(), untraceable(kind, calls)
    check(model, fast, steps, OPENING + 1, patches=[patch])
    assert check(model, fast, steps, 2, patches=[patch]) == (0, 2 * 5)
    assert len(calls) == ("state" in kind) * 2 * 2 * (OPENING + 3)


@pytest.mark.parametrize("fault", ["another result", "an error"])
def test_a_surprise_between_the_blocks_repeats_no_call_and_changes_no_result(fault, steps):
    calls, surprises = [], []

    def patch(x):
        calls.append(1)
        if surprises and fault == "an error":
            raise KeyError("of the patch")
        return x.t().contiguous().t() if surprises else x * 2

    model, fast = pair()
    check(model, fast, steps, OPENING + 1, patches=[patch])
    surprises.append(1)
    calls.clear()
    if fault == "an error":
        with pytest.raises(KeyError, match="of the patch"), torch.no_grad():
            fast(noise(4, 64), {"patches": [patch]})
    else:
        check(model, fast, steps, 3, patches=[patch])
    assert len(calls) == (1 if fault == "an error" else 12)


def test_a_patch_that_runs_blocks_leaves_them_their_graphs(steps):
    model, fast = pair()

    def cache(blocks):
        calls = []
        return lambda x: calls.append(1) or blocks[0](x)

    with counted() as rose:
        ours, theirs = cache(fast.blocks), cache(model.blocks)
        for seed in range(OPENING + 3):
            x = noise(4, 64, seed=seed)
            assert relative_error(fast(x, {"patches": [ours]}), model(x, {"patches": [theirs]})) < 1e-4
    assert (rose["graph_calls"], rose["eager_calls"]) == (7 * (OPENING + 3), 0)


def test_a_link_that_is_wrong_is_not_used(steps, monkeypatch):
    monkeypatch.setattr(linked, "write_into", lambda *_: None)
    model, fast = pair()
    check(model, fast, steps, OPENING + 1)
    assert check(model, fast, steps, 2) == (0, 2 * 5)


def test_the_audit_takes_the_whole_step_in_its_turn(steps):
    model, fast = pair()
    check(model, fast, steps, OPENING)
    (link,) = (link for traces in DEFAULT.entries.every() for link in traces.links)
    # As if the guard had missed a change.
    match, old = link.signature.match, fast.gain

    def blind(*call):
        fast.gain, new = old, fast.gain
        try:
            return match(*call)
        finally:
            fast.gain = new

    link.signature.match, model.gain, fast.gain = blind, 3, 3
    with counted() as rose:
        for _ in range(CALLS_PER_RUN):
            fast(noise(4, 64), {})
    assert rose["audit_failures"] == 1 and "Earlier steps or images may be affected" in last_reason()
    assert check(model, fast, steps, 2)[0] == 0


def test_a_graph_that_is_dropped_leaves_the_link(steps):
    model, fast = pair()
    check(model, fast, steps, OPENING)
    for graph in loaded_graphs():
        DEFAULT.graphs.drop(DEFAULT.backend(torch.device("cuda", 0)), graph, CompileError("it was wrong elsewhere"))
    with counted() as rose:
        assert torch.equal(fast(noise(4, 64), {}), model(noise(4, 64), {}))
    assert (rose["graph_calls"], rose["eager_calls"]) == (0, 5)


@pytest.mark.parametrize("where", ["capture", "link"])
def test_running_out_of_memory_costs_speed_only(where, steps, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(
        *((replay.CudaRecorder, "capture") if where == "capture" else (linked.Linked, "__call__")), fail
    )
    model, fast = pair()
    check(model, fast, steps, OPENING + 1)
    assert bool(check(model, fast, steps, 2)[1]) == (where == "link")


def test_a_failure_while_looking_for_a_link_costs_speed_only(steps, monkeypatch):
    model, fast = pair()
    for holder, name in ((tracer, "trace_whole"), (Host, "gather_in_place")):
        monkeypatch.setattr(holder, name, lambda *_: 1 / 0)
        kiln.free_cache()
        assert check(model, fast, steps, OPENING + 1)[0] == 0


def test_an_operator_that_waits_for_the_card_is_not_captured(steps):
    model, fast = pair()
    square = noise(4, 4) + 4 * torch.eye(4, device="cuda")
    patches = [lambda x: torch.linalg.inv(square) @ x]
    assert check(model, fast, steps, OPENING + 1, patches=patches)[1] == 0
    check(model, fast, steps, OPENING)
    assert check(model, fast, steps, 2) == (2, 2)


def test_an_error_that_does_not_repeat_is_no_rounding(steps, monkeypatch):
    factors = [1.3]
    call = linked.Linked.__call__
    monkeypatch.setattr(linked.Linked, "__call__", lambda *args: [call(*args)[0] * (factors.pop() if factors else 1)])
    model, fast = pair()
    check(model, fast, steps, OPENING + 1)
    assert not factors and check(model, fast, steps, 1)[0] == 0


@pytest.mark.parametrize("begins_at", [0, OPENING])
def test_a_pack_may_wrap_the_models_forward_or_keep_it(begins_at, steps):
    model, x, kept = seeded(Model()), noise(4, 64), []
    run = Runner(Host(), model, Setup(Options("reduce-overhead")))
    with counted() as rose:
        expected = model(x, {})
        for step in range(begins_at + 2):
            with run.step("4", x.device):
                if step == begins_at:
                    kept.append(model.forward)
                    model.forward = lambda *args: kept[0](*args) * 2
                for _ in range(2):
                    assert relative_error(model(x, {}), expected * (1 + len(kept))) < 1e-4
        assert torch.equal(model(x, {}), expected * 2)
    assert rose["graph_calls"] == 5 * 2 * (begins_at + 2)


def test_a_model_with_no_blocks_runs_as_usual():
    class Norms(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([nn.ModuleList([nn.LayerNorm(64)])])

        def forward(self, x):
            return self.parts[0][0](x)

    model, x = seeded(Norms()), noise(4, 64)
    assert not DEFAULT.blocks.of_model(model)
    with torch.no_grad():
        expected = model(x)
        assert torch.equal(kiln.compile_module(model, options={"mode": "reduce-overhead"})(x), expected)


def test_its_memory_is_in_the_pool_and_it_keeps_no_model(steps):
    model, fast = pair()
    check(model, fast, steps, OPENING)
    gone = weakref.ref(fast.first.weight)
    gc.collect()
    del fast
    gc.collect()
    assert gone() is None and DEFAULT.pool_sizes()["cuda:0 graphs"] > 0
    kiln.free_cache()
    assert "cuda:0 graphs" not in DEFAULT.pool_sizes() and not loaded_graphs()


@pytest.mark.parametrize(
    ("family", "dynamic"),
    [("flux", True), *wide(("flux", False), ("flux_fp8_scaled", True), ("sd15", True), ("wan", True))],
)
def test_the_hosts_models_are_replayed_whole_and_follow_a_lora(family, dynamic, steps):
    def check_whole(eager, fast):
        expected, bound = on_card.reference(case, eager, steps=7)
        steps["whole"] = 0
        assert_matches(lambda: case.sample(fast, steps=7), expected, tolerance=bound)
        assert steps["whole"] >= 3 and not on_card.leftovers(eager)
        return expected, bound

    with on_card.loaded(family, None if "fp8" in family else torch.float16, dynamic=dynamic) as case:
        fast = compiled(case.model, mode="reduce-overhead")
        plain, _ = check_whole(case.model, fast)
        patched, bound = check_whole(with_lora(case.model, 2.0), with_lora(fast, 2.0))
        assert relative_error(patched, plain) > 3 * bound
        assert sum(traces.links_made for traces in DEFAULT.entries.every()) == 1


@pytest.mark.wide
def test_a_unet_is_replayed_block_by_block_around_a_patch_that_keeps_state(steps):
    def patched(model):
        seen, model = [], model.clone()

        def patch(arguments):
            seen.append(1)
            return arguments | {"h": arguments["h"] * (1 + len(seen) / 4)}

        model.set_model_middle_block_after_patch(patch)
        return model

    def count(step, *_):
        replays.append(steps["replays"])

    replays = []
    with on_card.loaded("sd15", torch.float16, dynamic=True) as case:
        plain, bound = on_card.reference(case, steps=7)
        expected, fast = (
            case.sample(patched(case.model), steps=7),
            compiled(patched(case.model), mode="reduce-overhead"),
        )
        assert_matches(lambda: case.sample(fast, steps=7, callback=count), expected, tolerance=bound)
        assert replays[-1] - replays[-2] > 2 and relative_error(expected, plain) > 3 * bound


def test_weights_that_leave_the_card_end_it_and_cancel_gets_through(steps):
    with on_card.loaded("flux", torch.float16) as case:
        import comfy.model_management as management

        expected, bound = on_card.reference(case, steps=7)
        fast = compiled(case.model, mode="reduce-overhead")

        def evict(step, *_):
            if step == OPENING:
                assert steps["whole"]
                case.model.partially_unload(case.model.offload_device, 2**40)

        assert_matches(lambda: case.sample(fast, steps=7, callback=evict), expected, tolerance=bound)

        def cancel(step, *_):
            steps["whole"] = 0
            management.interrupt_current_processing(step == OPENING)

        with pytest.raises(management.InterruptProcessingException):
            case.sample(fast, steps=7, callback=cancel)
        assert not steps["whole"] and not on_card.leftovers(case.model)


def test_weights_that_are_streamed_are_never_linked(steps):
    with on_card.loaded("flux", torch.float16, share=0.5) as case:
        expected, bound = on_card.reference(case, steps=6)
        fast = compiled(case.model, mode="reduce-overhead")
        assert_matches(lambda: case.sample(fast, steps=6), expected, tolerance=bound)
        assert not any(traces.links_made for traces in DEFAULT.entries.every())
