"""A forked child gets graphs whatever the parent's other threads were doing, and leaves the parent's workers alone."""

import faulthandler
import os
import random
import sys
import threading
import traceback
import types
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import torch
from tqdm import TMonitor
from tqdm.std import TqdmDefaultWriteLock, tqdm

import kiln
from devkit import jobs
from devkit.compiler import hurry, until, workers_of
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine import forks
from kiln.engine.hosts.diffusers.host import HOST
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.trace.host import Substitute
from kiln.engine.trace.recorder import Recorder

pytestmark = [
    pytest.mark.own_workers,
    pytest.mark.interpreted,
    pytest.mark.skipif(sys.platform != "linux" or DEVICE.type != "cpu", reason="torch can be forked only there"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def in_child(work, seconds=60):
    if not (pid := os.fork()):
        try:
            # The watchdog thread of pytest, if there is one, is not here to be replaced.
            threading.Timer(seconds, lambda: (faulthandler.dump_traceback(2), os._exit(2))).start()
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0


def served(model, rows=4):
    x = noise(rows, 64)
    with counted() as rose:
        assert relative_error(model(x), model.forward(x)) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (len(model.blocks), 0), kiln.report()
    assert not [module for module in model.modules() if "forward" in vars(module)]
    return rose


@contextmanager
def another_thread_paused(work):
    """`work` is given the function that pauses it."""
    reached, resume = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(lambda: (reached.set(), resume.wait(120)),), daemon=True)
    thread.start()
    try:
        assert reached.wait(60)
        yield
    finally:
        resume.set()
        thread.join()


def test_locks_that_another_thread_holds_are_free_in_the_child(monkeypatch):
    monkeypatch.setattr(forks, "_PATIENCE_S", 0.01)
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    served(model)
    # One that woke would wait for the lock below, with tqdm's other lock in hand, which all processes share.
    for thread in threading.enumerate():
        if isinstance(thread, TMonitor):
            thread.exit()

    def hold(pause):
        with ExitStack() as held:
            for lock in (*forks._locks, DEFAULT.stats._lock, TqdmDefaultWriteLock.th_lock):
                held.enter_context(lock)
            pause()

    with another_thread_paused(hold):
        in_child(lambda: (served(model, 6), kiln.free_cache(), served(model), tqdm().close()))


def test_a_step_and_a_trace_of_another_thread_are_undone_in_the_child(monkeypatch):
    monkeypatch.setattr(forks, "_PATIENCE_S", 0.01)
    model, holder = kiln.compile_module(seeded(Stack(Residual(), Residual()))), types.SimpleNamespace(cast=abs)
    monkeypatch.setattr(HOST, "substitutes", lambda _: [Substitute(holder, "cast", round)])
    DEFAULT.entries.clear()
    record = Recorder.record

    def step(pause):
        def pausing(*_):
            Recorder.record = record
            pause()
            raise RuntimeError("ended by the test")

        monkeypatch.setattr(Recorder, "record", pausing)
        with torch.no_grad():
            model(noise(4, 64))

    def child():
        assert holder.cast is abs
        served(model)
        kiln.free_cache()

    with another_thread_paused(step):
        assert holder.cast is not abs and "forward" in vars(model.blocks[0])
        in_child(child)


def test_the_thread_that_forks_may_be_in_a_step():
    model, x, pids = seeded(Stack(Residual(), Residual())), noise(4, 64), []
    expected = model(x)
    hook = model.blocks[1].register_forward_pre_hook(lambda *_: pids.append(os.fork()))
    kiln.compile_module(model.blocks[1])
    is_right = False
    try:
        with counted() as rose:
            actual = model(x)
        hook.remove()
        is_right = relative_error(actual, expected) < 1e-5 and rose["graph_calls"] == 1
    finally:
        if pids == [0]:
            os._exit(not is_right)
    assert is_right and os.waitpid(pids[0], 0)[1] == 0


class Unheard(torch.nn.Module):
    """No cache has its graph."""

    def __init__(self):
        super().__init__()
        self.norm, self.offset = torch.nn.LayerNorm(64), random.SystemRandom().random()

    def forward(self, x):
        return self.norm(x) + self.offset


@pytest.mark.interpreted(False)
def test_a_child_builds_for_itself_while_the_parent_is_building():
    kiln.free_cache()
    parents, childs = (kiln.compile_module(seeded(Stack(Unheard())), options={"sizes": "any-size"}) for _ in range(2))
    results = []
    thread = threading.Thread(target=lambda: results.append(served(parents)), daemon=True)
    thread.start()
    (worker,) = until(workers_of)
    pipes = {os.readlink(f"/proc/{worker.pid}/fd/{name}") for name in os.listdir(f"/proc/{worker.pid}/fd")}

    def child():
        with os.scandir("/proc/self/fd") as entries:
            assert not {pipe for pipe in pipes if "pipe" in pipe} & {os.readlink(entry.path) for entry in entries}
        assert not kiln.status()["compiling"] and served(childs)["compiles"] == 1
        kiln.free_cache()
        assert not psutil.Process().children()

    in_child(child, seconds=600)
    thread.join()
    assert results[0]["compiles"] == 1 and workers_of() == [worker]

    # A graph for any size starts OpenMP's threads, which the child does not have.
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        served(parents, 6)
        in_child(lambda: served(parents, 6))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.interpreted(False)
def test_a_child_gets_the_graph_that_the_parent_is_building_in_the_background():
    kiln.free_cache()
    model = kiln.compile_module(seeded(Stack(Unheard())), options={"when": "background"})

    def run_pause_and_run():
        with counted():
            model(noise(4, 64))
        jobs.pause()
        served(model)

    with counted() as rose:
        model(noise(4, 64))
    assert rose["eager_calls"] == 1 and until(lambda: [each for each in workers_of() if each.nice() == 19])
    # The child waits for this worker, and does not see it.
    hurry()
    in_child(run_pause_and_run, seconds=600)
    run_pause_and_run()
