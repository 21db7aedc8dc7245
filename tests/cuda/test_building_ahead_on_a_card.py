"""Building ahead on a GPU, where a worker takes some of the card's memory."""

import pytest
import torch

import kiln
from devkit import jobs
from devkit.compiler import has_ended, until, workers_of
from devkit.meter import counting
from devkit.models import on_card
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.backends.cuda.backend import CudaBackend
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.own_workers


@pytest.fixture(autouse=True)
def builds_ahead(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KILN_PREBUILD")
    monkeypatch.setattr(DEFAULT.graphs, "_first_shapes", {})
    kiln.free_cache()
    yield
    kiln.free_cache()


@pytest.mark.wide
@pytest.mark.parametrize("family", ["wan", "flux", "sdxl"])
def test_the_jobs_after_a_first_image_and_a_pause_compile_nothing(family):
    with on_card.loaded(family, torch.float16, dynamic=True) as case:
        fast = compiled(case.model, sizes="auto")
        with counting() as first:
            case.sample(fast, steps=1, **jobs.FIRST)
            jobs.pause()
        assert first["compiles"] and first["prebuilds"] and not workers_of()
        for job in jobs.NEXT:
            expected, bound = on_card.reference(case, steps=1, **job)
            done = assert_matches(lambda job=job: case.sample(fast, steps=1, **job), expected, tolerance=bound)
            assert not done.compiles, job


@pytest.mark.wide
def test_on_a_card_with_little_room_the_worker_runs_only_while_the_host_is_idle(monkeypatch):
    busy, asked = [True], []
    monkeypatch.setattr(CudaBackend, "has_room_for_worker", lambda _: asked.append(1))
    monkeypatch.setattr(Host, "is_busy", lambda _: busy[0])
    model = kiln.compile_module(seeded(Stack(Residual())))
    with counted() as rose:
        model(noise(1, 6, 64))
        DEFAULT.jobs.end_idle_workers()
        until(lambda: len(asked) > 8)
        assert kiln.status()["compiling"] == 1 and not workers_of()
        busy[0] = False
        (worker,) = until(workers_of)
        busy[0] = True
        until(lambda: has_ended(worker), 5)
        assert kiln.status()["compiling"] == 1
        busy[0] = False
        jobs.pause()
        model(noise(2, 7, 64))
    assert (rose["compiles"], rose["prebuilds"], rose["graph_calls"], rose["fallbacks"]) == (1, 1, 2, 0)


def test_a_host_that_is_short_of_room_has_it_at_once():
    on_card.start_host()
    import comfy.model_management as management

    from kiln.engine.hosts.comfy import room

    room.watch()
    with counted():
        kiln.compile_module(seeded(Stack(Residual())))(noise(1, 6, 64))
    (worker,) = until(lambda: [each for each in workers_of() if each.nice()])
    management.free_memory(2**50, torch.device("cuda", 0))
    assert has_ended(worker) and kiln.status()["compiling"] == 1
