"""What a GPU's graph needs when it comes from the disk, and what building it leaves behind."""

import pickle
import time
from pathlib import Path

import pytest
import torch

import kiln
from devkit import releases
from devkit.cuda_tests import in_new_process
from devkit.matrix import wide
from devkit.meter import loaded_graphs, relative_error
from devkit.models import on_card
from devkit.models.checks import assert_matches, compiled
from devkit.paths import ROOT
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.compile import worker
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.own_workers

# Where Windows' portable build keeps Kiln's cache, and where it has its temporary folder.
WINDOWS_CACHE = r"C:\Users\a user with a long name\Documents\AI\ComfyUI_windows_portable\ComfyUI\user\__kiln\cache"
WINDOWS_TEMPORARY = r"C:\Users\a user with a long name\AppData\Local\Temp"


class Columns(Residual):
    """Inductor has several launch settings for a sum along columns, and names a kernel after all that it fuses."""

    def forward(self, x):
        y = super().forward(x).sin().cos().abs().sqrt().sigmoid().erf().exp().log1p().square().tanh().relu().expm1()
        return x + y - y.mean(0) + y.amax(0)


def run_columns(**options):
    model, x = seeded(Stack(Columns(), Columns())), noise(48, 64)
    expected = model(x)
    with counted() as rose:
        assert relative_error(kiln.compile_module(model, options=options)(x), expected) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0), kiln.report()
    return rose


def start(mode, half_math):
    from devkit.card import control

    # It is part of a graph's name, and a host that an earlier test has started turns it on.
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(half_math)
    rose, first = run_columns(mode=mode), control.counters()
    run_columns(mode=mode)
    extra = first["triton"] - (control.counters() - first)["triton"]
    return rose | {"ptxas": first["ptxas"], "extra launches": extra}


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    kiln.free_cache()
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    kiln.free_cache()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.mock_card
@pytest.mark.parametrize("mode", ["default", pytest.param("max-autotune", marks=pytest.mark.wide)])
def test_a_restart_assembles_and_tunes_nothing_and_leaves_no_files(mode, empty_cache, tmp_path, monkeypatch):
    lengths, close = [], worker.Worker.close

    def measure_and_close(self):
        lengths.extend(len(str(path.relative_to(self._scratch.parent))) for path in files_in(self._scratch))
        close(self)

    monkeypatch.setattr(worker.Worker, "close", measure_and_close)
    first = run_columns(mode=mode)
    assert (first["compiles"], first["tunings"]) == (1, mode == "default")
    # Triton writes each file into a folder of up to 56 characters first.
    assert len(WINDOWS_TEMPORARY) + 1 + max(lengths) + 56 < 260
    assert all(len(WINDOWS_CACHE) + 1 + len(path.name) < 260 for path in files_in(empty_cache))

    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    half_math = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    again = in_new_process(start, mode, half_math, TMPDIR=temporary, TRITON_HOME=temporary, KILN_AUDIT="off")
    assert again["disk_loads"] == 1
    assert not any(again[name] for name in ("compiles", "tunings", "ptxas", "extra launches")), again
    assert not files_in(temporary)


@pytest.mark.mock_card
def test_the_fastest_launch_setting_wins_and_is_remembered(empty_cache):
    from devkit.card import control

    def launched():
        seen = set()
        with control.clock(lambda launch: seen.add(launch) or 1.0):
            rose = run_columns()
        return rose["tunings"], sum(launch.programs for launch in seen)

    programs = []
    for cost in (lambda launch: 30 + launch.programs, lambda launch: 30 + 1 / max(launch.programs, 1)):
        with control.clock(cost):
            assert run_columns()["tunings"] == 1
        programs.append(launched())
        kiln.free_cache()
        assert launched() == programs[-1]
        (graph,) = loaded_graphs()
        DEFAULT.backend(DEVICE).cache.remove(graph.kernel._mark)
        del graph
        kiln.free_cache()
    assert programs[0] < programs[1]


@pytest.mark.wide
@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
def test_a_stored_graph_that_does_not_load_is_built_again_once(sizes, empty_cache):
    run_columns(sizes=sizes)
    ((name, payload),) = [(graph.name, graph.payload) for graph in loaded_graphs()]
    kind, code, *rest = pickle.loads(payload)
    kernels = {key: (*fields[:3], [b"no cubin"] * len(fields[3])) for key, fields in code["kernels"].items()}
    DEFAULT.backend(DEVICE).cache.write(name, pickle.dumps((kind, code | {"kernels": kernels}, *rest)))
    for compiles in (1, 0):
        kiln.free_cache()
        assert run_columns(sizes=sizes)["compiles"] == compiles
        assert [graph.name for graph in loaded_graphs()] == [name]


