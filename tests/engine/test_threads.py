"""A model may hand its parts to other threads and wait for them, while unrelated threads take turns."""

import copy
import queue
import threading
import time
from concurrent.futures import Future

import pytest
import torch

import kiln
from devkit.compiler import until
from devkit.meter import relative_error, warnings_in
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine import stalls
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.interpreted


def started(work):
    """On a thread that cannot keep the tests from ending."""
    future = Future()

    def run():
        try:
            with torch.no_grad():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def by_future(work):
    return started(work).result()


def by_native_queue(work):
    results = queue.SimpleQueue()
    started(work).add_done_callback(results.put)
    return results.get().result()


def by_polling(work):
    future = started(work)
    while not future.done():
        time.sleep(0.001)
    return future.result()


class Tiled(torch.nn.Module):
    def __init__(self, target, wait=by_future):
        super().__init__()
        self.encoder, self.decoder = Stack(Residual(), Residual()), Stack(Residual(), Residual())
        self.target, self.wait = target, wait

    def forward(self, x, is_tile=False):
        if is_tile:
            return self.decoder(x)
        x = self.encoder(x)
        calls = {"part": self.decoder, "block": self.decoder.blocks[0], "model": lambda x: self(x, True)}
        return self.wait(lambda: calls[self.target](x))


def check(model, eager, graph_calls):
    x = noise(4, 64)
    with counted() as rose:
        for _ in range(3):
            assert relative_error(started(lambda: model(x)).result(60), eager(x)) < 1e-5
    assert rose["graph_calls"] == 3 * graph_calls
    assert not [module for module in model.modules() if "forward" in vars(module)]


@pytest.mark.parametrize("target", ["part", "block", "model"])
@pytest.mark.parametrize("wait", [by_future, by_native_queue, by_polling])
def test_a_helper_thread_does_not_wait_for_the_call_that_waits_for_it(target, wait, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(stalls, "_PATIENCE", 3)
    # With no graph at hand the model is also run on proxies, under the trace lock.
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    DEFAULT.entries.clear()
    eager = seeded(Tiled(target, wait))
    check(kiln.compile_module(copy.deepcopy(eager)), eager, graph_calls=2)
    assert sum("helper threads" in line for line in warnings_in(caplog)) == (target != "block")


def test_a_wait_that_only_patience_finds_is_found_at_once_from_then_on(monkeypatch):
    eager = seeded(Tiled("part", by_native_queue))
    model = kiln.compile_module(copy.deepcopy(eager))
    for patience in (3, 10**9):
        monkeypatch.setattr(stalls, "_PATIENCE", patience)
        check(model, eager, graph_calls=2)


def test_a_block_may_use_a_helper_thread_itself():
    class Halves(Residual):
        def forward(self, x):
            return x + by_future(lambda: self.layer(x))

    eager = seeded(Stack(Residual(), Residual(), Halves()))
    check(kiln.compile_module(copy.deepcopy(eager)), eager, graph_calls=2)


def test_a_helper_thread_goes_before_a_free_that_waits_for_its_caller():
    other, x, frees = kiln.compile_module(seeded(Stack(Residual(), Residual()), 1)), noise(4, 64), []

    def use_the_other(module, args, result):
        frees.append(started(kiln.free_cache))
        until(lambda: DEFAULT.steps._freeing)
        return by_future(lambda: other(result))

    model = seeded(Stack(Residual(), Residual()))
    expected = other(model(x))
    model.register_forward_hook(use_the_other)
    with counted() as rose:
        assert relative_error(started(lambda: kiln.compile_module(model)(x)).result(60), expected) < 1e-5
    assert rose["graph_calls"] == 4 and frees[0].result(60)["graphs"]


def test_two_threads_may_each_need_the_others_model():
    models, x = [seeded(Stack(Residual(), Residual()), seed) for seed in range(2)], noise(4, 64)
    expected, together = [models[1](models[0](x)), models[0](models[1](x))], threading.Barrier(2, timeout=60)

    def then_the_other(module, args, result):
        if args[0] is x:
            together.wait()
            return models[1 - models.index(module)](result)

    for model in models:
        kiln.compile_module(model).register_forward_hook(then_the_other)
    with counted() as rose:
        for future, wanted in zip([started(lambda model=model: model(x)) for model in models], expected, strict=True):
            assert relative_error(future.result(60), wanted) < 1e-5
    assert rose["graph_calls"] >= 4


def test_unrelated_threads_all_get_graphs():
    eager = seeded(Stack(Residual(), Residual()))
    model = kiln.compile_module(copy.deepcopy(eager))

    def requests(rows):
        return max(relative_error(model(x), eager(x)) for x in (noise(rows, 64, seed=seed) for seed in range(20)))

    with counted() as rose:
        futures = [started(lambda rows=rows: requests(rows)) for rows in (4, 4, 6)]
        assert max(future.result(60) for future in futures) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (120, 0)
