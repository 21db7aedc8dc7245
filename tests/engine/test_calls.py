"""A graph call does all that the block would have done, and nothing else."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kiln
from devkit.meter import entries, loaded_graphs, relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, last_reason, noise, seeded
from kiln.engine.ir import flags
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.interpreted


class Writes(Residual):
    def forward(self, x, other, options, cache):
        x += self.layer(other)
        options["shape"] = list(x.shape)
        cache[0] = x * 2
        return x, x[:, :8], (x + 1).chunk(2, -1)


def arguments():
    return noise(4, 64), noise(4, 64, seed=1), {}, [None]


@pytest.fixture
def writes():
    kiln.free_cache()
    module = seeded(Writes())
    compiled = kiln.compile_module(copy.deepcopy(module))
    with torch.no_grad():
        compiled(*arguments())
    yield module, compiled
    kiln.free_cache()


def test_writes_and_views_reach_the_caller(writes):
    module, compiled = writes
    theirs, mine = arguments(), arguments()
    with counted() as rise:
        expected, actual = module(*theirs), compiled(*mine)
    assert rise["graph_calls"] == 1
    torch.testing.assert_close((actual, mine), (expected, theirs))
    assert actual[0] is mine[0]
    assert actual[1].data_ptr() == mine[0].data_ptr()
    assert [t.stride() for t in actual[2]] == [t.stride() for t in expected[2]]


def test_the_result_that_was_verified_serves_the_call(writes, tmp_path, monkeypatch):
    module, compiled = writes
    (graph,) = loaded_graphs()
    kernel, launches = graph.kernel, []
    graph.kernel = lambda inputs: launches.append(True) or kernel(inputs)
    # As if it had passed at other sizes only.
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    graph.passed = {"another size"}
    for entry in entries():
        entry.verified.clear()
    theirs, mine = arguments(), arguments()
    with counted() as rise:
        expected, actual = module(*theirs), compiled(*mine)
    assert (rise["verifications"], rise["graph_calls"], len(launches)) == (1, 1, 1)
    torch.testing.assert_close((actual, mine), (expected, theirs))
    assert actual[0] is mine[0]


def test_overlapping_arguments_are_left_to_the_host(writes):
    module, compiled = writes
    theirs, mine = noise(6, 64), noise(6, 64)
    with counted() as rise:
        module(theirs[:4], theirs[2:], {}, [None])
        compiled(mine[:4], mine[2:], {}, [None])
    assert (rise["graph_calls"], rise["eager_calls"]) == (0, 1)
    assert "shares memory" in last_reason()
    assert torch.equal(mine, theirs)


def failing(graph, error, times):
    kernel, left = graph.kernel, [times]

    def fail(inputs):
        outputs = kernel(inputs)
        left[0] -= 1
        if left[0] >= 0:
            raise error
        return outputs

    graph.kernel = fail


@pytest.mark.parametrize(("times", "graph_calls"), [(1, 1), (2, 0)])
def test_out_of_memory_is_retried_once_and_then_left_to_the_host(writes, times, graph_calls, monkeypatch):

    module, compiled = writes
    emptied = []
    monkeypatch.setattr(DEFAULT, "empty_pool", lambda *args: emptied.append(True) or 0)
    failing(*loaded_graphs(), torch.OutOfMemoryError("out of memory"), times)
    theirs, mine = arguments(), arguments()
    with counted() as rise:
        torch.testing.assert_close((compiled(*mine), mine), (module(*theirs), theirs))
    assert (rise["graph_calls"], rise["eager_calls"]) == (graph_calls, 1 - graph_calls)
    assert len(emptied) == times
    with counted() as rise:
        compiled(*arguments())
    assert rise["graph_calls"] == 1, "running out of memory does not drop the graph"


def test_a_graph_that_never_fits_is_not_tried_at_every_step(writes):
    module, compiled = writes
    (graph,) = loaded_graphs()
    attempts = []

    def no_room(inputs):
        attempts.append(True)
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    graph.kernel = no_room
    with counted() as rise:
        for step in range(100):
            if step == 40:
                attempts.clear()
            torch.testing.assert_close(compiled(*arguments()), module(*arguments()), rtol=0, atol=0)
    assert rise["eager_calls"] == 100 and 0 < len(attempts) <= 4 * 4, "two calls in twenty, with two tries each"
    assert graph.failure is None


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError])
def test_a_call_that_goes_to_the_host_holds_no_argument_afterwards(writes, error):
    _, compiled = writes
    (graph,) = loaded_graphs()

    def fail(inputs):
        raise error("no room")

    graph.kernel = fail
    gc.disable()
    try:
        for _ in range(4):
            given = arguments()
            with counted() as rise:
                compiled(*given)
            reference = weakref.ref(given[0])
            del given
            assert rise["eager_calls"] == 1 and reference() is None
    finally:
        gc.enable()


def test_the_hosts_own_out_of_memory_error_passes_through(writes):
    _, compiled = writes
    hosts = torch.OutOfMemoryError("the host's own")

    class NoMemory(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.linear:
                raise hosts
            return func(*args, **kwargs or {})

    failing(*loaded_graphs(), torch.OutOfMemoryError("the graph's"), 2)
    mine = arguments()
    with pytest.raises(torch.OutOfMemoryError) as raised, torch.no_grad(), NoMemory():
        compiled(*mine)
    assert raised.value is hosts
    assert torch.equal(mine[0], arguments()[0])


def test_a_graph_that_raises_costs_speed_only(writes):
    module, compiled = writes
    failing(*loaded_graphs(), RuntimeError("bad kernel"), 1)
    with counted() as rise:
        for _ in range(2):
            torch.testing.assert_close(compiled(*arguments()), module(*arguments()), rtol=0, atol=0)
    assert (rise["graph_calls"], rise["eager_calls"], rise["compiles"]) == (0, 2, 0)
    assert "bad kernel" in last_reason()


@pytest.mark.interpreted(False)
def test_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    kiln.free_cache()
    model, x = seeded(Stack(Residual(), Residual())), noise(4, 64)
    attributes = [set(vars(module)) for module in model.modules()]
    settings, random_state = (flags.current(), torch.get_num_threads()), torch.get_rng_state()
    with counted() as rise:
        expected = model(x)
        kiln.compile_module(model)(x)
        assert torch.equal(kiln.uncompile_module(model)(x), expected)
    assert (rise["graph_calls"], rise["verifications"]) == (2, 1)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert (flags.current(), torch.get_num_threads()) == settings
    assert torch.equal(torch.get_rng_state(), random_state)
    references = [weakref.ref(item) for item in (model, model.blocks[0], model.blocks[0].layer.weight)]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references), "loaded graphs keep no model alive"


@pytest.mark.interpreted(False)
def test_threads_share_models_and_graphs():
    models = [seeded(Stack(Residual(), Residual()), seed) for seed in range(2)]
    compiled = [kiln.compile_module(copy.deepcopy(model)) for model in models]
    kiln.free_cache()

    def request(number):
        with torch.inference_mode(number % 3 == 0), torch.no_grad():
            x = noise(4, 64, seed=number)
            return relative_error(compiled[number % 2](x), models[number % 2](x))

    with counted() as rise, ThreadPoolExecutor(4) as threads:
        assert max(threads.map(request, range(24))) < 1e-5
    assert (rise["graph_calls"], rise["fallbacks"]) == (48, 0)


def test_the_dry_run_asks_for_every_graph_at_once(tmp_path, monkeypatch):
    from kiln.engine.compile.look_ahead import LookAhead

    class ReturnsATurnedView(Residual):
        def forward(self, x):
            return super().forward(x.contiguous()).t()

    look_ahead, asked = LookAhead.run, []

    def noting(self, examples):
        whole = look_ahead(self, examples)
        asked.append((whole, len(self._resolver.jobs | self._resolver.found)))
        return whole

    monkeypatch.setattr(LookAhead, "run", noting)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    model, x = seeded(Stack(*(ReturnsATurnedView() for _ in range(3)))), noise(64, 64)
    kiln.free_cache()
    with counted() as rise:
        expected = model(x)
        assert relative_error(kiln.compile_module(model, options={"sizes": "per-resolution"})(x), expected) < 1e-5
    assert rise["graph_calls"] == 3
    assert asked == [(True, 2)]


@pytest.mark.interpreted(False)
def test_autocast_gives_autocasts_result():
    model, x = seeded(Residual()), noise(4, 64)
    with counted() as rise, torch.autocast(DEVICE.type, torch.bfloat16):
        expected = model(x)
        actual = kiln.compile_module(model)(x)
    assert rise["graph_calls"] == 1
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 2**-8


def test_max_autotune_has_graphs_of_its_own_and_keeps_them():
    model, x = seeded(Residual()), noise(4, 64)
    with counted() as rise:
        expected = model(x)
        kiln.free_cache()
        for mode in ("default", "max-autotune"):
            assert relative_error(kiln.compile_module(model, options={"mode": mode})(x), expected) < 1e-5
    assert rise["graph_calls"] == len(kiln.status()["graphs"]) == 2
    kiln.free_cache()
    with counted() as rise:
        model(x)
    assert (rise["graph_calls"], rise["disk_loads"], rise["compiles"]) == (1, 1, 0)
