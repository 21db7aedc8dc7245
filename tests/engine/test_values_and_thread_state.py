"""Blocks that keep sizes in tensors or state for their thread, and models that do what no graph could."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, last_reason, noise, seeded

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


def both(model):
    model = seeded(model)
    return copy.deepcopy(model), kiln.compile_module(model, options={"sizes": "per-resolution"})


def integers(*values):
    return torch.tensor(values, device=DEVICE)


class Segments(Residual):
    def lengths(self, x, sizes):
        return sizes.prod(-1).tolist()

    def forward(self, x, sizes):
        return torch.cat([self.layer(part).softmax(0) for part in x.split(self.lengths(x, sizes))])


class WritesThroughAView(Segments):
    def lengths(self, x, sizes):
        lengths = sizes.prod(-1)
        lengths[0].sub_(1)
        lengths[1:] += 1
        return lengths.tolist()


class ListsItsData(Segments):
    def lengths(self, x, sizes):
        (first,) = (x[:, :1] > 0).sum(0).tolist()
        return [first, len(x) - first]


@pytest.mark.parametrize("block", [Segments, WritesThroughAView])
def test_sizes_in_a_tensor_are_guarded_by_value(block):
    (plain, model), x, sizes = both(Stack(block(), block())), noise(12, 64), integers([2, 2], [2, 4])
    with counted() as rise:
        # Enough calls for a quick guard, and then the same tensor with other values.
        for values in [[[2, 2], [2, 4]]] * 5 + [[[3, 3], [1, 3]], [[2, 2], [2, 4]]]:
            sizes.copy_(integers(*values))
            assert relative_error(model(x, sizes), plain(x, sizes)) < 1e-5
    assert (rise["graph_calls"], rise["fallbacks"], rise["compiles"]) == (14, 0, 2)


def test_integers_that_follow_from_activations_are_left_to_the_host():
    (plain, model), sizes = both(Stack(ListsItsData(), ListsItsData())), integers(0)
    with counted() as rise:
        for x in (noise(12, 64, seed=seed) for seed in range(3)):
            assert relative_error(model(x, sizes), plain(x, sizes)) < 1e-5
    assert rise["eager_calls"] == 6 and "tensor's values" in last_reason()


class Memo:
    def __init__(self):
        self.results = {}

    def __call__(self, key, compute):
        if key not in self.results:
            self.results[key] = compute()
        return self.results[key]


class Memoises(Residual):
    def forward(self, x, memo):
        return memo("scale", lambda: x.std(0)) * self.layer(x)


def test_the_block_that_fills_a_memo_does_not_take_those_that_read_it_to_the_host():
    plain, model = both(Stack(Memoises(), Memoises(), Memoises()))
    with counted() as rise:
        for x in (noise(12, 64, seed=seed) * (1 + seed) for seed in range(4)):
            assert relative_error(model(x, Memo()), plain(x, Memo())) < 1e-5
    assert rise["eager_calls"] == 4 and rise["graph_calls"] >= 8


class Causal(Residual):
    """Takes a long input in pieces, as a video's VAE does."""

    def __init__(self):
        super().__init__()
        self.tails = {}

    def key(self):
        return threading.get_ident()

    def forward(self, x):
        tail, _ = self.tails.get(self.key(), (torch.zeros_like(x[:1]), False))
        self.tails[self.key()] = (x[-1:], True)
        return self.layer(x + torch.cat([tail, x[:-1]]))


class HoldsTheFunction(Causal):
    def __init__(self):
        super().__init__()
        self.key = threading.get_ident


class SharesItsState(Causal):
    def key(self):
        return threading.get_ident() * 0


@pytest.mark.parametrize("block", [Causal, HoldsTheFunction])
def test_state_under_the_threads_id_goes_from_call_to_call_and_stays_each_threads_own(block):
    plain, model = both(Stack(block(), block()))

    def piece(seed):
        with torch.no_grad():
            return relative_error(model(x := noise(4, 64, seed=seed)), plain(x))

    with counted() as rise, ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        turns = [first] * 5 + [second, first, second, second, first]
        assert max(thread.submit(piece, seed).result() for seed, thread in enumerate(turns)) < 1e-5
    assert (rise["graph_calls"], rise["fallbacks"], rise["compiles"]) == (20, 0, 2)
    for actual, expected in zip(model.blocks, plain.blocks, strict=True):
        assert actual.tails.keys() == expected.tails.keys()
        assert all(relative_error(actual.tails[key][0], tail) < 1e-5 for key, (tail, _) in expected.tails.items())


def test_state_under_any_other_key_is_left_to_the_host():
    plain, model = both(Stack(SharesItsState(), SharesItsState()))
    with counted() as rise:
        for x in (noise(4, 64, seed=seed) for seed in range(3)):
            assert relative_error(model(x), plain(x)) < 1e-5
    assert rise["eager_calls"] == 6 and "keeps state" in last_reason()


