"""A fault in one row, column or tile of a video's result is caught, and one token at a threshold is no fault."""

import random

import pytest
import torch
from torch import nn

import kiln
from devkit.toys import DEVICE, Residual, counted, last_reason, noise, seeded
from kiln.engine.ir import distance
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.trace.host import Host
from kiln.engine.trace.tracer import trace

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]

DAMAGES = {
    "zeroed": torch.zeros_like,
    "negated": torch.neg,
    "doubled": lambda part: part * 2,
    "stale": lambda part: noise(*part.shape, seed=9).to(part.dtype),
}


def spoil(monkeypatch, change):
    """Each graph's first result goes through `change`."""

    def load(artifact):
        kernel = type(backend).load(backend, artifact)
        return lambda inputs: [change(each) for each in kernel(inputs)]

    monkeypatch.setattr(backend := DEFAULT.backend(DEVICE), "load", load)


def place(chance, kind, tokens, width):
    def span(size, length):
        start = chance.choice([0, size - length, chance.randrange(size - length)])
        return slice(start, start + length)

    rows = slice(None) if kind == "column" else span(tokens, 1 if kind == "row" else chance.choice([8, 16]))
    return 0, rows, slice(None) if kind == "row" else span(width, 1 if kind == "column" else chance.choice([8, 16]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["row", "column", "tile"])
def test_damage_is_caught(kind, dtype, monkeypatch):
    chance = random.Random(f"{kind} {dtype}")
    tokens, width = chance.choice([(32760, 32), (14040, 72), (75600, 24)])
    block, x = kiln.compile_module(seeded(Residual(width)).to(dtype)), noise(1, tokens, width).to(dtype)
    where, damage = place(chance, kind, tokens, width), DAMAGES[chance.choice(list(DAMAGES))]

    def change(result):
        result[where] = damage(result[where])
        return result

    spoil(monkeypatch, change)
    with counted() as rose:
        assert torch.equal(block(x), block.forward(x))
    assert (rose["verifications"], rose["graph_calls"]) == (1, 0) and "wrong result" in last_reason()


@pytest.mark.parametrize("shape", [(1, 4680, 1536), (2, 16, 21, 60, 104), (1, 4, 128, 128)])
def test_the_worst_part_tells_damage_from_rounding_at_any_width(shape):
    chance, exact = random.Random(0), noise(*shape)
    for dtype in (torch.bfloat16, torch.float16):
        right, other = exact.to(dtype), (exact * (1 + torch.finfo(dtype).eps / 8)).to(dtype)
        assert distance.agree(other, right)
        for kind, damage in zip(("row", "column", "tile"), chance.sample(list(DAMAGES.values()), 3), strict=True):
            planes = (wrong := other.clone()).view(-1, *shape[-2:])
            where = -1, *place(chance, kind, *shape[-2:])[1:]
            planes[where] = damage(planes[where])
            assert distance.between(wrong, right).worst > 8 * distance.last_rounding(dtype).part


@pytest.mark.parametrize("moves", [False, True])
def test_an_audit_catches_a_row_that_goes_wrong_later(moves, monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "all")
    block, x, rows = kiln.compile_module(seeded(Residual(32)).bfloat16()), noise(1, 32760, 32).bfloat16(), []

    def change(result):
        if rows:
            rows.append(rows[-1] + 100 * moves)
            result[:, rows[-1]] = 0
        return result

    spoil(monkeypatch, change)
    with counted() as rose:
        block(x)
        rows.append(5)
        assert torch.equal(block(x), block.forward(x))
    assert (rose["graph_calls"], rose["audit_failures"]) == (1, 1)


def test_one_token_that_rounding_sends_past_a_threshold_is_no_fault(monkeypatch):
    block, x = kiln.compile_module(seeded(Residual(32)).bfloat16()), noise(1, 32760, 32).bfloat16()
    with torch.no_grad():
        token = block.forward(x)[0, 7]

    def change(result):
        """Only for these very values."""
        result[0, 7] *= -1 if torch.equal(result[0, 7], token) else 1
        return result

    spoil(monkeypatch, change)
    with counted() as rose:
        block(x)
    assert (rose["verifications"], rose["graph_calls"], rose["fallbacks"]) == (1, 1, 0)


class TwoResults(Residual):
    def forward(self, x):
        return (y := super().forward(x)), y.clone()


def test_results_that_share_memory_in_a_graph_alone_are_caught(monkeypatch):
    block, last = kiln.compile_module(seeded(TwoResults())), []
    spoil(monkeypatch, lambda result: last.pop().detach() if last else last.append(result) or result)
    with counted() as rose:
        first, second = block(noise(4, 64))
    assert first.data_ptr() != second.data_ptr() and not rose["graph_calls"] and "share memory" in last_reason()


def to_tf32(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.fixture
def set_precision():
    before = []

    def change(kind, precision):
        before.append((kind, kind.fp32_precision))
        kind.fp32_precision = precision

    yield change
    for kind, precision in before:
        kind.fp32_precision = precision


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32s_rounding_passes_only_where_torch_may_use_it(precision, set_precision, monkeypatch):
    library = torch.backends.cuda if DEVICE.type == "cuda" else torch.backends.mkldnn
    set_precision(library.matmul, precision)
    block = kiln.compile_module(seeded(Residual()))
    spoil(monkeypatch, to_tf32)
    with counted() as rose:
        block(noise(64, 64))
    assert rose["graph_calls"] == (precision == "tf32")


def test_a_convolutions_precision_counts_only_in_a_block_that_has_one(set_precision):
    library = torch.backends.cudnn if DEVICE.type == "cuda" else torch.backends.mkldnn
    set_precision(library.conv, "tf32")
    with torch.no_grad():
        layers = seeded(nn.Conv1d(4, 4, 1)), seeded(nn.Linear(4, 4))
        programs = [trace(Host(), layer, (noise(1, 4, 4),), {}).program for layer in layers]
    assert list(map(distance.last_bit, programs)) == [2**-10, distance.FLOAT32_NOISE]
