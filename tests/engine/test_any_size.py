"""One shape-generic graph serves odd sizes, sizes of one, sizes that were equal, and sizes that come as numbers."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kiln
from devkit.meter import loaded_graphs, relative_error
from devkit.toys import Residual, Stack, counted, last_reason, noise, seeded


class Attending(Residual):
    def forward(self, x, context):
        q, k = (each.view(len(x), -1, 2, 32).transpose(1, 2) for each in (self.layer(self.norm(x)), context))
        return x + F.scaled_dot_product_attention(q, k, k).transpose(1, 2).reshape(x.shape)


class Enlarging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.GroupNorm(2, 16), nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x, size):
        return self.layer(F.interpolate(F.silu(self.norm(x)), size=size))


class Smoothing(Enlarging):
    def forward(self, x):
        return self.layer(F.interpolate(x, scale_factor=0.5, mode="bilinear", align_corners=True))


class Squeezing(Residual):
    def forward(self, x):
        return super().forward(x).squeeze(1).sum(1)


class Cropping(Residual):
    def forward(self, x):
        return super().forward(x)[:, :2].sum(1) + x[:, 1:].sum(1)


def new_graphs(block, calls):
    """How many each call has compiled or loaded."""
    kiln.free_cache()
    eager = seeded(Stack(block))
    model, counts = kiln.compile_module(copy.deepcopy(eager), options={"sizes": "any-size"}), []
    for arguments in calls:
        with counted() as rose:
            assert relative_error(model(*arguments), eager(*arguments)) < 1e-4
        assert (rose["graph_calls"], rose["eager_calls"]) == (1, 0), last_reason()
        counts.append(rose["compiles"] + rose["disk_loads"])
    return counts


def test_sizes_that_were_equal_or_one_may_become_anything():
    sizes = [(1, 6, 6), (1, 7, 3), (3, 5, 9), (2, 1, 4), (4, 4, 1), (1, 1, 1), (17, 2, 2)]
    calls = [(noise(batch, rows, 64), noise(batch, others, 64, seed=1)) for batch, rows, others in sizes]
    assert new_graphs(Attending(), calls) == [1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("kind", [torch.Size, list])
def test_a_size_that_comes_as_numbers_is_a_size_too(kind):
    sizes = [(2, 8, 8), (1, 7, 5), (3, 13, 2), (2, 1, 9), (20, 3, 3)]
    calls = [(noise(batch, 16, -(-h // 2), -(-w // 2)), kind((h, w))) for batch, h, w in sizes]
    assert new_graphs(Enlarging(), calls) == [1, 0, 0, 0, 0]


def test_an_operator_that_is_special_at_one_still_takes_any_batch():
    sizes = [(1, 6, 8), (1, 10, 12), (3, 5, 9), (1, 2, 8)]
    assert new_graphs(Smoothing(), [(noise(batch, 16, h, w),) for batch, h, w in sizes]) == [1, 0, 0, 1]


@pytest.mark.parametrize("block", [Squeezing, Cropping])
def test_a_size_of_one_that_changes_the_meaning_gets_its_own_graph(block):
    assert new_graphs(block(), [(noise(3, rows, 64),) for rows in (5, 1, 7)]) == [1, 1, 0]


@pytest.mark.interpreted
def test_a_size_is_verified_only_if_something_about_it_is_new(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    kiln.free_cache()
    model = kiln.compile_module(seeded(Stack(Residual())), options={"sizes": "any-size"})

    def verifications(*shape):
        with counted() as rose:
            model(noise(*shape, 64))
        assert rose["graph_calls"] == 1
        return rose["verifications"]

    assert [verifications(2, rows) for rows in (64, 96, 72, 100, 65, 99, 256, 257, 1)] == [1, 0, 1, 0, 1, 0, 1, 0, 1]
    assert [verifications(1, 96), verifications(1, 65), verifications(1, 1)] == [1, 0, 1]


@pytest.mark.interpreted
@pytest.mark.parametrize("is_hit", [lambda n: n == 1, lambda n: n % 2, lambda n: n % 16 > 0, lambda n: n > 64])
def test_a_graph_that_is_wrong_at_some_kind_of_size_never_gives_a_result(is_hit, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_AUDIT", "off")
    kiln.free_cache()
    eager = seeded(Stack(Residual()))
    model = kiln.compile_module(copy.deepcopy(eager), options={"sizes": "any-size"})
    with counted() as rose:
        model(noise(2, 32, 64))
        (generic,) = loaded_graphs()
        kernel = generic.kernel
        generic.kernel = lambda inputs: [each * (1 + is_hit(each.size(1))) for each in kernel(list(inputs))]
        for rows in random.Random(0).sample([1, 16, 20, 33, 48, 80], 6):
            x = noise(2, rows, 64)
            assert relative_error(model(x), eager(x)) < 1e-5
    assert rose["graph_calls"] and rose["fallbacks"] == 1 and "wrong result" in last_reason()
    kiln.free_cache()
