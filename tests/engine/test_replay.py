"""The bookkeeping of `reduce-overhead`. On a CPU, a recorder that repeats the work on the same buffers stands in."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.paths import ROOT
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.errors import CompileError
from kiln.engine.runtime import graphs, memory, replay


class RepeatingRecorder:
    bytes = 0

    def __init__(self, device):
        pass

    def capture(self, work):
        work()
        return work

    def busy(self):
        return False

    begin = end = close = busy


@pytest.fixture
def tally(monkeypatch):
    """Counts captures and replays, by the real recorder where there is one."""
    counts = {"captures": 0, "replays": 0, "broken": False}

    class Counting(replay.RECORDERS.get(DEVICE.type, RepeatingRecorder)):
        def capture(self, work):
            counts["captures"] += 1
            launch = super().capture(work)

            def counted_launch():
                counts["replays"] += 1
                if not counts["broken"]:
                    launch()

            return counted_launch

    monkeypatch.setitem(replay.RECORDERS, DEVICE.type, Counting)
    kiln.free_cache()
    yield counts
    kiln.free_cache()


def pair(blocks=2):
    model = seeded(Stack(*(Residual() for _ in range(blocks))))
    return model, kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"})


def check(model, compiled, calls, rows=4):
    with counted() as rise:
        inputs = [noise(rows, 64, seed=seed) for seed in range(calls)]
        results = [compiled(x) for x in inputs]
        assert all(relative_error(result, model(x)) < 1e-5 for result, x in zip(results, inputs, strict=True))
    assert (rise["graph_calls"], rise["fallbacks"]) == (calls * len(model.blocks), 0)


def staged_bytes():
    return sum(replay.sizes().values())


def test_each_block_has_its_own_capture_and_results_are_never_overwritten(tally):
    check(*pair(3), calls=5)
    assert tally["captures"] == 3
    assert tally["replays"] == 3 * 4


def test_a_weight_that_moves_is_captured_again_and_one_changed_in_place_is_not(tally):
    model, compiled = pair()
    check(model, compiled, calls=5)
    for each in (model, compiled):
        each.blocks[0].layer.weight.mul_(2)
    check(model, compiled, calls=2)
    assert tally["captures"] == 2
    old = compiled.blocks[1].layer.weight
    for each in (model, compiled):
        each.blocks[1].layer.weight = torch.nn.Parameter(old * -1, requires_grad=False)
    check(model, compiled, calls=3)
    assert tally["captures"] == 3


def test_weights_that_never_stay_put_are_not_captured(tally):
    model, compiled = pair()
    kept = []
    for _ in range(5):
        for block in compiled.blocks:
            kept.append(block.layer.weight.data)
            block.layer.weight.data = kept[-1].clone()
        check(model, compiled, calls=1)
    assert tally["captures"] == 0


def test_a_graph_that_is_dropped_is_replayed_no_more(tally):
    model, compiled = pair()
    check(model, compiled, calls=6)
    for graph in list(graphs._loaded.values()):
        graphs.drop(graph, CompileError("it was wrong at another size"))
    replays, x = tally["replays"], noise(4, 64)
    with counted() as rise:
        assert relative_error(compiled(x), model(x)) < 1e-5
    assert (rise["graph_calls"], rise["eager_calls"], tally["replays"]) == (0, 2, replays)


def test_any_thread_replays(tally):
    model, compiled = pair()
    check(model, compiled, calls=3)

    def request(seed):
        with torch.inference_mode(seed % 2 == 0), torch.no_grad():
            return relative_error(compiled(noise(4, 64, seed=seed)), model(noise(4, 64, seed=seed)))

    before = tally["replays"]
    with ThreadPoolExecutor(2) as threads:
        assert max(threads.map(request, range(8))) < 1e-5
    assert (tally["captures"], tally["replays"] - before) == (2, 16)


def test_resolutions_share_the_pool_and_freeing_empties_it(tally):
    model, compiled = pair()
    check(model, compiled, calls=3)
    check(model, compiled, calls=3, rows=4096)
    largest = staged_bytes()
    assert largest >= 2 * 4096 * 64 * 4
    check(model, compiled, calls=3)
    check(model, compiled, calls=3, rows=2048)
    # CUDA keeps small allocations in a segment of their own.
    assert staged_bytes() <= largest + (2**21 if DEVICE.type == "cuda" else 0)
    assert kiln.status()["pool"]["bytes"] >= largest
    assert memory.empty_pool() >= largest
    assert staged_bytes() == 0
    check(model, compiled, calls=3)


def test_a_replay_that_is_wrong_is_not_used(tally, caplog):
    tally["broken"] = True
    check(*pair(), calls=5)
    assert tally["replays"] == 2
    assert "without CUDA graph replay" in caplog.text


@pytest.mark.gpu
def test_the_pool_goes_back_to_the_driver(tally):
    model, compiled = pair()
    check(model, compiled, calls=3, rows=2**20)
    torch.cuda.empty_cache()
    held, free = staged_bytes(), torch.cuda.mem_get_info()[0]
    assert held >= 2**29
    kiln.free_cache()
    assert torch.cuda.mem_get_info()[0] >= free + 0.9 * held


@pytest.mark.gpu
def test_threads_replay_under_the_asynchronous_allocator_too():
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "KILN_TEST_DEVICE": "cuda"}
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_any_thread_replays"]
    finished = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
