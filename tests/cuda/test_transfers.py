"""Weights that come to the card for each block call: their streams, the look-ahead, and failures on the way."""

import functools
import pkgutil
import random
import sys

import pytest
import torch

import kiln
from devkit.matrix import wide
from devkit.meter import loaded_graphs, relative_error
from devkit.models import on_card
from devkit.models.checks import assert_matches, compiled, counting
from kiln.engine.compile import look_ahead
from kiln.engine.compile.jobs import Job
from kiln.engine.runtime.dispatch import Dispatcher
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.store.cache import Cache

BOTH = pytest.mark.parametrize("dynamic", [True, False], ids=["dynamic", "static"])


@pytest.mark.mock_card
@BOTH
def test_transfers_use_the_hosts_offload_streams(dynamic, monkeypatch):
    from devkit.card import control

    # An audit fetches its block's weights a second time.
    monkeypatch.setenv("KILN_AUDIT", "off")

    def uploads(model):
        before = control.counters()
        case.sample(model)
        rose = control.counters() - before
        return rose["side_uploads"], rose["uploads"]

    with on_card.loaded("flux", torch.float16, dynamic=dynamic, share=0) as case:
        (expected, bound), fast = on_card.reference(case), compiled(case.model)
        assert_matches(lambda: case.sample(fast), expected, tolerance=bound)
        assert uploads(fast) == (eager := uploads(case.model)) and eager[0] > 40


@pytest.mark.mock_card
@pytest.mark.parametrize(
    ("dynamic", "wait"), [(True, "comfy.model_management.sync_stream"), (False, "torch.cuda.Stream.wait_stream")]
)
def test_a_wait_that_kiln_left_out_would_show(dynamic, wait, monkeypatch, races):
    """The first makes the graph wait for its weights, and the second makes their freeing wait for the graph."""
    with on_card.loaded("flux", torch.float16, dynamic=dynamic, share=0) as case:
        case.sample(compiled(case.model))
        assert not races()
        original = pkgutil.resolve_name(wait)
        # An audit would see it too, and withdraw graphs that later tests use.
        monkeypatch.setenv("KILN_AUDIT", "off")

        def not_for_kiln(*args):
            if not sys._getframe(1).f_globals["__name__"].startswith("kiln."):
                original(*args)

        monkeypatch.setattr(wait, not_for_kiln)
        case.sample(compiled(case.model, on_failure="fall back"))
        assert races()


@BOTH
@pytest.mark.parametrize("family", ["flux", *wide("sd15", "ltx2")])
def test_the_look_ahead_reaches_the_end_of_a_model_whose_weights_are_cast(family, dynamic, monkeypatch):
    class Stop(BaseException):
        pass

    def look_and_stop(self, examples, run=look_ahead.LookAhead.run):
        raise Stop(run(self, examples))

    asked = []
    kiln.free_cache()
    monkeypatch.setattr(look_ahead.LookAhead, "run", look_and_stop)
    job = object.__new__(Job)
    monkeypatch.setattr(look_ahead.Resolver, "request", lambda self, block, *_: asked.append(block) or job)
    with on_card.loaded(family, torch.float16, dynamic=dynamic, share=0, lora=True) as case:
        expected = case.sample()
        with pytest.raises(Stop, match="True"):
            case.sample(compiled(case.model))
        on_card.end_node()
        assert len(asked) > 5 and not on_card.leftovers(case.model)
        assert torch.equal(case.sample(), expected)


@pytest.fixture
def without_marks(monkeypatch):
    """An empty entry of the cache says that a graph has been verified."""
    kiln.free_cache()
    monkeypatch.setattr(Cache, "read", lambda self, name, read=Cache.read: read(self, name) or None)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.5])
def test_blocks_that_the_host_prefetches_get_their_lora_once(share, without_marks):
    """Tracing, verifying and looking ahead all cast weights, while the host's one transfer is waiting for its block."""
    with on_card.loaded("ltx2", torch.float16, share=share, lora=True) as case:
        import comfy.model_prefetch

        expected, bound = on_card.reference(case)
        on_card.end_node()
        assert assert_matches(lambda: case.sample(compiled(case.model)), expected, tolerance=bound).verifications
        assert comfy.model_prefetch.PREFETCH_QUEUES and not on_card.leftovers(case.model)


# What Kiln calls in the host, and what that calls in turn before and after it has changed any state.
HOST_CALLS = {
    "comfy.ops": "cast_bias_weight uncast_bias_weight cast_modules_with_vbar resolve_cast_module_with_vbar",
    "comfy.model_prefetch": "cleanup_prefetched_modules",
    "comfy.model_management": "sync_stream current_stream get_offload_stream device_supports_non_blocking "
    "cast_to_gathered throw_exception_if_processing_interrupted",
    "comfy.model_patcher.LowVramPatch": "__call__ prepare clear_prepared",
    "comfy.float": "stochastic_rounding",
    "comfy_aimdo.model_vbar": "vbar_fault vbar_unpin",
}


