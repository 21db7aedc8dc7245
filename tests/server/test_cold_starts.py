"""Servers that have to compile: progress, Cancel, restarts, fleets and background work."""

import os
import re
import shutil
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from devkit import prompts
from devkit.compiler import Compiler, has_ended, hurry, until, workers_of
from devkit.lab import Lab, copy_of_cache, flux
from devkit.matrix import wide
from devkit.meter import TOLERANCE, relative_error
from devkit.server import PromptError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="the compiler is a shell script")]


def cancel(lab, prompt_id):
    """What the prompt is waiting for never comes, so only Cancel can end it."""
    start = time.time()
    lab.interrupt()
    ended = dict(lab.wait(prompt_id, timeout=20)["status"]["messages"])["execution_interrupted"]
    print(f"Cancel took {ended['timestamp'] / 1000 - start:.2f} s")


def test_cancel_keeps_finished_graphs_and_a_restart_builds_nothing(lab, tmp_path):
    keys = lab.flux_graphs()
    missing = [keys[block] for block in ("DoubleStreamBlock", "SingleStreamBlock", "LastLayer")]
    base = tmp_path / "Zoë's Comfy 模型"
    cache, temp = copy_of_cache(base / "user" / "__kiln" / "cache", *missing), base / "temp folder é"
    compiler = Compiler(tmp_path / "bin")
    shutil.copy(os.environ["KILN_KEY_FILE"], cache.with_name("key"))
    temp.mkdir()
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": None}
    defaults = {"KILN_CACHE_DIR": None, "KILN_KEY_FILE": None}
    env = ascii_locale | defaults | compiler.environment | {"TMPDIR": str(temp), "KILN_WORKERS": "1"}
    with Lab(base, pack="Kiln ü pack", env=env) as server:
        compiler.hang(after=1)
        prompt_id = server.queue(flux())
        hung = compiler.wait_until_it_hangs()
        (worker,) = workers_of(server.pid)
        cancel(server, prompt_id)
        until(lambda: has_ended(worker) and has_ended(hung), 20)
        assert server.counters()["compiles"] == 1 and server.status()["compiling"] == 0

        compiler.work()
        prompt = flux()
        cold = server.compiled(prompt)
        assert cold.texts()[:-1] == ["Compiling graph 1 of 2", "Compiling graph 2 of 2"]
        assert re.match(r"Compiled 2 graphs in \d+ s", cold.texts()[-1])
        assert server.counters()["compiles"] == 3
        assert server.log().count("Starting server") == 1

        (worker,) = workers_of(server.pid)
        scratch = worker.environ()["TORCHINDUCTOR_CACHE_DIR"]
        psutil.Process(server.pid).kill()
        until(lambda: has_ended(worker), 20)
        assert not os.path.exists(scratch)
        server.stop()
        shutil.rmtree(temp)
        temp.mkdir()
        starts = compiler.starts
        server.start()
        warm = server.sample(prompt)
        assert warm.rose["graph_calls"] and warm.rose["disk_loads"] == len(server.status()["graphs"])
        assert not (warm.rose["compiles"] or warm.rose["verifications"] or warm.rose["fallbacks"])
        assert compiler.starts == starts and not workers_of(server.pid)
        assert torch.equal(warm.latent, cold.latent)
        # Windows allows 260 characters in all.
        assert max(len(str(file.relative_to(cache))) for file in cache.rglob("*")) <= 64

        save = prompts.node("KilnSaveGraph", model=["model_1", 0], name="plain", after=["sampler", 0])
        server.run(flux() | {"store": save})
        server.free()
        load = prompts.node("KilnLoadGraph", graph="plain.safetensors", on_failure="stop")
        server.compiled(prompts.sampling("flux", load))
        assert "Traceback" not in server.log().partition("Starting server")[2]


