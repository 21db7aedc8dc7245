"""The mock card computes as a card does, and shows the faults that the other tests count on it to show."""

import ctypes
import gc

import pytest
import torch
import torch.nn.functional as F

from devkit.cuda_tests import in_new_process
from devkit.meter import relative_error
from devkit.toys import noise

pytestmark = pytest.mark.mock_card


@pytest.fixture
def control():
    from devkit.card import control

    return control


def varied(x, weight, rows):
    normed = F.gelu(F.layer_norm(x, x.shape[1:], weight)) * x.amax(-1, keepdim=True) + x.cumsum(-1)
    grouped = F.group_norm(x.repeat(20, 30).view(2, 40, -1), 4).half()
    return normed, grouped, x > 0, x[rows].T.softmax(0).contiguous(), x.argmax(-1), (x * 9).to(torch.float8_e4m3fn)


@pytest.fixture
def torch_compile(tmp_path):
    from torch._inductor.utils import fresh_cache

    with fresh_cache(dir=str(tmp_path)):
        yield lambda function: torch.compile(function, options={"compile_threads": 1})


def test_operators_and_triton_kernels_give_the_cpus_results(control, torch_compile):
    inputs = noise(4, 300), noise(300), torch.tensor([3, 0, 3], device="cuda")
    expected, before = varied(*(each.cpu() for each in inputs)), control.counters()
    for function in (varied, torch_compile(varied)):
        for actual, wanted in zip(function(*inputs), expected, strict=True):
            assert actual.is_cuda and actual.dtype == wanted.dtype
            assert relative_error(actual.cpu(), wanted) < (1e-4 if wanted.dtype is torch.half else 1e-6)
    rose = control.counters() - before
    assert rose["triton"] >= 5 and rose["ptxas"] >= 5


def test_it_refuses_what_a_card_would_and_what_it_cannot_compute():
    with pytest.raises(RuntimeError, match="same device"):
        noise(4) + torch.ones(4)
    with pytest.raises(RuntimeError, match="no arithmetic"):
        torch.ops.aten._fused_dropout(noise(4), 0.5)


def test_a_replay_computes_from_the_captured_addresses(races):
    x, weight, graph = noise(8), noise(8, seed=1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (x * weight).clone()
    assert not torch.equal(result, x * weight), "capturing computes nothing"
    x.add_(1)
    graph.replay()
    assert torch.equal(result, x * weight)
    assert not races()

    # The fault: the weight moves, and the graph is replayed all the same.
    weight = weight.clone()
    graph.replay()
    assert not torch.equal(result, x * weight)


@pytest.mark.parametrize("waits", [True, False])
def test_an_upload_on_a_side_stream_lands_only_when_it_is_waited_for(waits, races):
    stream, source, target = torch.cuda.Stream(), torch.arange(8.0).pin_memory(), torch.empty(8, device="cuda")
    with stream:
        target.copy_(source, non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(stream)
    assert torch.equal((target * 2).cpu(), source * 2) == waits
    assert bool(races()) != waits
    stream.synchronize()
    assert torch.equal(target.cpu(), source)


@pytest.mark.parametrize("waits", [True, False])
def test_overwriting_what_another_stream_may_still_read_is_a_race(waits, races):
    stream, buffer = torch.cuda.Stream(), noise(8)
    buffer.sum()
    if waits:
        stream.wait_stream(torch.cuda.current_stream())
    with stream:
        buffer.copy_(torch.ones(8), non_blocking=True)
    stream.synchronize()
    assert bool(races()) != waits


def timed(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def test_candidates_tie_until_the_clock_is_set(control):
    x = noise(8, 8)
    candidates = {"product": lambda: x @ x, "sums": lambda: x + x + x}

    def choose(better):
        return better(candidates, key=lambda name: timed(candidates[name]))

    assert len(set(map(timed, candidates.values()))) == 1
    assert choose(min) == choose(max), "so a chooser that takes the slowest goes unnoticed"
    with control.clock(lambda launch: {"mm": 5.0, "add": 1.0}[launch.name]):
        assert list(map(timed, candidates.values())) == [5, 2]
        assert (choose(min), choose(max)) == ("sums", "product")


def launches_of_a_huge_product():
    from devkit.card import control

    x = torch.empty(2**15, 2**15, dtype=torch.half, device="cuda")
    return float((x @ x).relu().max()), control.counters()["native"]


def test_it_can_count_without_computing():
    result, launches = in_new_process(launches_of_a_huge_product, KILN_CARD_COUNT_ONLY=1)
    assert result == 0 and launches >= 3


def test_waiting_for_the_card_invalidates_a_capture(control):
    runtime, stream, x = ctypes.CDLL(None), torch.cuda.Stream(), noise(8)
    handle, graph = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p()
    assert not runtime.cuStreamBeginCapture_v2(handle, 1) and runtime.cuCtxSynchronize()
    with torch.cuda.stream(stream), pytest.raises(RuntimeError, match="previous error during capture"):
        x.add_(1)
    assert runtime.cuStreamEndCapture(handle, ctypes.byref(graph)) and not graph
    assert not control.is_capturing(handle)


def test_graphs_share_memory_from_their_launch_until_it_is_trimmed():
    def taken():
        return (free - torch.cuda.mem_get_info()[0] + 2**19) // 2**20

    trim, graphs = ctypes.CDLL(None).cuDeviceGraphMemTrim, [torch.cuda.CUDAGraph() for _ in range(2)]
    gc.collect()
    trim(0)
    free = torch.cuda.mem_get_info()[0]
    for graph in graphs:
        with torch.cuda.graph(graph):
            for _ in range(3):
                torch.zeros(2**20, device="cuda")
    assert taken() == 0
    for graph in graphs:
        graph.replay()
        graph.reset()
    torch.cuda.empty_cache()
    assert taken() == 4 and not trim(0) and taken() == 0