def test_a_patch_that_keeps_state_for_its_thread_is_called_out_to():
    def hook(tails):
        def add_tail(layer, args, result):
            tail, tails[threading.get_ident()] = tails.get(threading.get_ident(), 0), result * 2
            return result + tail

        return add_tail

    plain, model = both(Stack(Residual(), Residual()))
    for block in (*plain.blocks, *model.blocks):
        block.layer.register_forward_hook(hook({}))
    with counted() as rise:
        for x in (noise(4, 64, seed=seed) for seed in range(3)):
            assert relative_error(model(x), plain(x)) < 1e-5
    assert (rise["graph_calls"], rise["call_outs"], rise["fallbacks"]) == (6, 6, 0)


def test_looking_ahead_does_not_give_one_blocks_settings_to_another():
    class Scaled(Residual):
        def forward(self, x):
            return self.layer(x) * self.layer.scale

    def double(layer, args):
        layer.scale = 2

    plain, model = both(Stack(Scaled(), Scaled()))
    for first, second in (plain.blocks, model.blocks):
        first.layer.scale = second.layer.scale = 1
        first.layer.register_forward_pre_hook(double)
    with counted() as rise:
        assert relative_error(model(x := noise(4, 64)), plain(x)) < 1e-5
    assert rise["graph_calls"] == 2 and [block.layer.scale for block in model.blocks] == [2, 1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.ModuleList([Residual(), Residual()]), nn.ModuleList([Residual(32), Residual(32)])

    def forward(self, x, step):
        return self.last[0](self.between(self.first[0](x), step)[:, :32].contiguous())


class KeepsItsResult(Model):
    def between(self, x, step):
        self.latest = x
        return self.latest


class ReadsItsStep(Model):
    def between(self, x, step):
        return x[: int(step * 4)] if step > 0.5 else x


class Counts(Model):
    def between(self, x, step):
        return x[: torch.bincount(torch.zeros(5, dtype=torch.long, device=x.device)).max().item()]


class Routes(Model):
    def between(self, x, step):
        mixed, chosen = torch.zeros_like(x), torch.arange(len(x), device=x.device) + x[:, 0].tanh() > 2.5
        mixed[chosen] = self.first[1](x[chosen])
        return x + mixed


@pytest.mark.parametrize(("kind", "graphs"), [(KeepsItsResult, 2), (ReadsItsStep, 2), (Counts, 2), (Routes, 3)])
def test_looking_ahead_gets_past_what_no_graph_could_do_and_builds_nothing_in_vain(kind, graphs, monkeypatch):
    from kiln.engine.compile.look_ahead import LookAhead

    walks = []

    def noting(self, examples, run=LookAhead.run):
        walks.append((run(self, examples), len(self._resolver.jobs), "latest" in vars(self._root)))

    monkeypatch.setattr(LookAhead, "run", noting)
    (plain, model), x, step = both(kind()), noise(12, 64), torch.tensor(0.75, device=DEVICE)
    with counted() as rise:
        assert relative_error(model(x, step), plain(x, step)) < 1e-5
    assert walks[0] == (True, 2, False)
    assert rise["graph_calls"] == rise["compiles"] == graphs


class PlacesItsTail(Residual):
    def forward(self, x, tails, place):
        tail, tails[place[0]] = tails[place[0]], x[-1:] * 2
        place[0] += 1
        return self.layer(x if tail is None else x + tail)


def test_looking_ahead_follows_a_counter_that_blocks_advance(monkeypatch):
    from kiln.engine.compile.look_ahead import LookAhead

    walks = []

    def noting(self, examples, run=LookAhead.run):
        walks.append((run(self, examples), len(self._resolver.jobs)))

    monkeypatch.setattr(LookAhead, "run", noting)
    (plain, model), x = both(Stack(PlacesItsTail(), PlacesItsTail())), noise(4, 64)
    with counted() as rise:
        assert relative_error(model(x, [None, x[:1] + 1], [0]), plain(x, [None, x[:1] + 1], [0])) < 1e-5
    assert walks[0] == (True, 2) and rise["graph_calls"] == rise["compiles"] == 2


def test_looking_ahead_does_not_advance_a_global_counter():
    place, x = [0], noise(4, 64)

    class Placing(Stack):
        def forward(self, x):
            return super().forward(x, [None, x[:1] + 1, None, None], place)

    plain, model = both(Placing(PlacesItsTail(), PlacesItsTail()))
    with counted() as rise:
        result, (ended_at,), place[0] = model(x), place, 0
        assert relative_error(result, plain(x)) < 1e-5
    assert (ended_at, rise["graph_calls"]) == (2, 2)


class DividesSizes(Residual):
    def forward(self, x):
        rows, columns, _ = x.shape
        return self.layer(x) / ((rows * columns + columns) // (2 * columns))


def test_sizes_that_sympy_has_to_simplify_get_a_graph_for_any_size():
    plain = seeded(Stack(DividesSizes(), DividesSizes()))
    model = kiln.compile_module(copy.deepcopy(plain), options={"sizes": "any-size"})
    with counted() as rise:
        for x in (noise(3, 4, 64), noise(7, 6, 64)):
            assert relative_error(model(x), plain(x)) < 1e-5
    assert (rise["graph_calls"], rise["compiles"]) == (4, 1)
