"""`reduce-overhead` for a block with a call-out: its pieces are replayed, and the call is made between them."""

import copy

import pytest
import torch

import kiln
from devkit.meter import relative_error, warnings_in
from devkit.models import on_card, stacks
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.backends.cuda import replay
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.mock_card


class Kernel:
    """What the kernel below has seen, and whether it keeps its argument."""

    addresses, kept, keeps = [], [], False


def kernel(x):
    values = x.cpu().numpy()
    Kernel.addresses.append(x.data_ptr())
    if Kernel.keeps:
        Kernel.kept.append((x.detach(), x.cpu()))
    return torch.from_numpy(values[::-1].copy()).to(x.device)


class Calling(Residual):
    """`gate` passes from one piece to the next."""

    def forward(self, x):
        gate = self.layer(x).sigmoid()
        return x + self.layer(kernel(self.norm(x))) * gate


def counters():
    from devkit.card import control

    return control.counters()


@pytest.fixture
def step(caplog, monkeypatch):
    """Calls a model of three blocks, and gives what the card has counted."""
    monkeypatch.setenv("KILN_DISABLE", "runs")
    Kernel.addresses, Kernel.kept, Kernel.keeps = [], [], False
    kiln.free_cache()
    model = seeded(Stack(Calling(), Calling(), Calling()))
    fast, results = kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"}), []

    def step():
        x = noise(4, 64, seed=len(results))
        with counted() as rose:
            expected, before = model(x), counters()
            Kernel.addresses.clear()
            results.append((fast(x), expected))
        counts = counters() - before
        assert (rose["graph_calls"], rose["eager_calls"], len(Kernel.addresses)) == (3, 0, 3)
        assert all(relative_error(*pair) < 1e-5 for pair in results) and not warnings_in(caplog)
        return counts

    for _ in range(4):
        step()
    yield step
    kiln.free_cache()


def test_pieces_are_replayed_and_the_kernel_reads_their_results_where_they_lie(step):
    counts = step()
    assert (counts["replays"], counts["triton"], counts["captures"]) == (6, 0, 0)
    staging = DEFAULT.backend(torch.device("cuda", 0))._replayer._pool.staging
    assert len(set(Kernel.addresses)) == 1 and 0 <= Kernel.addresses[0] - staging._address < staging.size
    assert staging.size <= 4 * noise(4, 64).nbytes


def test_a_replay_never_overwrites_what_a_kernel_has_kept(step):
    Kernel.keeps = True
    for _ in range(6):
        step()
    DEFAULT.empty_pool()
    assert len(Kernel.kept) == 36 and all(torch.equal(kept.cpu(), content) for kept, content in Kernel.kept)


def test_the_pool_may_be_emptied_between_two_pieces(step, monkeypatch):
    run = replay.Replayed.__call__

    def then_empty(*args):
        outputs = run(*args)
        DEFAULT.empty_pool()
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(replay.Replayed, "__call__", then_empty)
        assert step()["replays"] == 1
    assert [step() for _ in range(4)][-1]["replays"] == 6


def test_the_audit_takes_the_replays_of_pieces(step, monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "all")
    assert step()["replays"] >= 12


@pytest.mark.parametrize("share", [1, 0.5])
def test_wan_with_an_attention_override_and_a_lora(share, caplog):
    with on_card.loaded("wan", torch.float16, share=share, lora=True) as case:
        case.model = stacks.with_attention_override(case.model)
        expected, bound = on_card.reference(case, steps=5)
        fast, replays = compiled(case.model, mode="reduce-overhead"), []

        def sample():
            return case.sample(fast, steps=5, callback=lambda *_: replays.append(counters()["replays"]))

        done = assert_matches(sample, expected, tolerance=bound)
        assert replays[-1] - replays[-2] > (done.call_outs / 5 if share == 1 else 0) and not warnings_in(caplog)
        on_card.end_node()
        assert not on_card.leftovers(case.model)
