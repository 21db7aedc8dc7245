"""Replay beside the driver and dynamic VRAM: captures that fail, a card that is nearly full, and giving memory back."""

import copy
import ctypes
import gc
from contextlib import contextmanager

import pytest
import torch

import kiln
from devkit.cuda_tests import in_new_process
from devkit.meter import relative_error
from devkit.models import on_card
from devkit.models.checks import compiled
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.runtime import execution
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.mock_card


@pytest.fixture(autouse=True)
def empty():
    kiln.free_cache()
    yield
    kiln.free_cache()


def count(name):
    from devkit.card import control

    return control.counters()[name]


def free():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def serve(calls, rows=4):
    """Gives the compiled model, and the replays of its last call."""
    model = seeded(Stack(Residual(), Residual()))
    fast, x = kiln.compile_module(copy.deepcopy(model), options={"mode": "reduce-overhead"}), noise(rows, 64)
    with counted() as rose:
        expected = model(x)
        for _ in range(calls):
            replays = count("replays")
            assert relative_error(fast(x), expected) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (2 * calls, 0)
    return fast, count("replays") - replays


def after_a_spoilt_capture():
    launch, before = execution.Compiled.__call__, count("invalidated")

    def synchronising(*args):
        outputs = launch(*args)
        if torch.cuda.is_current_stream_capturing():
            # As comfy_aimdo does before an allocation. It takes no notice of the error.
            ctypes.CDLL(None).cuCtxSynchronize()
            return [each.clone() for each in outputs]
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution.Compiled, "__call__", synchronising)
        assert serve(5)[1] == 0 and count("invalidated") > before
    room = free()
    # An allocator that takes a capture to be under way puts this off for good.
    torch.empty(2**26, dtype=torch.uint8, device="cuda").record_stream(torch.cuda.Stream())
    assert free() >= room and torch.randn(4, device="cuda").isfinite().all()
    assert serve(5)[1] == 1


@pytest.mark.parametrize("allocator", ["cudaMallocAsync", "native"])
def test_a_capture_that_is_invalidated_leaves_torch_usable(allocator):
    if allocator == torch.cuda.get_allocator_backend():
        after_a_spoilt_capture()
    else:
        in_new_process(after_a_spoilt_capture, PYTORCH_CUDA_ALLOC_CONF=f"backend:{allocator}")


def test_all_memory_is_back_once_the_pool_is_emptied():
    ctypes.CDLL(None).cuDeviceGraphMemTrim(0)
    room = free()
    _kept, replays = serve(5, rows=4096)
    held, taken = DEFAULT.pool_sizes()["cuda:0 graphs"], room - free()
    assert replays == 1 and taken >= 4 * 2**20 and 0 <= taken - held < 2**17
    DEFAULT.empty_pool()
    assert room - free() < 2**17


@contextmanager
def leaving(room):
    """Takes the rest of the card."""
    taken = torch.empty(free() - room, dtype=torch.uint8, device="cuda")
    yield
    del taken


def test_the_pool_goes_when_the_card_fills_up_and_comes_back_with_the_room():
    fast, replays = serve(5, rows=4096)
    with leaving(2**20), torch.no_grad():
        fast(noise(4, 64))
        assert replays and "cuda:0 graphs" not in DEFAULT.pool_sizes()
    with leaving(10 * 2**20):
        assert serve(5, rows=4096)[1] == 0
    assert serve(5, rows=4096)[1] == 1


def uploads_on_a_full_card():
    """The bytes and the replays of a run's last step, without Kiln and with it."""

    def last_step(model):
        def after_step(step, *_):
            seen.append((count("overlapped_bytes") + count("serial_bytes"), count("replays")))
            if step == 0:
                # Dynamic VRAM evicts weights for an allocation that would leave less than 384 MiB.
                size = (torch.cuda.mem_get_info()[0] - 384 * 2**20) // 2**21 * 2**21
                taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

        seen, taken = [], []
        free()
        result = case.sample(model, steps=6, callback=after_step)
        taken.clear()
        return result, [after - before for before, after in zip(*seen[-2:], strict=True)]

    with on_card.loaded("flux", torch.float16) as case, counted() as rose:
        expected, bound = on_card.reference(case, steps=6)
        (_, eager), (result, fast) = map(last_step, (case.model, compiled(case.model, mode="reduce-overhead")))
    assert rose["graph_calls"] and not rose["eager_calls"] and relative_error(result, expected) <= bound
    return eager, fast, count("invalidated")


def test_replay_makes_the_host_upload_no_more_than_it_would():
    eager, fast, invalidated = in_new_process(uploads_on_a_full_card, PYTORCH_CUDA_ALLOC_CONF="backend:native")
    assert fast[0] <= eager[0] < 2**16 and not invalidated
