"""Tiny modules through the real worker and the real cache, and what happens when either is broken."""

import gc
import itertools
import os
import threading
import weakref
from collections import Counter

import pytest
import torch
from torch import nn

from devkit.compiler import until, workers_of
from kiln.engine.options import Options
from kiln.engine.runtime.engine import DEFAULT, Setup
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.own_workers


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(1, 2, 4))

    def forward(self, x):
        return (x * self.gain).sin()


class FirstRows(Scale):
    """The same operations at any length, but the compiler's code is right only on one side of eight."""

    def forward(self, x):
        return super().forward(x)[:8].sum(0) + x


class PadsOddLengths(Scale):
    def forward(self, x):
        if x.shape[0] % 2:
            x = torch.cat([x, x[:1]])
        return super().forward(x).reshape(-1, 2, 4).sum(1)


def sample(module, length=16, steps=1, host=None, **options):
    """One run, checked against eager. Returns how far each counter rose."""
    before = Counter(DEFAULT.stats.counters())
    run = Runner(host or Host(), module, Setup(Options(**{"sizes": "per-resolution"} | options)))
    x = torch.randn(length, 4, generator=torch.Generator().manual_seed(length))
    with torch.inference_mode():
        for _ in range(steps):
            with run.step(str(length), x.device):
                result = module(x)
            torch.testing.assert_close(result, module(x))
    return Counter(DEFAULT.stats.counters()) - before


def compiles(module, length=16, **options):
    rose = sample(module, length, **options)
    assert rose["graph_calls"] and not rose["fallbacks"], DEFAULT.stats.fallbacks()[-1:]
    return rose["compiles"]


def unload():
    """As after a restart, but the worker stays, since starting one takes longer than these tests."""
    DEFAULT.entries.clear()
    DEFAULT.graphs.forget_failures()
    gc.collect()
    assert DEFAULT.graphs.count() == 0


@pytest.fixture(scope="module", autouse=True)
def nothing_held():
    DEFAULT.free()
    yield
    DEFAULT.free()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    unload()
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("kind", "served", "refused", "reloaded"),
    [(FirstRows, 21, 5, False), (FirstRows, 21, 5, True), (PadsOddLengths, 22, 33, True)],
)
def test_a_generic_graph_is_used_only_where_its_guards_hold(kind, served, refused, reloaded):
    module = kind()
    assert compiles(module, 16, sizes="any-size") == 1
    if reloaded:
        unload()
    assert compiles(module, served, sizes="any-size") == 0
    if reloaded:
        unload()
    assert compiles(module, refused, sizes="any-size") == 1
    unload()
    assert [compiles(module, length, sizes="any-size") for length in (refused + 2, served + 2)] == [0, 0]


def test_a_damaged_cache_costs_a_recompile(folder):
    module = Scale()
    assert compiles(module) == 1
    unload()
    assert compiles(module) == 0
    for damage in (lambda file: os.truncate(file, file.stat().st_size // 2), os.unlink):
        for file in folder.glob("*.kiln"):
            damage(file)
        unload()
        assert compiles(module) == 1


@pytest.mark.parametrize("fact", ["torch", "device"])
def test_another_torch_or_device_misses(monkeypatch, fact):
    module = Scale()
    compiles(module)
    unload()
    backend = DEFAULT.backend(torch.device("cpu"))
    monkeypatch.setattr(backend, "facts", backend.facts | {fact: "another"})
    rose = sample(module)
    assert rose["graph_calls"] and rose["compiles"] == 1 and not rose["disk_loads"]


def test_a_cache_that_cannot_be_written_costs_one_compile_a_start(folder, monkeypatch, caplog):
    # Not even the administrator can make a folder inside a file.
    folder.touch()
    monkeypatch.setenv("KILN_CACHE_DIR", str(folder / "inside"))
    module = Scale()
    assert [compiles(module), compiles(module)] == [1, 0]
    assert caplog.text.count("cannot write its cache") == 1


def test_a_read_only_cache_is_read(folder, monkeypatch):
    def read_only(*args, **kwargs):
        raise OSError(30, "Read-only file system")

    module = Scale()
    compiles(module)
    unload()
    with monkeypatch.context() as patch:
        for name in ("utime", "replace", "mkdir", "unlink"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda p, *a, f=real, **k: (read_only if str(folder) in str(p) else f)(p, *a, **k))
        assert [compiles(module), compiles(module, 17)] == [0, 1]


def test_free_collects_graphs_and_ends_the_worker():
    module = Scale()
    compiles(module)
    watched = [weakref.ref(graph) for graph in DEFAULT.graphs._loaded.values()]
    workers, model = workers_of(), weakref.ref(module)
    del module
    gc.collect()
    assert model() is None and watched and workers
    assert DEFAULT.free()["graphs"] == len(watched)
    assert not any(graph() for graph in watched) and not any(worker.is_running() for worker in workers)
    assert not [thread for thread in threading.enumerate() if thread.name == "kiln-compile"]


def test_an_idle_worker_ends(monkeypatch):
    monkeypatch.setenv("KILN_WORKER_IDLE", "0.5")
    seen = set()

    class Watching(Host):
        def check_cancel(self):
            seen.update(workers_of())

    compiles(Scale(), host=Watching())
    assert seen
    until(lambda: not all(worker.is_running() for worker in seen), 30)


def test_a_graph_that_never_finishes_is_tried_twice_and_not_on_each_step(monkeypatch):
    DEFAULT.free()
    # No worker can even start in this time.
    monkeypatch.setenv("KILN_COMPILE_TIMEOUT", "0.05")
    started = []
    monkeypatch.setattr("kiln.engine.compile.worker.tempfile.mkdtemp", noting_folders(started))
    module = Scale()
    for tries in (1, 2, 2):
        rose = sample(module, steps=3)
        assert rose["eager_calls"] == 3 and rose["fallbacks"] == 1 and len(started) == tries
        assert "KILN_COMPILE_TIMEOUT" in DEFAULT.stats.fallbacks()[-1]["reason"]
    until(lambda: not workers_of() and not any(map(os.path.exists, started)), 30)


def noting_folders(folders):
    from tempfile import mkdtemp

    return lambda **options: folders.append(mkdtemp(**options)) or folders[-1]


def test_a_worker_that_cannot_start_says_why(monkeypatch, tmp_path):
    DEFAULT.free()
    (tmp_path / "torch.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    assert sample(Scale())["eager_calls"] == 1
    assert "ImportError: a broken install" in DEFAULT.stats.fallbacks()[-1]["reason"]


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Storey() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Storey(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Scale()

    def forward(self, x):
        return self.inner(x) + x


@pytest.mark.parametrize("asked", range(1, 7))
def test_cancel_is_heeded_before_and_between_traces(asked):
    """The host tells of a Cancel once only: before a block, before its generic trace, or during the look ahead."""
    answers = itertools.count(1)

    class Cancelling(Host):
        def check_cancel(self):
            if next(answers) == asked:
                raise KeyboardInterrupt

    DEFAULT.free()  # a worker that is up already might finish the graph first
    before = DEFAULT.stats.counters()["compiles"]
    with pytest.raises(KeyboardInterrupt):
        sample(Tower(), host=Cancelling(), sizes="any-size")
    assert DEFAULT.stats.counters()["compiles"] == before and not DEFAULT.jobs.pending()
