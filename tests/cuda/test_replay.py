"""`reduce-overhead`: CUDA graphs that are captured once for each block, and replayed while its weights stay put."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kiln
from devkit.cuda_tests import in_new_process
from devkit.matrix import wide
from devkit.meter import relative_error, warnings_in
from devkit.models import on_card, with_lora
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.backends.cuda import obstacles, replay
from kiln.engine.errors import CompileError
from kiln.engine.ir.program import Program
from kiln.engine.runtime.engine import DEFAULT


@pytest.fixture
def tally(monkeypatch):
    """Counts captures and replays."""
    counts = {"captures": 0, "replays": 0, "broken": False}

    class Counting(replay.CudaRecorder):
        def capture(self, work):
            counts["captures"] += 1
            launch = super().capture(work)

            def counted_launch():
                counts["replays"] += 1
                if not counts["broken"]:
                    launch()

            return counted_launch

    monkeypatch.setattr(replay, "CudaRecorder", Counting)
    monkeypatch.setenv("KILN_DISABLE", "never-slower, runs")
    kiln.free_cache()
    yield counts
    kiln.free_cache()


def pair(blocks=2):
    model = seeded(Stack(*(Residual() for _ in range(blocks))))
    return model, kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"})


def check(model, fast, calls, rows=4):
    with counted() as rise:
        inputs = [noise(rows, 64, seed=seed) for seed in range(calls)]
        results = [fast(x) for x in inputs]
        assert all(relative_error(result, model(x)) < 1e-5 for result, x in zip(results, inputs, strict=True))
    assert (rise["graph_calls"], rise["fallbacks"]) == (calls * len(model.blocks), 0)


def staged_bytes():
    return sum(size for name, size in DEFAULT.pool_sizes().items() if name != "cpu")


def test_each_block_has_its_own_capture_and_results_are_never_overwritten(tally):
    check(*pair(3), calls=5)
    assert tally["captures"] == 3
    assert tally["replays"] == 3 * 4


def test_a_weight_that_moves_is_captured_again_and_one_changed_in_place_is_not(tally):
    model, fast = pair()
    check(model, fast, calls=5)
    for each in (model, fast):
        each.blocks[0].layer.weight.mul_(2)
    check(model, fast, calls=2)
    assert tally["captures"] == 2
    old = fast.blocks[1].layer.weight
    for each in (model, fast):
        each.blocks[1].layer.weight = torch.nn.Parameter(old * -1, requires_grad=False)
    check(model, fast, calls=3)
    assert tally["captures"] == 3


def test_weights_that_never_stay_put_are_not_captured(tally):
    model, fast = pair()
    kept = []
    for _ in range(5):
        for block in fast.blocks:
            kept.append(block.layer.weight.data)
            block.layer.weight.data = kept[-1].clone()
        check(model, fast, calls=1)
    assert tally["captures"] == 0


def test_a_graph_that_is_dropped_is_replayed_no_more(tally):
    model, fast = pair()
    check(model, fast, calls=6)
    for graph in list(DEFAULT.graphs._loaded.values()):
        DEFAULT.graphs.drop(
            DEFAULT.backend(torch.device("cuda", 0)), graph, CompileError("it was wrong at another size")
        )
    replays, x = tally["replays"], noise(4, 64)
    with counted() as rise:
        assert relative_error(fast(x), model(x)) < 1e-5
    assert (rise["graph_calls"], rise["eager_calls"], tally["replays"]) == (0, 2, replays)


@pytest.mark.mock_card
def test_the_card_frees_a_streams_workspace_with_any_of_its_graphs():
    x, stream, graphs = noise(8, 8), torch.cuda.Stream(), [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph in graphs:
        with torch.cuda.graph(graph, stream=stream):
            x @ x
    graphs[0].replay()
    graphs.pop().reset()
    with pytest.raises(RuntimeError):
        graphs[0].replay()


@pytest.mark.parametrize("unused", [64, 0])
def test_replays_outlive_those_of_a_model_that_is_gone(tally, monkeypatch, caplog, unused):
    monkeypatch.setattr(replay, "_MAX_UNUSED", unused)
    model, fast = pair()
    check(model, fast, calls=4)
    check(*pair(5), calls=4)
    gc.collect()
    check(*pair(1), calls=4)
    replays = tally["replays"]
    check(model, fast, calls=4)
    assert tally["replays"] - replays == 8 and not warnings_in(caplog)
    assert tally["captures"] == 8 + 2 * (not unused)


def test_the_audit_takes_a_blocks_replay(tally, monkeypatch):
    model, fast = pair()
    check(model, fast, calls=4)
    monkeypatch.setenv("KILN_AUDIT", "all")
    tally["broken"], x = True, noise(4, 64, seed=9)
    with counted() as rise:
        assert torch.equal(fast(x), model(x))
    assert (rise["audit_failures"], rise["graph_calls"]) == (1, 0)


def test_any_thread_replays(tally):
    model, fast = pair()
    check(model, fast, calls=3)

    def request(seed):
        with torch.inference_mode(seed % 2 == 0), torch.no_grad():
            return relative_error(fast(noise(4, 64, seed=seed)), model(noise(4, 64, seed=seed)))

    before = tally["replays"]
    with ThreadPoolExecutor(2) as threads:
        assert max(threads.map(request, range(8))) < 1e-5
    assert (tally["captures"], tally["replays"] - before) == (2, 16)


def test_a_replay_that_is_wrong_is_not_used(tally, caplog):
    tally["broken"] = True
    check(*pair(), calls=5)
    assert tally["replays"] == 2
    assert "without CUDA graph replay" in caplog.text


class WithTable(Residual):
    def forward(self, x):
        return super().forward(x) * torch.arange(64.0, device="cpu").cos().to(x.device, non_blocking=True)


@pytest.mark.interpreted
@pytest.mark.usefixtures("interpreter_replays")
def test_a_block_that_computes_on_the_processor_too_is_not_captured(tally, caplog):
    model = seeded(Stack(WithTable(), WithTable()))
    caplog.set_level("INFO", "kiln")
    check(model, kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"}), calls=4)
    assert not tally["captures"] and caplog.text.count("computed on cpu") == 1


def test_nor_is_an_operator_that_may_not_follow_the_stream():
    inputs = (((4,), (1,), torch.float32, torch.device("cuda", 0)),)
    names = "sageattention.attend.default", "comfy_kitchen.adaln.default"
    found = [obstacles.first_in(Program(inputs, ((name, (("in", 0),), ()),), (), (), (), ())) for name in names]
    assert "not known to be fit" in found[0] and found[1] is None


def test_freeing_empties_the_pool(tally):
    model, fast = pair()
    check(model, fast, calls=3, rows=4096)
    held = staged_bytes()
    assert kiln.status()["pool"]["bytes"] >= held >= 2 * 4096 * 64 * 4
    assert DEFAULT.empty_pool() >= held
    assert staged_bytes() == 0
    check(model, fast, calls=3)


def under_torchs_own_allocator():
    model, fast = pair()
    assert torch.cuda.get_allocator_backend() == "native"
    check(model, fast, calls=4, rows=2**16)
    largest = staged_bytes()
    check(model, fast, calls=4)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(check, model, fast, 4, 2**15).result()
    # CUDA keeps small allocations in a segment of their own.
    assert staged_bytes() <= largest + 2**21
    torch.cuda.empty_cache()
    held, free = staged_bytes(), torch.cuda.mem_get_info()[0]
    kiln.free_cache()
    return held, torch.cuda.mem_get_info()[0] - free


@pytest.mark.wide
def test_resolutions_share_the_pool_and_it_goes_back_to_the_driver():
    held, freed = in_new_process(under_torchs_own_allocator, PYTORCH_CUDA_ALLOC_CONF="backend:native")
    assert held >= 2**25 and freed >= 0.9 * held


@pytest.mark.parametrize("dynamic", [True, *wide(False)])
def test_replays_follow_a_lora_an_eviction_and_another_thread(tally, dynamic):
    def check_replayed(eager, fast):
        expected, bound = on_card.reference(case, eager, steps=4)
        replays = tally["replays"]
        assert_matches(lambda: case.sample(fast, steps=4), expected, tolerance=bound)
        assert tally["replays"] >= replays + 2 * 4
        return expected

    with on_card.loaded("flux", torch.float16, dynamic=dynamic) as case:
        import comfy.model_management as management

        fast = compiled(case.model, mode="reduce-overhead")
        results = [check_replayed(with_lora(case.model, each), with_lora(fast, each)) for each in (1.0, 0.5)]
        assert relative_error(*results) > 0.1
        check_replayed(case.model, fast)

        layer = case.model.model.diffusion_model.single_blocks[0].linear1
        address = (layer._v_weight if dynamic else layer.weight).data_ptr()
        management.unload_all_models()
        if dynamic:
            # It would come back to its place. This is a model that the host has given new places.
            kept = case.model.model.dynamic_vbars.pop(case.model.load_device)
            for each in on_card.layers(case.model):
                vars(each).pop("_v", None)
                each._v_signature = None
        else:
            kept = [torch.zeros_like(weight, device="cuda") for weight in case.model.model.parameters()]
        check_replayed(case.model, fast)
        assert (layer._v_weight if dynamic else layer.weight).data_ptr() != address
        del kept

        with ThreadPoolExecutor(1) as thread:
            thread.submit(check_replayed, case.model, fast).result()


def test_no_graph_is_prepared_inside_a_capture_of_the_hosts():
    kiln.free_cache()
    model = seeded(Stack(Residual(), Residual()))
    fast, x, graph = kiln.compile_module(copy.deepcopy(model)), noise(4, 64), torch.cuda.CUDAGraph()
    with counted() as cold, torch.cuda.graph(graph):
        result = fast(x)
    graph.replay()
    assert cold["eager_calls"] == 2 and torch.equal(result, model(x))

    with torch.no_grad():
        fast(x), fast(x)
    with counted() as warm, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(x)
    x.copy_(noise(4, 64, seed=1))
    graph.replay()
    assert (warm["graph_calls"], warm["eager_calls"]) == (2, 0) and relative_error(result, model(x)) < 1e-5
