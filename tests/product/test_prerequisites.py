"""What a user is told when something is missing: by the doctor, at start-up and on the nodes."""

import asyncio
import os
import subprocess
import sys

import pytest
import torch

from devkit import prompts
from devkit.events import progress_texts
from devkit.paths import ROOT
from kiln.engine.report import doctor, prerequisites
from kiln.engine.runtime.engine import DEFAULT


def test_doctor_passes_here(capsys):
    assert doctor.main() == 0
    printed = capsys.readouterr().out
    for expected in (torch.__version__, "Triton", "fp8", os.environ["KILN_CACHE_DIR"], "has all that it needs"):
        assert expected in printed


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("KILN_CACHE_DIR", os.path.join(__file__, "cache"), "cannot be written"),
        ("KILN_WORKERS", "many", "KILN_WORKERS is 'many'"),
    ],
)
def test_doctor_fails_on_a_wrong_setting(monkeypatch, capsys, variable, value, expected):
    monkeypatch.setenv(variable, value)
    assert doctor.main() == 1
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("system", "compiler", "triton"),
    [
        ("linux", "apt install g++", "pytorch.org"),
        ("darwin", "xcode-select", "macOS"),
        ("win32", "cl.exe", "-windows<"),
    ],
)
def test_each_system_gets_its_own_remedy(monkeypatch, system, compiler, triton):
    with monkeypatch.context() as patch:
        patch.setattr(prerequisites, "cpp_compiler", lambda: None)
        patch.setitem(sys.modules, "triton", None)  # Python's way to say that a module cannot be imported
        patch.setattr(sys, "platform", system)
        remedies = [prerequisites.missing_toolchain(kind) for kind in ("cpu", "cuda")]
    assert compiler in remedies[0] and triton in remedies[1]


@pytest.mark.parametrize(("version", "bound"), [("2.11.0+cu130", "<3.7"), ("2.14.1", "<3.9"), ("9.0.0", "")])
def test_the_advice_for_triton_on_windows_follows_torch(monkeypatch, version, bound):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", version)
        patch.setattr(sys, "platform", "win32")
        patch.setattr(prerequisites, "triton_version", lambda: "3.2.0.post1")
        unsuitable = prerequisites.unsuitable_triton()
        patch.setitem(sys.modules, "triton", None)
        missing = prerequisites.missing_toolchain("cuda")
    assert missing.rstrip('"').endswith(f"triton-windows{bound}") and sys.executable in missing
    assert f"triton-windows{bound}" in unsuitable if bound else unsuitable is None


@pytest.mark.parametrize("present", [(), ("include/Python.h",), ("include/Python.h", "libs/python313.lib")])
def test_a_portable_python_needs_include_and_libs(monkeypatch, tmp_path, present):
    for name in present:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(prerequisites.sysconfig, "get_path", lambda name: str(tmp_path / name))
        patch.setattr(prerequisites.importlib.util, "find_spec", lambda name: True)
        patch.setattr(sys, "base_prefix", str(tmp_path))
        patch.setattr(sys, "platform", "win32")
        missing = prerequisites.missing_toolchain("cuda")
    assert missing is None if len(present) == 2 else "include and libs" in missing


def test_a_device_without_inductor_runs_eagerly():
    import kiln

    with torch.device("meta"), torch.no_grad():
        model = kiln.compile_module(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)))
        assert model(torch.zeros(2, 4)).shape == (2, 3)
    assert "cannot compile for meta devices" in kiln.status()["fallbacks"][-1]["reason"]
    assert prerequisites.problems("mps") == [DEFAULT.backend(torch.device("mps")).unsupported()]


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0a0+git1f2e", "2.11.0.dev20260101+cu128", "2.100.1", "3.0"])
def test_versions_that_are_new_enough(version):
    assert prerequisites.too_old("torch", version) is None


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.9.1", "2.2.0", "1.13.1"])
def test_the_python_api_refuses_an_old_torch(monkeypatch, version):
    import kiln

    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(RuntimeError, match="Kiln needs torch 2.11 or later, and this is .* Update it"):
        kiln.compile_module(torch.nn.Identity())


