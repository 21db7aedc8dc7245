"""What the operator of a service counts on: no request waits for another's compile, and shipped graphs are enough."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import kiln
from devkit import pipelines
from devkit.matrix import wide
from devkit.meter import relative_error, warnings_in
from devkit.paths import ROOT
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.backends.interpreter import Interpreter
from kiln.engine.compile import failures
from kiln.engine.errors import RejectedError
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.store import cache

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]
PATIENCE_S = 120
LATER = [{"width": 48, "height": 64}, {"num_images_per_prompt": 3}, {"guidance_scale": 1.0}]


@pytest.fixture
def compiler(monkeypatch):
    """Its builds begin, and end only while it is open."""

    class Held:
        has_begun, is_open = threading.Event(), threading.Event()
        alive, low_priority = True, False

        def build(self, backend, program, autotune, poll):
            self.has_begun.set()
            assert self.is_open.wait(PATIENCE_S)
            return backend.compile(program, autotune)

        close = kill = wait = set_priority = lambda *_, **__: None

    monkeypatch.setattr(Interpreter, "builds_in_worker", True)
    monkeypatch.setattr("kiln.engine.compile.jobs.Worker", Held)
    Held.is_open.set()
    yield Held
    Held.is_open.set()


def hold(compiler):
    compiler.has_begun.clear()
    compiler.is_open.clear()


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_warm_calls_and_the_status_go_on_while_another_size_compiles(compiler, is_on_disk):
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    warm, cold, call = noise(2, 8, 64), noise(2, 12, 64), torch.no_grad()(model)
    call(warm)
    if is_on_disk:
        kiln.free_cache()
    hold(compiler)
    before = kiln.status()["seconds"]["waiting"]
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, cold)
        assert compiler.has_begun.wait(PATIENCE_S)
        with counted() as rose:
            for _ in range(3):
                assert relative_error(pool.submit(call, warm).result(PATIENCE_S / 2), model.forward(warm)) < 1e-5
        assert rose["graph_calls"] == 6 and kiln.status()["compiling"] == 1 and not first.done()
        compiler.is_open.set()
        assert relative_error(first.result(PATIENCE_S), model.forward(cold)) < 1e-5
    with counted() as rose:
        assert relative_error(call(cold), model.forward(cold)) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"], rose["compiles"]) == (2, 0, 0)
    assert kiln.status()["seconds"]["waiting"] > before and kiln.status()["seconds"]["tracing"] > 0


def test_one_call_waits_for_the_graphs_that_are_built_ahead(compiler, monkeypatch):
    monkeypatch.setenv("KILN_PREBUILD", "1")
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    with monkeypatch.context() as not_yet, torch.no_grad():
        not_yet.setattr(DEFAULT.prebuilds, "start", lambda: None)
        model(noise(2, 8, 64))
    hold(compiler)
    assert kiln.wait_until_built(timeout=0.2) is False
    compiler.is_open.set()
    assert kiln.wait_until_built() is True
    with counted() as rose:
        model(noise(3, 13, 64))
    assert (rose["graph_calls"], rose["compiles"]) == (2, 0)


@pytest.mark.parametrize("timeout", ["10", -1, float("nan")])
def test_a_timeout_is_a_number_of_seconds(timeout):
    with pytest.raises(kiln.KilnError, match="number of seconds"):
        kiln.wait_until_built(timeout)


def test_never_compiles_nothing_and_says_what_is_missing(caplog):
    model, x = kiln.compile_module(seeded(Stack(Residual(), Residual()))), noise(2, 8, 64)
    torch.no_grad()(model)(x)
    kiln.free_cache()
    kiln.compile_module(model, options={"when": "never"})
    for given, served in ((x, 4), (noise(2, 9, 64), 0)):
        with counted() as rose:
            assert all(relative_error(model(given), model.forward(given)) < 1e-5 for _ in range(2))
        assert (rose["graph_calls"], rose["eager_calls"], rose["compiles"]) == (served, 4 - served, 0)
    assert kiln.status()["fallbacks"][-1]["code"] == "not_built" and len(warnings_in(caplog)) == 1
    kiln.compile_module(model, options={"when": "never", "on_failure": "stop"})
    with pytest.raises(kiln.KilnError, match="never"), torch.no_grad():
        model(noise(2, 9, 64))


def test_a_folder_that_is_loaded_late_serves_the_sizes_that_had_no_graphs(tmp_path):
    class Pipe:
        def __init__(self):
            self.unet = seeded(Stack(Residual(), Residual()))

    x, call = noise(2, 8, 64), torch.no_grad()(lambda pipe: pipe.unet(x))
    call(pipe := kiln.compile_pipe(Pipe()))
    kiln.save_pipe(pipe, tmp_path / "graphs")
    kiln.free_cache(disk=True)
    expected = call(pipe := kiln.compile_pipe(Pipe(), options={"when": "never"}))
    with counted() as rose:
        assert relative_error(call(kiln.load_pipe(pipe, tmp_path / "graphs")), expected) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)


def test_what_another_process_was_refused_meanwhile_is_not_compiled_again(compiler, monkeypatch):
    @contextmanager
    def after_another(name, keep_waiting):
        failures.remember(DEFAULT.backend(noise(1).device), name, RejectedError("the compiler failed (over there)"))
        yield

    monkeypatch.setattr(cache, "building", after_another)
    torch.no_grad()(kiln.compile_module(seeded(Stack(Residual(), Residual()))))(noise(2, 8, 64))
    assert not compiler.has_begun.is_set() and "over there" in kiln.status()["fallbacks"][-1]["reason"]


def test_a_build_of_torch_without_distributed_will_do(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for name in ("is_initialized", "get_rank", "get_world_size", "Work"):
        monkeypatch.delattr(torch.distributed, name)
    with counted() as rose:
        kiln.compile_module(seeded(Stack(Residual(), Residual())))(noise(2, 8, 64))
    assert rose["graph_calls"] == 2 and kiln.wait_until_built() and "This is rank" not in kiln.report()


_DEPLOYED = """
import json, sys
from devkit.paths import import_kiln
kiln = import_kiln()
from devkit import pipelines
from devkit.meter import assert_same
name, folder, requests = sys.argv[1:]
pipe, eager = kiln.load_pipe(pipelines.build(name), folder), pipelines.build(name)
for request in json.loads(requests):
    assert_same(pipe, eager, **request)