@pytest.mark.wide
def test_a_fleet_compiles_each_graph_once_and_outlives_a_killed_member(lab, tmp_path):
    keys = lab.flux_graphs()
    cache = copy_of_cache(tmp_path / "cache", keys["SingleStreamBlock"], keys["LastLayer"])
    compiler = Compiler(tmp_path / "bin")
    env = {"KILN_CACHE_DIR": str(cache), "KILN_WORKERS": "1"}
    with Lab(tmp_path / "other", env=env | compiler.environment) as other, lab.environment(**env):
        before = lab.counters()
        compiler.hang()
        other.queue(flux())
        compiler.wait_until_it_hangs()
        prompt_id = lab.queue(flux())
        until(lambda: lab.status()["compiling"] == 2)
        cancel(lab, prompt_id)
        assert not workers_of(lab.pid), "it was waiting for the other server's lock"

        # The other server finishes the first graph and dies while it holds the lock of the second.
        lab.free()
        prompt, loads = flux(), lab.counters()["disk_loads"]
        prompt_id = lab.queue(prompt)
        until(lambda: lab.status()["compiling"] == 2)
        psutil.Process(lab.pid).suspend()
        try:
            compiler.hang()
            hung = compiler.wait_until_it_hangs()
        finally:
            psutil.Process(lab.pid).resume()
        assert other.counters()["compiles"] == 1
        (worker,) = workers_of(other.pid)
        psutil.Process(other.pid).kill()
        until(lambda: has_ended(worker) and has_ended(hung), 20)
        latent = lab.latent(lab.wait(prompt_id))
        rose = lab.counters() - before
        assert rose["compiles"] == 1 and rose["graph_calls"] and not rose["fallbacks"]
        assert lab.counters()["disk_loads"] - loads == len(lab.status()["graphs"]) - 1
        assert torch.dist(latent, expected := lab.eager(prompt)) < 1e-3 * expected.norm()


@contextmanager
def one_graph_short(lab, folder):
    compiler = Compiler(folder / "bin")
    cache = copy_of_cache(folder / "cache", lab.flux_graphs()["LastLayer"])
    with lab.environment(KILN_CACHE_DIR=cache, **compiler.environment):
        yield compiler


def hurried(lab):
    """Returns the priority that the worker had."""
    (worker,) = until(lambda: workers_of(lab.pid))
    niceness = until(worker.nice, 10)
    hurry(lab.pid)
    return niceness


def test_background_leaves_a_block_to_the_host_until_its_graph_is_ready(lab, tmp_path):
    def paused_run(step=1):
        return flux(prompts.node("InMidStep", action="pause", step=step), when="background")

    with one_graph_short(lab, tmp_path) as compiler:
        compiler.hang()
        cancelled = lab.queue(paused_run())
        lab.wait_for_pause()
        lab.interrupt()
        lab.resume()
        assert PromptError(lab.wait(cancelled)).interrupted

        again = lab.queue(paused_run())
        lab.wait_for_pause()
        lab.resume()
        assert lab.wait(again, timeout=60)["status"]["completed"]

        prompt = flux(when="background")
        first = lab.sample(prompt)
        assert "1 graph in the background" in first.texts()[-1] and hurried(lab) == 19
        assert first.rose["graph_calls"] and first.rose["eager_calls"] == 2
        assert relative_error(first.latent, lab.eager(prompt)) < TOLERANCE

        # A workflow that ends in Free Cache must get its graphs too.
        lab.run(flux(when="background") | {"free": prompts.node("KilnFreeCache", value=["sampler", 0])})
        assert lab.status()["compiling"] == 1
        # And one without Kiln must not end the build.
        lab.run(prompts.without(flux(), "model_1"))
        assert lab.status()["compiling"] == 1

        # The graph becomes ready in the middle of this run.
        before, prompt_id = lab.counters(), lab.queue(paused_run(step=2))
        lab.wait_for_pause()
        compiler.work()
        until(lambda: not lab.status()["compiling"])
        lab.resume()
        assert lab.wait(prompt_id)["status"]["completed"]
        rose = lab.counters() - before
        assert rose["compiles"] == 1 and rose["eager_calls"] == 2

        assert not lab.compiled(flux(when="background")).rose["compiles"]
        (worker,) = workers_of(lab.pid)
        lab.run(prompts.without(flux(), "model_1"))
        assert not worker.is_running() and lab.status()["graphs"] == []
        # With every graph on disk there is nothing to wait for.
        assert not lab.compiled(flux(when="background")).rose["compiles"]


def test_texts_follow_a_background_build_and_saving_waits_for_it(lab, tmp_path):
    def shown():
        return lab.get("/kiln/texts?client_id=devkit")[-1]["nodes"]

    with one_graph_short(lab, tmp_path) as compiler:
        compiler.hang()
        lab.run(flux(when="background") | {"report": prompts.node("KilnReport", after=["sampler", 0])})
        assert shown()["model_1"]["brief"] == "building 1 graph" and "Still measuring" in shown()["report"]["text"]
        (worker,) = until(lambda: workers_of(lab.pid))
        worker.kill()
        until(lambda: shown()["model_1"]["brief"] == "a build failed")
        assert all("has failed" in each["text"] and "later run" not in each["text"] for each in shown().values())

        store = prompts.node("KilnSaveGraph", model=["model_1", 0], name="waited", after=["sampler", 0])
        prompt_id = lab.queue(flux(when="background") | {"store": store})
        until(lambda: shown().get("store", {}).get("busy"))
        compiler.work()
        assert lab.wait(prompt_id)["outputs"]["store"]["text"][0].endswith(" graphs to waited.safetensors.")
        assert shown()["model_1"]["brief"] == "ready for the next run"


