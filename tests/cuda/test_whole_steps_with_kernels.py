"""`reduce-overhead` with a kernel from outside torch in each block: a whole step is replayed around its calls."""

import copy
from types import SimpleNamespace

import pytest
import torch

import kiln
from devkit.meter import relative_error, warnings_in
from devkit.models import on_card, stacks, with_lora
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.runtime import segments
from kiln.engine.runtime.models import CALLS_PER_RUN

pytestmark = pytest.mark.mock_card

OPENING = 5
# A step's replays, and its calls of the kernel.
WHOLE, BY_BLOCKS = (7, 3), (6, 3)
seen = SimpleNamespace()


def kernel(x, scale):
    """Its state changes after its launch, where no trace sees it."""
    result = torch.from_numpy(x.cpu().numpy()[::-1] * scale).to(x.device)
    seen.calls.append((x if seen.keeps else None, x.cpu()))
    if seen.failures and len(seen.calls) % 3 == 2:
        raise seen.failures.pop()
    return result


class Attending(Residual):
    """Writes into its argument on both sides of the call. A view passes from one side to the other."""

    def forward(self, x):
        gate = self.layer(x).sigmoid()[:, :1]
        x *= 0.9
        x += self.layer(kernel(self.norm(x), 0.5)) * gate
        return x


class Model(Stack):
    def forward(self, x):
        first = x.cos()[1:]
        return super().forward(x * 2)[1:] + first


def replays():
    from devkit.card import control

    return control.counters()["replays"]


@pytest.fixture
def step():
    """Calls a model of three blocks, and gives its replays and the kernel's calls."""
    seen.calls, seen.keeps, seen.failures = [], False, []
    kiln.free_cache()
    model = seeded(Model(Attending(), Attending(), Attending()))
    fast, results = kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"}), []

    def step(failure=None):
        x, before = noise(4, 64, seed=len(results)), replays()
        with counted() as rose:
            expected, calls = model(x), len(seen.calls)
            seen.failures += [failure] if failure else []
            results.append((fast(x), expected))
        assert (rose["graph_calls"], rose["eager_calls"], rose["audit_failures"]) == (3, 0, 0)
        assert rose["call_outs"] == len(seen.calls) - calls and relative_error(*results[-1]) < 1e-5
        assert torch.equal(x, noise(4, 64, seed=len(results) - 1)) and relative_error(*results[0]) < 1e-5
        return replays() - before, rose["call_outs"]

    yield step
    kiln.free_cache()


def test_the_kernel_is_called_as_often_as_without_kiln_also_while_the_step_is_verified_and_audited(step, caplog):
    with counted() as rose:
        counts = [step() for _ in range(CALLS_PER_RUN + OPENING)]
    assert {calls for _, calls in counts} == {3} and counts[OPENING] == counts[-1] == WHOLE
    assert rose["audits"] and not warnings_in(caplog)


def test_what_the_kernel_keeps_is_not_overwritten(step):
    assert [step() for _ in range(OPENING + 1)][-1] == WHOLE
    seen.calls, seen.keeps = [], True
    for _ in range(4):
        step()
    assert len(seen.calls) == 24 and all(torch.equal(kept.cpu(), content) for kept, content in seen.calls)


def test_a_wrong_argument_is_found_without_calling_the_kernel(step, monkeypatch):
    make = segments.Segments._kernel

    def with_wrong_arguments(*args):
        run = make(*args)
        return lambda given, call: run([each * 1.01 for each in given], call)

    monkeypatch.setattr(segments.Segments, "_kernel", with_wrong_arguments)
    counts = [step() for _ in range(OPENING + 3)]
    assert {calls for _, calls in counts} == {3} and counts[-1] == BY_BLOCKS


def test_a_step_that_fails_halfway_starts_again_and_says_so(step, caplog):
    assert [step() for _ in range(OPENING + 1)][-1] == WHOLE
    assert step(torch.OutOfMemoryError("CUDA out of memory"))[1] == 5 and "repeats 2 calls" in caplog.text


@pytest.mark.slow
def test_flux_with_sage_attention_follows_a_lora(monkeypatch, caplog):
    with on_card.loaded("flux", torch.float16) as case:
        import comfy.ldm.modules.attention as attention

        monkeypatch.setattr(attention, "sageattn", stacks.native_attention, raising=False)
        monkeypatch.setattr("comfy.ldm.flux.math.optimized_attention", attention.attention_sage)
        fast, steps, counts = compiled(case.model, mode="reduce-overhead"), OPENING + 2, []
        for eager, model in ((case.model, fast), (with_lora(case.model, 2.0), with_lora(fast, 2.0))):
            expected, bound = on_card.reference(case, eager, steps=steps)

            def sample(model=model):
                return case.sample(model, steps=steps, callback=lambda *_: counts.append(replays()))

            done = assert_matches(sample, expected, tolerance=bound)
            assert counts[-1] - counts[-2] == 2 * done.call_outs / steps + 1
        assert not warnings_in(caplog) and not on_card.leftovers(case.model)