print(json.dumps(kiln.status()["counters"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("sd15", "interpreter"), *wide(("flux", "inductor"))])
def test_the_folder_of_one_image_serves_other_requests_with_no_compiler_and_no_cache(
    name, backend, tmp_path, monkeypatch
):
    monkeypatch.setenv("KILN_BACKEND", backend)
    monkeypatch.setenv("KILN_PREBUILD", "1")
    pipelines.generate(pipe := kiln.compile_pipe(pipelines.build(name)))
    kiln.save_pipe(pipe, tmp_path / "graphs")
    (tmp_path / "file").touch()
    bare = {"KILN_CACHE_DIR": str(tmp_path / "file" / "cache"), "PATH": "", "CXX": str(tmp_path / "none")}
    requests = json.dumps(LATER + [{"max_sequence_length": 11}] * (name == "flux"))
    command = [sys.executable, "-c", _DEPLOYED, name, tmp_path / "graphs", requests]
    output = subprocess.run(command, cwd=ROOT, env=os.environ | bare, stdout=subprocess.PIPE, check=True).stdout
    counters = json.loads(output.splitlines()[-1])
    assert counters["graph_calls"] and not (counters["compiles"] or counters["eager_calls"])


def test_the_status_shows_a_failed_load_and_evictions(tmp_path, monkeypatch):
    kiln.load_pipe(pipelines.build("sd15"), tmp_path / "nowhere")
    assert "nowhere" in kiln.status()["load_failures"][-1]
    monkeypatch.setenv("KILN_RESOLUTIONS", "1")
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())), options={"sizes": "per-resolution"})
    before = kiln.status()["evictions"]
    with counted() as rose:
        for tokens in (8, 9, 10):
            model(noise(2, tokens, 64))
    assert rose["graph_calls"] == 6 and kiln.status()["evictions"] == before + 2
    assert (kiln.status()["rank"], kiln.status()["world_size"]) == (0, 1) and not torch.distributed.is_initialized()
