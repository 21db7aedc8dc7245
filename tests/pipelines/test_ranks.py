"""Models that are split among processes give one eager process's result, and every rank issues eager's collectives."""

import datetime
import functools
import logging
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, nullcontext
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import kiln
from devkit import card, pipelines, ranks, stages
from devkit.matrix import only
from devkit.meter import TOLERANCE, relative_error
from devkit.models.flops import flops_outside_graphs
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.backends.interpreter import Interpreter
from kiln.engine.compile.worker import Worker
from kiln.engine.ir.program import CALL_OUT
from kiln.engine.runtime import execution
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.store import locks
from kiln.engine.trace import tracer
from kiln.engine.trace.host import Host

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.slow,
    pytest.mark.usefixtures("nothing_cached"),
    pytest.mark.skipif(sys.platform == "win32" or not dist.is_available(), reason="needs gloo and fork"),
]


def on_ranks(count, *work, **settings):
    if DEVICE.type == "cuda" and (torch.cuda.device_count() < count or card.is_mock()):
        pytest.skip(f"needs {count} GPUs")
    return ranks.on_ranks(count, *work, **settings)


def issuing(call):
    before = ranks.collectives()
    return call(), ranks.collectives() - before


def checks_unequally_often(call, expected, count):
    """Only the last rank audits every call, and it loses its graphs halfway. Gives the counts of the last step."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    for step in range(4):
        os.environ["KILN_AUDIT"] = "all" if is_last and step < 3 else "off"
        if step == 2 and is_last:
            kiln.free_cache()
        with counted() as rose:
            result, issued = issuing(call)
        assert relative_error(result, expected) < TOLERANCE and issued == count, (step, issued, count)
    return rose


def split_model(name, kind, builds_ahead=False):
    os.environ["KILN_PREBUILD"] = str(int(builds_ahead and dist.get_rank() > 0))
    model, given = ranks.transformer(name, "uneven" in kind)
    expected = model(**given)[0]
    ranks.split(model, kind)

    def call():
        return model(**given)[0]

    call()
    (_, count), whole = issuing(call), flops_outside_graphs(call)
    kiln.compile_module(model)
    rose = checks_unequally_often(call, expected, count)
    assert count and rose["graph_calls"] and (not rose["eager_calls"] or "nested" in kind), kiln.report()
    assert flops_outside_graphs(call) < 0.05 * whole
    assert f"rank {dist.get_rank()} of {dist.get_world_size()}" in kiln.report()


IN_CI = [
    ("flux", "ulysses", 2),
    ("wan", "ulysses, uneven", 4),
    ("wan", "ring", 2),
    ("wan", "tensor", 2),
    ("wan", "fsdp, nested", 2),
]
EVERY = [(name, kind, count) for name in ("flux", "wan") for kind in ranks.KINDS for count in (2, 4)]


@pytest.mark.parametrize(("name", "kind", "count"), only(IN_CI, EVERY))
def test_a_split_model_matches_one_eager_process(name, kind, count):
    on_ranks(count, split_model, name, kind)


@pytest.mark.wide
@pytest.mark.parametrize(("name", "kind"), [("flux", "ulysses, uneven"), ("flux", "tensor"), ("wan", "fsdp")])
def test_it_does_so_while_one_rank_alone_builds_ahead(name, kind):
    on_ranks(2, split_model, name, kind, True)


@pytest.mark.wide
@pytest.mark.interpreted(False)
@pytest.mark.own_workers
@pytest.mark.parametrize(("name", "kind"), [("flux", "ulysses"), ("wan", "tensor"), ("wan", "ring")])
def test_it_does_so_with_compiled_graphs(name, kind):
    on_ranks(2, split_model, name, kind)


@torch.library.custom_op("pack::summed", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x := x.clone())
    return x


summed.register_fake(torch.empty_like)


class InOperator(Residual):
    def forward(self, x):
        return summed(super().forward(x)) / 2


class InPlace(Residual):
    def forward(self, x):
        dist.all_reduce(y := super().forward(x))
        return y / 2


class Overlapping(Residual):
    def forward(self, x):
        total = functional.all_reduce(x.sin(), "sum", dist.group.WORLD)
        own = super().forward(x)
        return own + functional.all_gather_tensor(own, 0, dist.group.WORLD).sum(0) / 8 + total


class Unwaited(Residual):
    def forward(self, x):
        return functional.all_reduce(super().forward(x), "sum", dist.group.WORLD)


def start_sum(y):
    return dist.all_reduce(y, async_op=True)


class HandledInPatch(Residual):
    def __init__(self):
        super().__init__()
        self.start = start_sum

    def forward(self, x):
        work = self.start(y := x.sin())
        own = super().forward(x)
        work.wait()
        return own + y


class Handled(Residual):
    def forward(self, x):
        work = dist.all_reduce(y := x.sin(), async_op=True)
        own = super().forward(x)
        work.wait()
        return own + y


def stack_of(kind):
    return seeded(Stack(kind(), kind())).to(ranks.device()), noise(4, 64, seed=dist.get_rank()).to(ranks.device())


def own_collectives():
    for kind in (InOperator, InPlace, Overlapping, Unwaited, Handled, HandledInPatch):
        model, x = stack_of(kind)
        expected, count = issuing(lambda model=model, x=x: model(x) + 0)
        kiln.compile_module(model)
        rose = checks_unequally_often(lambda model=model, x=x: model(x) + 0, expected, count)
        # A graph cannot hold the handle of a collective, so it serves that block's children.
        assert "Handled" in kind.__name__ or (rose["graph_calls"], rose["eager_calls"]) == (2, 0), (kind, kiln.report())


def test_a_blocks_own_collectives_are_issued_once():
    on_ranks(2, own_collectives)


def order_of_work():
    model, x = stack_of(Overlapping)
    trace = tracer.trace(Host(), model.blocks[0], (x,), {})
    cuts = iter("issue" if each.callee else "wait" for each in trace.call_outs)
    return [next(cuts) if name == CALL_OUT else name.split(".")[1] for name, *_ in trace.program.ops]


def test_a_collective_is_waited_for_only_where_its_result_is_used():
    for order in on_ranks(2, order_of_work):
        kept = [each for each in order if each in ("issue", "wait", "linear", "sum")]
        assert kept == ["issue", "linear", "issue", "wait", "sum", "wait"]


def out_of_memory(after):
    own, calls = execution.Compiled.__call__, []

    def call(*args):
        calls.append(1)
        if after < len(calls) <= after + 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return own(*args)

    return mock.patch.object(execution.Compiled, "__call__", call)


def wrong_graphs():
    own = Interpreter.load
    return mock.patch.object(Interpreter, "load", lambda *a: lambda given: [each + 1 for each in own(*a)(given)])


def faults_on_one_rank():
    logging.disable(logging.ERROR)
    model, x = stack_of(Overlapping)
    expected, count = issuing(lambda: model(x))
    faults = [stages.failing(function, after) for function in stages.FUNCTIONS for after in (0, 1)]
    faults += [stages.failing("runtime.execution:Compiled.__call__", after) for after in range(2, 12)]
    for number, fault in enumerate([*faults, *map(out_of_memory, range(12)), wrong_graphs()]):
        if dist.get_rank():
            kiln.free_cache(disk=True)
            kiln.uncompile_module(model)
        with fault if dist.get_rank() else nullcontext(), counted() as rose:
            kiln.compile_module(model)
            for _ in range(3):
                result, issued = issuing(lambda: model(x))
                assert relative_error(result, expected) < TOLERANCE and issued == count, (number, issued, count)
        assert dist.get_rank() or (rose["graph_calls"], rose["eager_calls"]) == (6, 0)


def with_own_cache(folder, work):
    os.environ["KILN_CACHE_DIR"] = str(folder / str(dist.get_rank()))
    return work()


def test_a_fault_on_one_rank_at_any_stage_leaves_all_with_the_right_result(tmp_path):
    on_ranks(2, with_own_cache, tmp_path, faults_on_one_rank, timeout=60)


def slow_compiler_on_one_rank():
    said, may_end = [], threading.Event()
    logging.getLogger("kiln").addFilter(lambda record: said.append(record.getMessage()))

    class Slow:
        alive, low_priority = True, False
        close = kill = wait = set_priority = lambda *_, **__: None

        def build(self, backend, program, autotune, poll):
            may_end.wait()
            return backend.compile(program, autotune)

    model, x = stack_of(Overlapping)
    expected = model(x)
    # Kiln goes by the shortest of all groups. The others' timeout is long, so that the test does not depend on times.
    dist.new_group(timeout=datetime.timedelta(seconds=2))
    with ExitStack() as patches:
        if dist.get_rank():
            patches.enter_context(mock.patch.object(Interpreter, "builds_in_worker", True))
            patches.enter_context(mock.patch("kiln.engine.compile.jobs.Worker", Slow))
        assert relative_error(kiln.compile_module(model)(x), expected) < TOLERANCE
        # Until the next collective, all its models together get no more time than one.
        waited = DEFAULT.stats.seconds_since_collective()
        DEFAULT.stats.spend("waiting", 1000)
        assert (waited, DEFAULT.stats.seconds_since_collective()) == (0, pytest.approx(1000))
        assert kiln.wait_until_built(0.3) != bool(dist.get_rank())
        with mock.patch("kiln.engine.ranks.patience", lambda: 999), counted() as rose:
            kiln.compile_module(seeded(Stack(Residual(), Residual())).to(x.device))(x)
        assert rose["eager_calls"] == 2 * dist.get_rank()
        may_end.set()
        kiln.wait_until_built()
        with counted() as rose:
            assert relative_error(model(x), expected) < TOLERANCE
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)
    return [any(words in each for each in said) for words in ("Rank 1 is still compiling", "rank 1 is still waiting")]


def test_a_rank_stops_waiting_for_its_compiler_before_the_others_time_out_and_says_why(tmp_path):
    assert on_ranks(2, with_own_cache, tmp_path, slow_compiler_on_one_rank) == [[False] * 2, [True] * 2]


def compile_together():
    model, x = stack_of(InPlace)
    expected = model(x)
    with counted() as rose:
        assert relative_error(kiln.compile_module(model)(x), expected) < TOLERANCE
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)
    return rose["compiles"]


@pytest.mark.interpreted(False)
@pytest.mark.own_workers
def test_four_ranks_compile_each_graph_once():
    assert sorted(on_ranks(4, compile_together)) == [0, 0, 0, 1]


def killed_while_building(folder):
    model, x = stack_of(Residual)
    expected = model(x)

    def build(worker, *_):
        (folder / "pid").write_text(str(worker._process.pid))
        (folder / "pid").rename(folder / "worker")
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank():
        mock.patch.object(Worker, "build", build).start()
    while not (dist.get_rank() or (folder / "worker").exists()):
        time.sleep(0.1)
    with counted() as rose:
        assert relative_error(kiln.compile_module(model)(x), expected) < TOLERANCE
    (folder / "counts").write_text(f"{rose['compiles']} {rose['graph_calls']}")


@pytest.mark.interpreted(False)
@pytest.mark.own_workers
def test_a_killed_rank_leaves_no_worker_and_no_lock(tmp_path):
    with pytest.raises(AssertionError, match="Rank 1: It hung or died"):
        on_ranks(2, killed_while_building, tmp_path)
    assert (tmp_path / "counts").read_text() == "1 2"
    worker = int((tmp_path / "worker").read_text())
    deadline = time.monotonic() + 120
    while psutil.pid_exists(worker) and psutil.Process(worker).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def save_and_load(folder):
    """Each rank has a size of its own."""
    size, options = 32 + 16 * dist.get_rank(), {"sizes": "per-resolution"}
    ignores = ("vae", "text_encoder", "text_encoder_2")
    pipe = kiln.compile_pipe(pipelines.build("flux").to(ranks.device()), options=options, ignores=ignores)
    expected = pipelines.generate(pipe, size, size)
    with mock.patch.object(locks, "locked", wraps=locks.locked) as locked:
        kiln.save_pipe(pipe, folder / "graphs")
    # The ranks share no cache, as on two machines.
    assert {call.args[0].parent for call in locked.mock_calls if call.args} == {folder / "graphs"}
    dist.barrier()
    kiln.free_cache(disk=True)
    pipe = kiln.compile_pipe(pipelines.build("flux").to(ranks.device()), options={"when": "never"}, ignores=ignores)
    kiln.load_pipe(pipe, folder / "graphs")
    with counted() as rose:
        assert torch.equal(pipelines.generate(pipe, size, size), expected)
    assert rose["graph_calls"] and not rose["eager_calls"]


def test_every_rank_saves_to_one_folder_and_finds_its_graphs_there(tmp_path):
    pipelines.build("flux")
    on_ranks(2, with_own_cache, tmp_path, functools.partial(save_and_load, tmp_path))
