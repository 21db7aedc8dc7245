"""Choices that are made by timing, with each outcome set on the mock card's clock."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.backends.cuda import choices
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.store.cache import Cache

pytestmark = pytest.mark.mock_card


@pytest.fixture(autouse=True)
def restart(monkeypatch):
    """Each test starts with nothing verified or chosen, and with the graphs that others have built."""
    own, read, write = {}, Cache.read, Cache.write

    def read_own(cache, name):
        return own[name] if name in own else stored if len(stored := read(cache, name) or b"") > 64 else None

    def write_own(cache, name, content):
        write(cache, name, content) if len(content) > 64 else own.update({name: content})

    monkeypatch.setattr(Cache, "read", read_own)
    monkeypatch.setattr(Cache, "write", write_own)
    monkeypatch.setenv("KILN_AUDIT", "off")
    kiln.free_cache()
    yield kiln.free_cache
    kiln.free_cache()


@contextmanager
def launches(cost=lambda launch: 1):
    """Gives the launches' names."""
    from devkit.card import control

    names = []
    with control.clock(lambda launch: names.append(launch.name) or cost(launch)):
        yield names


def costing(**costs):
    return launches(lambda launch: costs.get(launch.name, 0 if launch.name == "copy_" else 10))


def steady_launches(model, fast, x):
    with counted() as rose, launches() as names:
        result = fast(x)
    assert rose["graph_calls"] and not rose["eager_calls"]
    assert relative_error(result, model(x)) < 4 * torch.finfo(x.dtype).eps + 1e-4
    return names


class Attending(Residual):
    def forward(self, x):
        q, k, v = (each.unflatten(-1, (2, 32)).transpose(1, 2).contiguous() for each in (self.layer(x), x, x.cos()))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) + x


def attention_after(timing, context=nullcontext):
    model, x = seeded(Attending()).half(), noise(2, 128, 64).half()
    fast = kiln.compile_module(copy.deepcopy(model))
    with torch.no_grad(), context():
        with timing:
            fast(x)
        (kernel,) = (name for name in steady_launches(model, fast, x) if "attention" in name)
    return kernel.removesuffix("_attention")


@pytest.mark.parametrize(
    ("costs", "winner"),
    [
        ({}, "flash"),
        ({"cudnn_attention": 9.8}, "flash"),
        ({"cudnn_attention": 5}, "cudnn"),
        ({"cudnn_attention": 5, "efficient_attention": 3}, "efficient"),
        ({"flash_attention": 1}, "flash"),
    ],
)
def test_the_fastest_attention_wins_and_is_remembered(costs, winner, restart):
    assert attention_after(costing(**costs)) == winner
    restart()
    assert attention_after(costing(flash_attention=50, efficient_attention=50, cudnn_attention=1)) == winner


def test_an_attention_kernel_that_the_user_chose_stays():
    only = lambda: sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)  # noqa: E731
    assert attention_after(costing(flash_attention=1, cudnn_attention=1), only) == "efficient"


def test_tuning_can_be_switched_off(monkeypatch, restart):
    assert attention_after(costing(cudnn_attention=1)) == "cudnn"
    monkeypatch.setenv("KILN_DISABLE", "tuning")
    restart()
    assert attention_after(costing(cudnn_attention=1)) == "flash"


@pytest.mark.parametrize("fault", [RuntimeError, torch.OutOfMemoryError, "wrong"])
def test_a_candidate_that_fails_or_is_wrong_is_skipped(fault, monkeypatch):
    def attend(kind, *args, original=choices._attend):
        if kind == "cudnn" and fault != "wrong":
            raise fault("it failed")
        return original(kind, *args).mul_(1.02) if kind == "cudnn" else original(kind, *args)

    monkeypatch.setattr(choices, "_attend", attend)
    assert attention_after(costing(cudnn_attention=1, efficient_attention=2)) == "efficient"


def test_slow_candidates_get_one_round():
    timing = costing(flash_attention=900, cudnn_attention=500, efficient_attention=600)
    with timing as names:
        model, x = seeded(Attending()).half(), noise(2, 128, 64).half()
        with counted() as rose:
            kiln.compile_module(model)(x)
    # Its warm-up, and one timing.
    assert names.count("efficient_attention") == 2 and rose["graph_calls"] == 1


@pytest.mark.parametrize(("cost", "has_epilogue"), [(20, False), (12, True)])
def test_a_gelu_is_an_epilogue_where_that_is_faster(cost, has_epilogue):
    layers = nn.Linear(64, 128), nn.GELU("tanh"), nn.Linear(128, 64)
    model, x = seeded(nn.Sequential(*layers)).bfloat16(), noise(2, 24, 64).bfloat16()
    fast = kiln.compile_module(copy.deepcopy(model))
    with torch.no_grad():
        with costing(_addmm_activation=cost):
            fast(x)
        names = steady_launches(model, fast, x)
    assert len(names) == 3 - has_epilogue and ("_addmm_activation" in names) == has_epilogue


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return x + self.layer(F.silu(self.norm(x)))


@pytest.mark.slow
def test_a_mode_that_rules_out_cuda_graphs_captures_none():
    model, x = seeded(Stack(Convolving(), Convolving(), Convolving())), noise(2, 8, 6, 10)
    fast = kiln.compile_module(model, options={"mode": "max-autotune-no-cudagraphs", "sizes": "per-resolution"})
    with counted() as rose, costing(replay=0) as names:
        for _ in range(4):
            fast(x)
    assert rose["graph_calls"] == 12 and "replay" not in names


@pytest.mark.slow
@pytest.mark.parametrize("winner", ["block by block", "replay"])
def test_max_autotune_times_replay(winner, monkeypatch, restart):
    from devkit.card import control
    from kiln.engine.runtime import linked

    def ticking(*args, original=linked._launch):
        control.tick(control.Launch("block by block"))
        return original(*args)

    def served():
        model, x = seeded(Stack(Convolving(), Convolving(), Convolving())), noise(2, 8, 6, 10)
        fast = kiln.compile_module(copy.deepcopy(model), options={"mode": "max-autotune", "sizes": "per-resolution"})
        with torch.no_grad():
            for _ in range(5):
                fast(x)
        return "replay" if "replay" in steady_launches(model, fast, x) else "block by block"

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(linked, "_launch", ticking)
    with launches(lambda launch: {"block by block": 10, "replay": 1 if winner == "replay" else 90}.get(launch.name, 0)):
        assert served() == winner
    assert ("cuda:0 graphs" in DEFAULT.pool_sizes()) == (winner == "replay")
    restart()
    assert served() == winner
