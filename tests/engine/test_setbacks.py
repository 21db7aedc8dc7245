"""What must not cost a model its graphs for good, or hold anything up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kiln
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.backends.base import Backend
from kiln.engine.compile import failures, jobs
from kiln.engine.errors import RejectedError
from kiln.engine.runtime.engine import DEFAULT, Setup
from kiln.engine.runtime.execution import Compiled
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace.host import Host

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


def stack(blocks=3):
    return seeded(Stack(*(Residual() for _ in range(blocks))))


def served(model):
    with counted() as rose:
        torch.testing.assert_close(model(noise(4, 64)), model.forward(noise(4, 64)))
    return rose["graph_calls"]


@pytest.mark.parametrize(("holder", "name"), [(Compiled, "__call__"), (Backend, "kernel"), (Backend, "compile")])
def test_graphs_come_back_after_a_shortage_of_memory(holder, name, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("out of memory")

    model = kiln.compile_module(stack())
    with monkeypatch.context() as patch:
        patch.setattr(holder, name, full)
        assert served(model) == 0
    assert served(model) == 3


def test_a_rejection_is_kept_for_a_day(monkeypatch):
    backend, now = DEFAULT.backend(DEVICE), failures.time.time()
    failures.remember(backend, "a", RejectedError("no rule for this operator"))
    assert str(failures.recall(backend, "a")) == "no rule for this operator"
    monkeypatch.setattr(failures.time, "time", lambda: now + 25 * 3600)
    assert failures.recall(backend, "a") is None


def test_blocks_that_are_added_or_replaced_later_are_served():
    model = kiln.compile_module(stack(2))
    assert [served(model) for _ in range(4)] == [2] * 4
    model.blocks.append(seeded(Residual(), 1))
    assert served(model) == 3
    old, model.blocks[0] = model.blocks[0], seeded(Residual(), 2)
    assert served(model) == 3
    model.blocks = torch.nn.ModuleList([*model.blocks, old])
    assert served(model) == 4


def test_a_helper_thread_can_free_the_cache():
    model, freed = kiln.compile_module(stack()), []

    def free(*_):
        helper = threading.Thread(target=lambda: freed.append(kiln.free_cache()), daemon=True)
        helper.start()
        helper.join(60)

    model.blocks[1].register_forward_hook(free)
    with counted() as rose:
        result = model(noise(4, 64))
    assert len(freed) == 1 and freed[0]["graphs"] == 1 and rose["graph_calls"] == 3
    with torch.no_grad():
        torch.testing.assert_close(result, model.forward(noise(4, 64)))


class CancelError(Exception):
    pass


class Cancellable(Host):
    def __init__(self):
        self.is_waiting, self.cancelled = threading.Event(), False

    def check_cancel(self):
        if DEFAULT.jobs.pending() and self.cancelled:
            raise CancelError

    def is_cancel(self, error):
        return isinstance(error, CancelError)


def test_cancelling_one_run_leaves_a_job_that_another_waits_for(monkeypatch):
    go, backend = threading.Event(), DEFAULT.backend(DEVICE)

    def build(thread, job):
        go.wait(60)
        if not job.cancelled:
            job.build_here()

    def sample(host):
        run = Runner(host, model := stack(), Setup(), lambda *_: host.is_waiting.set())
        with torch.no_grad(), run.step("64", DEVICE):
            model(noise(4, 64))
        return run.summary

    monkeypatch.setattr(backend, "builds_in_worker", True)
    monkeypatch.setattr(jobs._BuildThread, "_build", build)
    with ThreadPoolExecutor(2) as threads:
        hosts = [Cancellable(), Cancellable()]
        cancelled, patient = (threads.submit(sample, host) for host in hosts)
        assert all(host.is_waiting.wait(60) for host in hosts)
        hosts[0].cancelled = True
        assert isinstance(cancelled.exception(60), CancelError)
        go.set()
        assert (patient.result(60).graph_calls, patient.result().eager_calls) == (3, 0)
