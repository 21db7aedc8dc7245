"""What a call-out is passed is compared as a sketch, which is small and still shows one wrong token, column or tile."""

import math

import pytest
import torch
from torch import nn

import kiln
from devkit.toys import DEVICE, counted, last_reason, noise, seeded
from kiln.engine.callouts.sketch import sketch
from kiln.engine.ir import distance
from kiln.engine.runtime import compare
from kiln.engine.runtime.engine import DEFAULT

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]

TOKENS, HEADS, WIDTH = 2050, 8, 128
# By token, head and channel.
PLACES = {
    "token": (-1,),
    "token of a head": (1001, 3),
    "column": (slice(None), 5, 77),
    "tile": (slice(60, 68), 7, slice(12, 20)),
}
DAMAGES = torch.zeros_like, torch.neg, lambda part: part * 2, lambda part: part + 1, lambda part: part.flip(0)


def kernel(q):
    """Its result shows nothing of its argument."""
    return torch.from_numpy(q[:1, :, :1].float().cpu().numpy() * 0).to(q)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, HEADS * WIDTH)

    def forward(self, x):
        q = self.layer(x).unflatten(-1, (HEADS, WIDTH)).transpose(1, 2)
        return x + kernel(q).mean()


@pytest.mark.parametrize("where", [None, *PLACES])
def test_verification_catches_a_wrong_part_of_the_queries_in_an_eighth_of_their_bytes(where, monkeypatch):
    def change(result):
        if where and result.numel() == TOKENS * HEADS * WIDTH:
            result.view(TOKENS, HEADS, WIDTH)[PLACES[where]] = 0
        return result

    def load(artifact):
        piece = type(backend).load(backend, artifact)
        return lambda inputs: [change(each) for each in piece(inputs)]

    def eager(*args):
        expected = host(*args)
        sizes.append(sum(each.nbytes for each in expected))
        return expected

    host, sizes = compare.Comparison._eager, []
    monkeypatch.setattr(compare.Comparison, "_eager", eager)
    monkeypatch.setattr(backend := DEFAULT.backend(DEVICE), "load", load)
    block, x = kiln.compile_module(seeded(Attending()).bfloat16()), noise(1, TOKENS, 8).bfloat16()
    with counted() as rose:
        assert torch.equal(block(x), x)
    assert (rose["verifications"], rose["graph_calls"]) == (1, not where)
    assert not where or "wrong result" in last_reason()
    assert max(sizes) - x.nbytes < TOKENS * HEADS * WIDTH * 2 / 7.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sketch_tells_damage_from_rounding_in_any_layout(dtype):
    def worst(queries):
        return distance.between(sketch(queries.transpose(0, 1))[0], expected).worst

    exact = noise(TOKENS, HEADS, WIDTH)
    other = (exact * (1 + torch.finfo(dtype).eps / 8)).to(dtype)
    expected, _ = sketch(exact.to(dtype).transpose(0, 1).contiguous())
    assert worst(other) <= (floor := distance.last_rounding(dtype).part)
    for place in PLACES.values():
        for damage in DAMAGES:
            wrong = other.clone()
            wrong[place] = damage(wrong[place])
            assert worst(wrong) > 8 * floor


def test_values_that_are_not_finite_show_and_hide_nothing():
    mask = torch.full((1030, 1030), -math.inf, device=DEVICE).triu(1)
    means, largest = sketch(mask)
    assert means.isfinite().all() and largest[:-1].isinf().all()
    mask[5, 6], mask[9, 0] = 0, math.nan
    other, largest = sketch(mask)
    assert not torch.equal(other[5], means[5]) and largest[9].isnan()