def test_a_background_job_that_fails_never_makes_a_run_wait(lab, tmp_path):
    with one_graph_short(lab, tmp_path) as compiler:
        compiler.hang()
        lab.sample(flux(when="background"))
        (worker,) = until(lambda: workers_of(lab.pid))
        worker.kill()
        until(lambda: not lab.status()["compiling"])
        # A lost worker earns a second try, in the background again.
        compiler.fail()
        retry = lab.sample(flux(when="background"))
        assert not retry.rose["fallbacks"] and "1 graph in the background" in retry.texts()[-1]
        hurried(lab)
        until(lambda: not lab.status()["compiling"])
        starts = compiler.starts
        for _ in range(2):
            outcome = lab.sample(flux(when="background"))
            assert outcome.rose["graph_calls"] and outcome.rose["fallbacks"] == 1
            assert "final_layer" in outcome.texts()[-1] and "the compiler failed" in outcome.texts()[-1]
        assert compiler.starts == starts
        with pytest.raises(PromptError, match="the compiler failed"):
            lab.run(flux(when="background", on_failure="stop"))


@pytest.mark.parametrize(
    "event", ["Free Cache", *wide("another workflow", "Cancel in a run", "Cancel when idle", "the end")]
)
def test_building_ahead_ends_with_nothing_left(event, lab, tmp_path):
    def job(action="nothing"):
        return flux(prompts.node("InMidStep", action=action, step=1), sizes="auto")

    lab.flux_graphs()
    compiler, cache = Compiler(tmp_path / "bin"), copy_of_cache(tmp_path / "cache")
    for generic in cache.glob("*-*-*.kiln"):
        generic.unlink()
    variables = {"KILN_CACHE_DIR": str(cache), "KILN_PREBUILD": "1", **compiler.environment}
    with Lab(tmp_path / "server", env=variables) if event == "the end" else lab.environment(**variables) as own:
        server = own or lab
        compiler.hang()
        rose = server.sample(job()).rose
        assert rose["graph_calls"] and not rose["compiles"] and server.status()["compiling"]
        (worker,) = until(lambda: hurry(server.pid) or workers_of(server.pid))
        hurry(server.pid)
        processes, scratch = [worker, compiler.wait_until_it_hangs()], worker.environ()["TORCHINDUCTOR_CACHE_DIR"]
        if event == "another workflow":
            server.run(flux() | {"report": prompts.node("KilnReport")})
        elif event == "Free Cache":
            server.run({"free": prompts.node("KilnFreeCache"), "report": prompts.node("KilnReport")})
        elif event == "Cancel in a run":
            prompt_id = server.queue(job("pause"))
            server.wait_for_pause()
            assert server.status()["compiling"]
            server.interrupt()
            server.resume()
            assert PromptError(server.wait(prompt_id)).interrupted
        elif event == "Cancel when idle":
            server.interrupt()
        if event == "the end":
            psutil.Process(server.pid).kill()
        else:
            until(lambda: not server.status()["compiling"] and not workers_of(server.pid), 10)
        until(lambda: all(map(has_ended, processes)) and not os.path.exists(scratch), 20)
    assert not list(cache.glob(".*"))


def test_a_killed_worker_costs_one_block_its_graph_for_one_run(lab, tmp_path):
    with one_graph_short(lab, tmp_path):
        before, prompt = lab.counters(), flux()
        prompt_id = lab.queue(prompt)
        until(lambda: workers_of(lab.pid))[0].kill()
        latent = lab.latent(lab.wait(prompt_id))
        rose = lab.counters() - before
        assert rose["graph_calls"] and rose["fallbacks"] == 1 and rose["eager_calls"] == 2 and not rose["compiles"]
        assert "the compiler's process ended" in lab.status()["fallbacks"][-1]["reason"]
        assert torch.dist(latent, expected := lab.eager(prompt)) < 1e-3 * expected.norm()
        # The next run tries again.
        prompt_id = lab.queue(flux())
        until(lambda: workers_of(lab.pid))
        cancel(lab, prompt_id)