class Faults:
    """Numbers the calls into the host that are made inside a block call, and fails the chosen one."""

    def __init__(self, monkeypatch):
        self.calls, self.chosen, self.error, self._depth = [], None, ValueError, 0
        for holder, names in HOST_CALLS.items():
            for name in names.split():
                monkeypatch.setattr(f"{holder}.{name}", self._failing(name, pkgutil.resolve_name(f"{holder}.{name}")))
        monkeypatch.setattr(Dispatcher, "call", self._counting(Dispatcher.call))

    def _counting(self, function):
        def call(*args):
            self._depth += 1
            try:
                return function(*args)
            finally:
                self._depth -= 1

        return call

    def _failing(self, name, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            if self._depth:
                self.calls.append(name)
                if len(self.calls) - 1 == self.chosen:
                    raise self.error("injected")
            return function(*args, **kwargs)

        return call


@pytest.mark.wide
@pytest.mark.parametrize(("family", "dynamic"), [("flux", True), ("flux", False), ("ltx2", True)])
def test_an_exception_in_any_call_into_the_host_leaves_nothing_behind(family, dynamic, monkeypatch, without_marks):
    # Audits take the blocks in turn, so a run would make other calls than the one before it.
    monkeypatch.setenv("KILN_AUDIT", "off")
    with on_card.loaded(family, torch.float16, dynamic=dynamic, share=0.5, lora=True) as case:
        expected, bound = on_card.reference(case, steps=1)
        fast, faults, choose = compiled(case.model, on_failure="fall back"), Faults(monkeypatch), random.Random(0)
        case.sample(fast, steps=1)
        graphs = loaded_graphs()

        def attempt(is_cold, chosen=None, error=ValueError):
            if is_cold:
                DEFAULT.entries.clear()
                for graph in graphs:
                    graph.passed.clear()
            # The resident layers come over again, and get their LoRA in this run.
            for layer in on_card.layers(case.model):
                layer._v_signature = None
            faults.calls, faults.chosen, faults.error = [], chosen, error
            where = f"call {chosen} of a {'cold' if is_cold else 'warm'} run"
            with counting() as done:
                try:
                    assert relative_error(case.sample(fast, steps=1), expected) < bound, where
                except error as raised:
                    assert "injected" in str(raised)
                    # Only what the host would raise for Cancel, or a real Ctrl-C, may end the run.
                    assert error is KeyboardInterrupt or faults.calls[chosen].startswith("throw_"), where
            assert chosen is None or len(faults.calls) > chosen
            assert not done.compiles and (chosen is not None or (done.graph_calls and not done.eager_calls))
            on_card.end_node()
            assert not on_card.leftovers(case.model), where
            assert torch.equal(case.sample(steps=1), expected), where
            return list(faults.calls)

        for is_cold in (True, False):
            if not is_cold:
                # The last run may have been cut short, with some blocks not traced.
                attempt(is_cold)
            calls = attempt(is_cold)
            assert {"cast_bias_weight", "uncast_bias_weight", "__call__"} <= set(calls)
            for name in sorted(set(calls)):
                place = choose.choice([number for number, called in enumerate(calls) if called == name])
                attempt(
                    is_cold, place, choose.choice([ValueError, ValueError, torch.OutOfMemoryError, KeyboardInterrupt])
                )
        attempt(is_cold=True)


@pytest.mark.parametrize("copy", range(3))
def test_a_copy_in_ram_that_was_left_half_full_is_not_used(copy, monkeypatch):
    with on_card.loaded("flux", torch.float16, share=0, lora=True) as case:
        expected, bound = on_card.reference(case, steps=1)
        fast, faults = compiled(case.model), Faults(monkeypatch)
        case.sample(fast, steps=1)

        def attempt():
            on_card.end_node()
            case.model.partially_unload_ram(1e30)
            faults.calls, faults.error = [], torch.OutOfMemoryError
            assert_matches(lambda: case.sample(fast, steps=1), expected, tolerance=bound)

        attempt()
        faults.chosen = [number for number, name in enumerate(faults.calls) if name == "cast_to_gathered"][copy]
        attempt()


@pytest.mark.interpreted
def test_weights_from_a_file_reach_the_card_while_the_host_holds_a_prefetch(monkeypatch):
    """The shortage drops the copies in RAM, so the retry reads the file."""
    with on_card.loaded("ltx2", torch.float16, share=0.5, lora=True) as case:
        import comfy.float

        from kiln.engine.hosts.comfy import transfers

        (expected, bound), fast = on_card.reference(case, steps=1), compiled(case.model)
        case.sample(fast, steps=1)
        shortages, own = [torch.OutOfMemoryError("injected")], comfy.float.stochastic_rounding

        def rounding(*args, **named):
            if shortages and transfers._prefetched({0}):
                raise shortages.pop()
            return own(*args, **named)

        monkeypatch.setattr(comfy.float, "stochastic_rounding", rounding)
        monkeypatch.setenv("KILN_AUDIT", "off")
        for layer in on_card.layers(case.model):
            layer._v_signature = None
        assert_matches(lambda: case.sample(fast, steps=1), expected, tolerance=bound)
        on_card.end_node()
        assert not shortages and torch.equal(case.sample(steps=1), expected)


@pytest.mark.mock_card
@BOTH
def test_the_next_blocks_weights_arrive_while_this_one_runs(dynamic, monkeypatch):
    from devkit.card import control

    monkeypatch.setenv("KILN_AUDIT", "off")

    def overlapped_share():
        before = control.counters()
        assert_matches(lambda: case.sample(fast), expected, tolerance=bound)
        rose = control.counters() - before
        return rose["overlapped_bytes"] / (rose["overlapped_bytes"] + rose["serial_bytes"])

    with on_card.loaded("flux", torch.float16, dynamic=dynamic, share=0, lora=True) as case:
        import comfy.model_management as management

        (expected, bound), fast = on_card.reference(case), compiled(case.model)
        case.sample(fast)
        if not dynamic:
            # The card is as full as the user allows.
            with monkeypatch.context() as patch:
                patch.setattr(management, "extra_reserved_memory", management.get_free_memory)
                assert overlapped_share() < 0.1
        # The card counts those that pass a Triton kernel, and the layer before the first large block has none.
        assert overlapped_share() > 0.6
        monkeypatch.setenv("KILN_DISABLE", "overlap, never-slower")
        assert overlapped_share() < 0.1