def test_an_old_comfyui_is_told_to_update(host, monkeypatch, caplog):
    import comfyui_version
    import nodes

    monkeypatch.setattr(comfyui_version, "__version__", "0.29.4")
    assert not asyncio.run(nodes.load_custom_node(str(ROOT)))
    assert "Kiln needs ComfyUI 0.30 or later, and this is 0.29.4. Update it" in caplog.records[-1].message


def test_on_an_old_torch_a_workflow_runs_and_says_what_to_do(start_server, tmp_path):
    # The pack as it is, after one line that makes torch give an older version.
    for name in ("engine", "nodes"):
        (tmp_path / name).symlink_to(ROOT / name, target_is_directory=True)
    older = "import torch; torch.__version__ = type(torch.__version__)('2.10.0')\n"
    (tmp_path / "__init__.py").write_text(older + (ROOT / "__init__.py").read_text(encoding="utf-8"), encoding="utf-8")
    server = start_server(pack=None, packs={"kiln": tmp_path}, env={"CXX": "no-such-compiler"})
    message = "Kiln needs torch 2.11 or later, and this is 2.10.0."
    assert message in server.log() and "Kiln: No C++ compiler was found. Install" in server.log()

    prompt = prompts.sampling("flux", prompts.compile_model(), prompts.node("KilnLoadGraph", graph="none"))
    entry, events = server.watch(prompt | {"report": prompts.node("KilnReport", after=["sampler", 0])})
    assert message in progress_texts(events, "model_1")[-1] and message in entry["outputs"]["report"]["text"][0]
    assert torch.equal(server.latent(entry), server.latent(server.run(prompts.sampling("flux"))))


def test_a_workflow_runs_and_says_why_when_the_engine_cannot_be_imported(start_server, tmp_path):
    for name in ("engine", "nodes"):
        (tmp_path / name).symlink_to(ROOT / name, target_is_directory=True)
    moved = "import torch; del torch._C._dynamo.guards.dict_version\n"
    (tmp_path / "__init__.py").write_text(moved + (ROOT / "__init__.py").read_text(encoding="utf-8"), encoding="utf-8")
    server = start_server(pack=None, packs={"kiln": tmp_path})
    upkeep = {"report": prompts.node("KilnReport", after=["sampler", 0]), "free": prompts.node("KilnFreeCache")}
    entry, events = server.watch(prompts.sampling("flux", prompts.compile_model()) | upkeep)
    for text in (progress_texts(events, "model_1")[-1], server.status()["fallbacks"][0]["reason"]):
        assert "self-test failed" in text and "dict_version" in text
    assert torch.equal(server.latent(entry), server.latent(server.run(prompts.sampling("flux"))))
    assert server.post("/kiln/free")["graphs"] == 0 and "Traceback" not in server.log().partition("Starting server")[2]


START_UP = """
import asyncio, sys
from devkit.host import import_host
from devkit.paths import ROOT
import_host()
import comfy.model_management, nodes, server, torch

server.PromptServer(asyncio.new_event_loop())
comfy.model_management.cpu_state = comfy.model_management.CPUState.GPU
# Without a GPU, anything that initialises CUDA raises, and the pack fails to load.
before = set(sys.modules)
assert asyncio.run(nodes.load_custom_node(str(ROOT))) and "KilnCompileModel" in nodes.NODE_CLASS_MAPPINGS
assert not torch.cuda.is_initialized()
print(*sorted(set(sys.modules) - before), sep="\\n")
"""


def test_start_up_loads_neither_the_engine_nor_cuda(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "-c", START_UP], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ".nodes.compiling" in result.stdout
    heavy = (".engine.runtime", ".engine.trace", ".engine.compile", ".engine.backends", ".engine.store")
    loaded = result.stdout.splitlines()
    assert not [name for name in loaded if name.startswith(("torch", "triton")) or any(part in name for part in heavy)]
