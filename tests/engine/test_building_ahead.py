"""Building ahead: what it builds, how it gives way, and what it leaves behind. Also failures that are remembered."""

import contextlib
import copy
import errno
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import psutil
import pytest
import torch

import kiln
from devkit import jobs
from devkit.compiler import Compiler, has_ended, hurry, until, workers_of
from devkit.meter import relative_error
from devkit.paths import ROOT
from devkit.toys import DEVICE, Residual, Stack, counted, last_reason, noise, seeded
from kiln.engine.backends.interpreter import Interpreter
from kiln.engine.compile.ahead import Prebuilds
from kiln.engine.errors import KilnError
from kiln.engine.hosts import attach
from kiln.engine.hosts.console import Console
from kiln.engine.options import Options
from kiln.engine.runtime.engine import DEFAULT, Engine
from kiln.engine.store import cache
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.own_workers

needs_posix = pytest.mark.skipif(sys.platform == "win32" or DEVICE.type != "cpu", reason="needs the stand-in compiler")


class Unheard(Residual):
    """No cache has a graph or a plan for it."""

    def __init__(self):
        super().__init__(8 * random.SystemRandom().randint(2, 64))
        self.register_buffer("unused", torch.zeros(random.SystemRandom().randint(2, 2**16)))

    def forward(self, x):
        return super().forward(x) + self.unused[0]


@pytest.fixture(autouse=True)
def is_on(monkeypatch):
    monkeypatch.delenv("KILN_PREBUILD")
    kiln.free_cache()
    yield
    kiln.free_cache()


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    made = Compiler(tmp_path)
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    return made


def call(model, batch=1, rows=6):
    """Returns the rise of the counters of the model's engine."""
    engine, x = attach.attachment_of(model).setup.engine, noise(batch, rows, model.blocks[0].layer.in_features)
    before = engine.stats.counters()
    with torch.no_grad():
        assert relative_error(model(x), model.forward(x)) < 1e-4
    return {name: count - before[name] for name, count in engine.stats.counters().items()}


def restarted(model, **options):
    """A copy in an engine of its own, which shares only the disk."""
    attach.attach(model := copy.deepcopy(model), Host(), Options(**options), Console(), Engine())
    return model


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [({}, "", 1), ({"sizes": "any-size"}, "1", 0), ({"sizes": "per-resolution"}, "", 0), ({}, "0", 0), ({}, " Off", 0)],
)
def test_only_what_no_job_has_asked_for_counts_as_built_ahead(options, variable, expected, monkeypatch):
    monkeypatch.setenv("KILN_PREBUILD", variable)
    model = kiln.compile_module(seeded(Stack(Unheard())), options=options)
    first, later = call(model), call(model, 3, 7)
    assert (first["compiles"], first["prebuilds"], first["graph_calls"]) == (1, expected, 1)
    is_covered = expected or options == {"sizes": "any-size"}
    assert (later["compiles"], later["prebuilds"], later["graph_calls"]) == (not is_covered, 0, 1)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("KILN_PREBUILD", "never")
    with pytest.raises(KilnError, match="KILN_PREBUILD is 'never'.*set it to 0"):
        kiln.compile_module(Residual())


@pytest.mark.interpreted
def test_a_restart_builds_what_is_missing_without_tracing_for_it(monkeypatch):
    model = seeded(Stack(Unheard()))
    with monkeypatch.context() as patch:
        patch.setattr("kiln.engine.compile.ahead.Prebuilds.start", lambda _: None)
        assert call(restarted(model))["prebuilds"] == 0
    monkeypatch.setattr("kiln.engine.compile.ahead.Planner._make", lambda *_: pytest.fail("it planned again"))
    assert [call(restarted(model))["prebuilds"] for _ in range(2)] == [1, 0]
    rose = call(restarted(model), 2, 9)
    assert (rose["compiles"], rose["graph_calls"]) == (0, 1)