@pytest.mark.mock_card
def test_on_a_full_card_the_server_builds_and_leaves_no_files(empty_cache, tmp_path, monkeypatch):
    from devkit.card import control

    (temporary := tmp_path / "temporary").mkdir()
    before = control.counters()["ptxas"]
    noise(1)
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(temporary))
    monkeypatch.setenv("KILN_CARD_FULL", "1")
    assert run_columns()["compiles"] == 1
    assert control.counters()["ptxas"] > before and not files_in(temporary)


@pytest.mark.interpreted
@pytest.mark.usefixtures("nothing_cached")
def test_a_background_build_on_a_full_card_goes_on_once_the_host_has_made_room(monkeypatch):
    on_card.start_host()
    from kiln.engine.compile.worker import WorkerMemoryError
    from kiln.engine.hosts.comfy import room
    from kiln.engine.hosts.comfy.host import HOST
    from kiln.engine.options import Options
    from kiln.engine.runtime.engine import DEFAULT, Setup
    from kiln.engine.runtime.runner import Runner

    freed = []

    class NeedsRoom:
        alive, low_priority = True, False
        close = kill = wait = set_priority = lambda *_, **__: None

        def build(self, backend, program, autotune, poll):
            if not freed:
                raise WorkerMemoryError("no context")
            return backend.compile(program, autotune)

    monkeypatch.setattr("kiln.engine.backends.interpreter.Interpreter.builds_in_worker", True)
    monkeypatch.setattr("kiln.engine.backends.interpreter.Interpreter.worker_uses_device", True)
    monkeypatch.setattr("kiln.engine.compile.jobs.Worker", NeedsRoom)
    monkeypatch.setattr("comfy.model_management.free_memory", lambda *request: freed.append(request))
    monkeypatch.setattr(HOST, "makes_room_for_workers", lambda: True)
    model, x = seeded(Stack(Residual(), Residual())), noise(4, 64)

    def sample():
        runner = Runner(HOST, model, Setup(Options(when="background", sizes="per-resolution")))
        with torch.no_grad(), runner.step("4", x.device):
            model(x)
        return runner.finish()

    (ended,) = sample().background
    while not (ended.done() or any(job.needs_room for job in DEFAULT.jobs.unfinished())):
        time.sleep(0.05)
    assert not ended.done()
    room.make_for_workers()
    ended.result(120)
    assert freed == [(2**30, x.device)] and sample().graph_calls == 2


def test_an_input_at_an_odd_address_is_served():
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    x = noise(4 * 64 + 1)[1:].view(4, 64)
    with counted() as rose:
        assert torch.equal(model(x), model(x.clone()))
    assert x.data_ptr() % 16 and (rose["graph_calls"], rose["eager_calls"]) == (4, 0)


def test_background_serves_the_first_run_from_disk_under_dynamic_vram():
    with on_card.loaded("flux", torch.float16, share=0.5, lora=True) as case:
        expected, bound = on_card.reference(case)
        case.sample(compiled(case.model))
        kiln.free_cache()
        fast = compiled(case.model, when="background")
        done = assert_matches(lambda: case.sample(fast), expected, tolerance=bound)
        assert done.disk_loads and not done.compiles


# Runs under both releases, from the root of each.
_SCRIPT = """
import json, sys, torch
# The mock card has brought in this checkout's devkit.
import devkit
devkit.__path__.insert(0, "devkit")
sys.modules.pop("devkit.paths", None)
from devkit.paths import import_kiln
kiln = import_kiln()
from devkit.toys import Residual, noise, seeded

action, folder = sys.argv[1:]
pipe = type("Pipeline", (), {})()
pipe.unet = seeded(Residual())
kiln.compile_pipe(pipe, options={"on_failure": "stop"})
if action == "load":
    kiln.load_pipe(pipe, folder)
with torch.no_grad():
    results = [pipe.unet(noise(rows, 64)).flatten().tolist() for rows in (4, 6, 9)]
kiln.save_pipe(pipe, folder)
print(json.dumps([kiln.__file__, kiln.status()["counters"], results]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["bb7f03c", *wide("f59ca35")])
def test_graphs_that_an_earlier_release_saved_for_a_gpu_give_the_same_bits(commit, tmp_path):
    def run(root, action):
        folders = dict.fromkeys(("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), tmp_path / action)
        file, *rest = releases.run(root, _SCRIPT, action, tmp_path / "graphs", **folders)
        assert Path(file).parent == root
        return rest

    (saving, expected), (loading, actual) = run(releases.unpack(commit, tmp_path), "save"), run(ROOT, "load")
    assert (loading["compiles"], loading["graph_calls"], loading["disk_loads"]) == (0, 3, saving["compiles"])
    assert actual == expected
