"""When memory is short, a block's token-wise children run on a part of the tokens at a time."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import Stack, counted, noise, seeded
from kiln.engine.runtime import execution
from kiln.engine.trace import token_wise, tracer
from kiln.engine.trace.host import Host

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]
TOKENS = 1101


class Wide(nn.Module):
    def __init__(self, between=F.gelu, inner=256):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(32, 256), nn.Linear(inner, 32), between

    def forward(self, x):
        return self.down(self.between(self.up(x)))


class Block(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.norm, self.child = nn.LayerNorm(32), child

    def forward(self, x):
        x = x + x.mean(-2, keepdim=True)
        return x + self.child(self.norm(x))


def gated(h):
    gate, value = h.chunk(2, -1)
    return F.silu(gate).mul_(value)


TOKEN_WISE = {
    "gelu": Wide,
    "gated": lambda: Wide(gated, 128),
    "normed": lambda: Wide(lambda h: F.layer_norm(h.float(), (256,)).to(h.dtype) * 0.5),
    "flattened": lambda: Wide(lambda h: h.reshape(-1, 256).tanh().view(h.shape)),
    "sequential": lambda: nn.Sequential(nn.Linear(32, 128), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(128, 32)),
}
MIXING = {
    "mean of the tokens": lambda h: h - h.mean(-2, keepdim=True),
    "one scale for all": lambda h: h / h.abs().amax(),
    "softmax over tokens": lambda h: h.softmax(-2),
    "norm over tokens": lambda h: F.layer_norm(h, h.shape[-2:]),
    "by position": lambda h: h * torch.arange(h.size(-2), device=h.device)[:, None],
    "by their number": lambda h: h * h.size(-2) ** -0.5,
    "divided by their number": lambda h: h / h.size(-2),
    "another way for many": lambda h: h.relu() if h.size(-2) > 1000 else h.tanh(),
    "neighbours": lambda h: h + h.roll(1, -2),
    "swapped halves": lambda h: torch.cat([h[:, 500:], h[:, :500]], 1),
    "rows as columns": lambda h: h.view(2, 256, -1).mT,
}


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr("kiln.engine.backends.base.Backend.memory", lambda _: (2**20, 2**34))


@pytest.fixture
def rows_seen(monkeypatch):
    """Of each real product, by Kiln or by the host."""
    from torch.utils._python_dispatch import TorchDispatchMode

    seen, own = [], execution.Compiled.__call__

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "linear" in func.__name__ or "addmm" in func.__name__:
                seen.append((x := args["addmm" in func.__name__]).numel() // x.size(-1))
            return func(*args, **kwargs or {})

    def call(*args):
        with Noting():
            return own(*args)

    monkeypatch.setattr(execution.Compiled, "__call__", call)
    return seen


def parts(child):
    block, x = seeded(Block(child)), noise(2, TOKENS, 32)
    with torch.no_grad():
        return token_wise.parts_of(Host(), block, (x,), {}, tracer.trace(Host(), block, (x,), {}))


@pytest.mark.parametrize("case", TOKEN_WISE)
def test_a_child_that_treats_each_token_by_itself_is_found(case):
    assert parts(TOKEN_WISE[case]()) == ["child"]


@pytest.mark.parametrize("case", MIXING)
def test_a_child_whose_tokens_affect_each_other_is_not(case):
    assert parts(Wide(MIXING[case])) == []


def test_nor_is_one_that_writes_into_its_input_or_is_narrow():
    class Writing(Wide):
        def forward(self, x):
            return super().forward(x.mul_(2))

    class WritingOut(Wide):
        def forward(self, x):
            return self.down(self.up(torch.mul(x.tanh(), x, out=x)))

    assert parts(Writing()) == parts(WritingOut()) == parts(nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 32))) == []


def test_nor_is_one_that_stores_a_tensor():
    class Storing(Wide):
        def forward(self, x):
            self.kept[threading.get_ident()] = hidden = self.up(x)
            return self.down(hidden)

    child = Storing()
    child.kept = {}
    assert parts(child) == []


def run(model, x, calls=2, **options):
    fast = kiln.compile_module(copy.deepcopy(model), options=options)
    with counted() as rose:
        for _ in range(calls):
            assert relative_error(fast(x), model(x)) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (2 * calls, 0)
    assert not any("forward" in vars(each) for each in fast.modules())
    return fast, rose


def test_with_room_nothing_runs_in_chunks(rows_seen):
    run(seeded(Stack(Block(Wide()), Block(Wide()))), noise(2, TOKENS, 32))
    assert set(rows_seen) == {2 * TOKENS}


@pytest.mark.usefixtures("short_of_memory")
def test_without_room_the_graph_does_and_traces_no_more_later(rows_seen):
    model, x = seeded(Stack(Block(Wide()), Block(Wide()))), noise(2, TOKENS, 32)
    fast, _ = run(model, x)
    assert set(rows_seen) == {2 * 276, 2 * 273}
    with counted() as rose:
        fast(x)
    assert (rose["graph_calls"], rose["traces"]) == (2, 0)


@pytest.mark.usefixtures("short_of_memory")
def test_a_child_that_comes_to_mix_its_tokens_runs_whole_again():
    model, x = seeded(Stack(Block(Wide()), Block(Wide()))), noise(2, TOKENS, 32)
    fast, _ = run(model, x, calls=4)
    for each in (model, fast):
        each.blocks[1].child.between = MIXING["mean of the tokens"]
    with counted() as rose:
        assert relative_error(fast(x), model(x)) < 1e-5
    assert rose["graph_calls"] == 2


@pytest.fixture
def fits_only_in_chunks(monkeypatch):
    own = execution.Compiled.__call__

    def call(self, inputs, call):
        if not call.chunks:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return own(self, inputs, call)

    monkeypatch.setattr(execution.Compiled, "__call__", call)


@pytest.mark.usefixtures("fits_only_in_chunks")
def test_a_block_that_runs_out_of_memory_goes_on_in_chunks():
    run(seeded(Stack(Block(Wide()), Block(Wide()))), noise(2, TOKENS, 32))


@pytest.mark.usefixtures("fits_only_in_chunks")
def test_a_failure_in_the_search_leaves_the_block_to_the_host(monkeypatch):
    monkeypatch.setattr(token_wise, "parts_of", lambda *_: 1 / 0)
    model, x = seeded(Stack(Block(Wide()), Block(Wide()))), noise(2, TOKENS, 32)
    with counted() as rose:
        assert torch.equal(kiln.compile_module(copy.deepcopy(model))(x), model(x))
    assert rose["eager_calls"] == 2


@pytest.mark.usefixtures("short_of_memory")
def test_a_search_that_ran_out_of_memory_is_made_again(monkeypatch, rows_seen):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model, x = seeded(Stack(Block(Wide()), Block(Wide()))), noise(2, TOKENS, 32)
    with monkeypatch.context() as patch:
        patch.setattr(token_wise._Prober, "_substitutes", fail)
        run(model, x)
    assert rows_seen[-1] == 2 * TOKENS
    run(model, x)
    assert rows_seen[-1] == 2 * 273


@pytest.mark.usefixtures("short_of_memory")
def test_foreign_code_may_call_the_child_in_another_way(rows_seen):
    class Patched(Block):
        def forward(self, x, patch):
            return super().forward(x) + patch(self.child, x[0, 0])

    def patch(child, row):
        rows.append(row)
        return child(x=row) + child(row)

    model, x, rows = seeded(Stack(Patched(Wide()), Patched(Wide()))), noise(2, TOKENS, 32), []
    with counted() as rose:
        assert relative_error(kiln.compile_module(copy.deepcopy(model))(x, patch), model(x, patch)) < 1e-5
    assert (rose["graph_calls"], rose["call_outs"]) == (2, 2) and 2 * 273 in rows_seen


@pytest.mark.usefixtures("short_of_memory")
@pytest.mark.interpreted(False)
def test_one_compiled_graph_serves_every_length():
    model = seeded(Stack(Block(Wide()), Block(Wide())))
    compiles = [run(model, noise(2, n, 32), 1, sizes="any-size")[1]["compiles"] for n in (TOKENS, 1200, 1502)]
    assert compiles[0] and not any(compiles[1:])