@pytest.mark.interpreted
def test_a_failure_in_planning_costs_nothing(monkeypatch):
    monkeypatch.setattr("kiln.engine.compile.other_sizes.variations", lambda *_, **__: 1 / 0)
    rose = call(kiln.compile_module(seeded(Stack(Unheard()))))
    assert (rose["graph_calls"], rose["fallbacks"], rose["prebuilds"]) == (1, 0, 0)


@pytest.mark.interpreted
def test_a_small_cache_keeps_its_limit_and_nothing_is_built_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_CACHE_GB", str(4000 / 2**30))
    model = kiln.compile_module(seeded(Stack(Unheard())))
    built = call(model)["prebuilds"]
    for file in tmp_path.glob("*-*-*.kiln"):
        file.unlink()
    kiln.free_cache()
    assert (built, call(model)["prebuilds"]) == (1, 0) and kiln.status()["disk"]["bytes"] <= 4000


def start_building_ahead(compiler):
    """Returns the model, and the worker, whose compiler hangs."""
    model = kiln.compile_module(seeded(Stack(Unheard())))
    compiler.hang(after=1)
    assert call(model)["compiles"] == 1
    (worker,) = until(lambda: [each for each in workers_of() if each.nice() == 19])
    time.sleep(0.1)
    hurry()
    compiler.wait_until_it_hangs()
    assert kiln.status()["compiling"] == 1
    return model, worker


@needs_posix
def test_a_job_takes_over_a_build_that_is_under_way(compiler):
    model, worker = start_building_ahead(compiler)
    graphs = compiler.graphs
    threading.Thread(target=lambda: until(DEFAULT.jobs.asked_for) and compiler.work(), daemon=True).start()
    rose = call(model, 2, 9)
    assert (rose["compiles"], rose["prebuilds"], rose["graph_calls"]) == (1, 0, 1)
    assert compiler.graphs == graphs and workers_of() == [worker]
    # As when the host needs the memory.
    DEFAULT.jobs.make_way()
    assert has_ended(worker)


@needs_posix
def test_it_gives_way_to_another_job_holds_no_model_and_goes_on_afterwards(compiler):
    model, worker = start_building_ahead(compiler)
    gone, again = weakref.ref(model.blocks[0].layer.weight), copy.deepcopy(model)
    del model
    gc.collect()
    assert gone() is None
    threading.Thread(target=lambda: until(lambda: has_ended(worker)) and compiler.work(), daemon=True).start()
    with counted() as rose:
        call(kiln.compile_module(seeded(Stack(Unheard())), options={"sizes": "per-resolution"}))
        jobs.pause()
    assert (rose["compiles"], rose["prebuilds"]) == (1, 1)
    assert call(kiln.compile_module(again), 2, 9)["compiles"] == 0


@pytest.mark.wide
@needs_posix
def test_freeing_the_cache_leaves_nothing_and_the_next_run_goes_on(compiler):
    model, worker = start_building_ahead(compiler)
    processes, scratch = [worker, *worker.children(recursive=True)], Path(worker.environ()["TORCHINDUCTOR_CACHE_DIR"])
    kiln.free_cache()
    until(lambda: all(map(has_ended, processes)), 10)
    assert not (kiln.status()["compiling"] or scratch.exists() or [*Path(os.environ["KILN_CACHE_DIR"]).glob(".*")])
    compiler.work()
    with counted() as rose:
        call(model)
        jobs.pause()
    assert (rose["compiles"], rose["prebuilds"]) == (0, 1) and not workers_of()


