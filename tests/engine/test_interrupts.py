"""Ctrl-C at any point, or a killed worker, leaves no patch, process or lock behind, and the next call gets graphs."""

import copy
import inspect
import os
import random
import signal
import sys
import threading
import types

import pytest
import torch

import kiln
from devkit.compiler import Compiler, has_ended, until, workers_of
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, last_reason, noise, seeded
from kiln.engine import forks, leftovers
from kiln.engine.compile.jobs import _BuildThread
from kiln.engine.hosts.diffusers.host import HOST
from kiln.engine.ir import flags
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.store import cache
from kiln.engine.trace.host import Substitute
from kiln.engine.trace.recorder import Recorder

pytestmark = pytest.mark.interpreted
needs_posix = pytest.mark.skipif(sys.platform == "win32" or DEVICE.type != "cpu", reason="needs the stand-in compiler")


@pytest.fixture(autouse=True)
def setting(monkeypatch):
    # A process that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr("kiln.engine.hosts.console.Console.progress", lambda *_: None)
    with torch.no_grad():
        yield
    signal.signal(signal.SIGINT, previous)


def state(model):
    return {
        "attributes": [sorted(vars(module)) for module in model.modules()],
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "switches": (torch.is_inference_mode_enabled(), torch._C._is_torch_function_enabled(), flags.current()),
        "hooks": (sys.getprofile(), signal.getsignal(signal.SIGINT)),
        "held": ([lock for lock in list(forks._locks) if lock._is_owned()], DEFAULT.steps.threads()),
        "changes": leftovers.pending(),
    }


def check_served(model, eager, x):
    with counted() as rose:
        assert relative_error(model(x), eager(x)) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (len(model.blocks), 0), kiln.report()


def call_with(action, point, call):
    """Python looks for signals as a function starts. Runs `action` at one such point, and returns their number."""
    count = 0

    def hook(frame, event, arg):
        nonlocal count
        # Python would swallow an exception in a generator that it is closing.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_name not in ("remove", "__del__"):
            count += 1
            if count == point:
                action()

    previous = sys.gettrace()
    sys.settrace(hook)
    try:
        call()
    finally:
        sys.settrace(previous)
    return count


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("is_first_call", [False, True])
def test_ctrl_c_at_any_point(is_first_call, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_AUDIT", "off")
    holder = types.SimpleNamespace(cast=abs)
    monkeypatch.setattr(HOST, "substitutes", lambda record: [Substitute(holder, "cast", round)])
    eager, x = seeded(Stack(Residual(), Residual())), noise(4, 64)
    model = kiln.compile_module(copy.deepcopy(eager))
    before = state(model)

    def prepare():
        for _ in range(4):
            check_served(model, eager, x)
        if is_first_call:
            DEFAULT.entries.clear()
            cache.clear()

    counts = [prepare() or call_with(None, 0, lambda: model(x)) for _ in range(3)]
    points, interrupted = range(1, min(counts) + 1), 0
    for point in (chosen := random.Random(0).sample(points, 60) if is_first_call else points):
        prepare()
        pressed = []
        try:
            call_with(lambda pressed=pressed: (pressed.append(1), press_ctrl_c()), point, lambda: model(x))
        except KeyboardInterrupt:
            # In here the traceback is alive, as it stays in a notebook.
            interrupted += 1
            assert state(model) == before and holder.cast is abs, point
            check_served(model, eager, x)
        else:
            assert not pressed, point
    assert interrupted > 0.9 * len(chosen) and not list(tmp_path.glob("*.part"))


def test_a_second_ctrl_c_ends_a_trace_at_once(monkeypatch):
    eager, x, survived = seeded(Stack(Residual(), Residual())), noise(4, 64), []
    model = kiln.compile_module(copy.deepcopy(eager))
    before = state(model)

    def stuck(*_):
        for press in (1, 2):
            press_ctrl_c()
            survived.append(press)

    DEFAULT.entries.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "record", stuck)
        model(x)
    assert survived == [1] and state(model) == before
    check_served(model, eager, x)


class Unheard(torch.nn.Module):
    """No cache has its graph."""

    def __init__(self):
        super().__init__()
        self.norm, self.offset = torch.nn.LayerNorm(64), random.SystemRandom().random()

    def forward(self, x):
        return self.norm(x) + self.offset


@needs_posix
@pytest.mark.own_workers
@pytest.mark.interpreted(False)
def test_ctrl_c_and_a_kill_during_a_compile(tmp_path, monkeypatch):
    compiler, eager, x, seen = Compiler(tmp_path), seeded(Stack(Unheard())), noise(4, 64), []
    for name, value in compiler.environment.items():
        monkeypatch.setenv(name, value)
    kiln.free_cache()
    model = kiln.compile_module(copy.deepcopy(eager), options={"sizes": "per-resolution"})
    before = state(model)

    def once_there_is(process, action):
        def watch():
            seen.extend([process(), *workers_of()])
            action(seen[-1])

        compiler.hang()
        threading.Thread(target=watch, daemon=True).start()

    def check_nothing_is_left():
        until(lambda: all(map(has_ended, seen)) and not workers_of())
        assert state(model) == before and not kiln.status()["compiling"]

    def cut_off(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_BuildThread, "start", cut_off)
        model(x)
    once_there_is(lambda: until(workers_of)[0], lambda worker: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model(x)
    check_nothing_is_left()

    once_there_is(compiler.wait_until_it_hangs, lambda worker: worker.kill())
    with counted() as rose:
        assert torch.equal(model(x), eager(x))
    assert rose["eager_calls"] == 1 and "process ended" in last_reason()
    check_nothing_is_left()
    compiler.work()
    check_served(model, eager, x)
    kiln.free_cache()
