"""The CPU pool, by its own count and by the operating system's."""

import sys

import psutil
import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, counted, noise, seeded
from kiln.engine.backends.cpu import pool
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu" or sys.platform != "linux", reason="measures Linux's memory")

MIB = 2**20


def pool_bytes():
    return kiln.status()["pool"]["bytes"]


@pytest.fixture
def model():
    model = kiln.compile_module(seeded(Residual()), options={"sizes": "any-size"})
    with torch.no_grad():
        model(noise(2**17, 64))
    DEFAULT.empty_pool()
    return model


def test_it_grows_to_the_largest_need_and_not_to_the_sum(model):
    with counted() as rise:
        model(noise(2**17, 64))
        largest = pool_bytes()
        for rows in (2**16, 2**17 - 999, 2**15):
            model(noise(rows, 64))
    assert rise["graph_calls"] == 4
    assert largest >= 32 * MIB
    assert pool_bytes() <= largest + MIB


def test_a_later_step_faults_no_memory_in_and_freeing_gives_it_back(model):
    x, process = noise(2**17, 64), psutil.Process()
    with counted() as rise:
        model(x)
        resident = process.memory_info().rss
        result = model(x)
        assert process.memory_info().rss < resident + 8 * MIB
        del result
        held = pool_bytes()
        assert DEFAULT.empty_pool() == held >= 32 * MIB
    assert (rise["graph_calls"], rise["pool_frees"]) == (2, 1)
    assert pool_bytes() == 0
    assert process.memory_info().rss < resident - 0.9 * held


def test_results_outlive_later_calls_and_the_freeing_of_the_pool(model):
    inputs = [noise(2**15, 64, seed=seed) for seed in range(3)]
    with counted() as rise:
        results = [model(x) for x in inputs]
        kiln.free_cache()
        kiln.uncompile_module(model)
        assert all(relative_error(result, model(x)) < 1e-5 for result, x in zip(results, inputs, strict=True))
    assert rise["graph_calls"] == 3


def test_tensors_made_outside_graphs_are_not_the_pools(model):
    with counted() as rise:
        kept = model(noise(2**15, 64))
        before = pool_bytes()
        torch.ones(8 * MIB)
    assert rise["graph_calls"] == 1
    assert pool_bytes() == before
    assert kept.isfinite().all()


def test_idle_pages_make_way_for_a_large_tensor_of_the_hosts(model):
    x = noise(2**19, 64)
    with counted() as rise:
        # The first call verifies.
        model(x)
        kept = model(x)
        expected, before = kept.sum(), pool_bytes()
        torch.ones(16 * MIB)
    assert rise["graph_calls"] == 2
    assert before - pool_bytes() == 64 * MIB
    assert kept.sum() == expected


def test_gaps_too_small_for_a_large_tensor_are_given_up(model):
    with pool.Serving():
        first, second = (torch.ones(64 * MIB, dtype=torch.uint8) for _ in range(2))
        del first
        assert pool_bytes() == 64 * MIB
        third = torch.ones(96 * MIB, dtype=torch.uint8)
    assert pool_bytes() == 0
    assert second.all() and third.all()