@pytest.mark.wide
@needs_posix
def test_a_job_does_not_wait_behind_a_graph_that_another_process_is_building_ahead():
    held = contextlib.ExitStack()

    def start(self, original=Prebuilds.start):
        for name in self._wanted:
            held.enter_context(cache.building(name, lambda: True))
        monkeypatch.undo()
        original(self)

    with held, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Prebuilds, "start", start)
        call(kiln.compile_module(seeded(Stack(Unheard()))))
        until(lambda: any(thread.job for thread in DEFAULT.jobs._threads))
        rose = call(kiln.compile_module(seeded(Stack(Unheard())), options={"sizes": "per-resolution"}))
        assert (rose["compiles"], rose["prebuilds"], kiln.status()["compiling"]) == (1, 0, 1)


_SCRIPT = """
import sys, torch
from devkit.paths import import_kiln
kiln = import_kiln()
from devkit.compiler import until, workers_of
from devkit.toys import Residual, Stack, noise, seeded
with torch.no_grad():
    kiln.compile_module(seeded(Stack(Residual(int(sys.argv[1])))))(noise(1, 6, int(sys.argv[1])))
print(until(workers_of)[0].pid, kiln.status()["compiling"])
"""


@pytest.mark.wide
@needs_posix
def test_a_script_that_is_done_exits_and_takes_its_worker_along(compiler):
    compiler.hang(after=1)
    command = [sys.executable, "-c", _SCRIPT, str(random.SystemRandom().randint(600, 2000))]
    pid, pending = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=300).stdout.split()
    assert int(pending) == 1 and not psutil.pid_exists(int(pid))


@pytest.mark.interpreted
@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
@pytest.mark.parametrize(
    ("error", "is_remembered"),
    [
        (NotImplementedError("no rule for this operator"), True),
        (OSError(28, "the disk is full"), False),
        (RuntimeError("C++: fatal error: error writing to a file: No space left on device"), False),
        (RuntimeError("g++: fatal error: Killed signal terminated program cc1plus"), False),
        (RuntimeError("C++: error: cannot write main.so: " + os.strerror(errno.EFBIG)), False),
        (RuntimeError("collect2: error: ld terminated with signal [" + signal.strsignal(signal.SIGSEGV) + "]"), False),
        (RuntimeError("g++: internal compiler error: File size limit exceeded signal terminated program as"), False),
        (MemoryError(), False),
        (subprocess.CalledProcessError(1, "gcc"), False),
        (torch.AcceleratorError("CUDA error: all CUDA-capable devices are busy or unavailable"), False),
    ],
)
def test_a_failure_outlasts_a_restart_unless_its_cause_may_pass(error, is_remembered, sizes, monkeypatch):
    model = seeded(Stack(Unheard()))

    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "build", fail)
        assert call(first := restarted(model, sizes=sizes))["eager_calls"] == 1
    rose = call(second := restarted(model, sizes=sizes))
    assert (rose["eager_calls"], rose["graph_calls"]) == (is_remembered, not is_remembered)
    if is_remembered:
        told = [attach.attachment_of(each).setup.engine.status()["fallbacks"] for each in (first, second)]
        assert told[0] == told[1] and "no rule for this operator" in told[1][0]["reason"]
        kiln.free_cache()
        assert call(restarted(model, sizes=sizes))["graph_calls"] == 1


@needs_posix
def test_a_failure_stands_until_the_compiler_or_kiln_changes(compiler, monkeypatch):
    model = kiln.compile_module(seeded(Stack(Unheard())), options={"sizes": "per-resolution"})

    def starts_after_a_restart():
        before = compiler.graphs
        DEFAULT.graphs.forget_failures()
        attach.attachment_of(model).end_runs()
        assert call(model)["eager_calls"] == 1 and "out of order" in last_reason()
        return compiler.graphs - before

    compiler.fail()
    assert [starts_after_a_restart() for _ in range(2)] == [1, 0]
    os.utime(compiler.path, (1, 1))
    assert [starts_after_a_restart() for _ in range(2)] == [1, 0]
    monkeypatch.setattr(DEFAULT.backend(DEVICE), "cache", cache.Cache("1a7e20"))
    assert starts_after_a_restart() == 1
