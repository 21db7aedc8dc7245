"""Kiln on a ComfyUI that has changed something it relies on. Each test changes the real one."""

import ast
import os
import pkgutil
import shutil
import subprocess
import sys

import pytest
import torch

from devkit import prompts
from devkit.events import progress_texts
from devkit.models import load_case, with_lora
from devkit.models.card import Card
from devkit.models.checks import assert_matches, compiled, counting
from devkit.paths import ROOT
from kiln.engine.errors import KilnError
from kiln.engine.hosts.comfy import contract

pytestmark = pytest.mark.interpreted

HOST_PACKAGES = ("comfy", "comfy_api", "folder_paths", "server")


def listed(features=contract.FEATURES):
    for feature in features:
        yield from (name.replace(":", ".") for name in feature.uses)
        yield from listed([part for _, part in feature.later])


def used_in(file):
    """The dotted names that a source file takes from the host."""
    tree, imported = ast.parse(file.read_text(encoding="utf-8")), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {
                each.asname or each.name.partition(".")[0]: each.name if each.asname else None for each in node.names
            }
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name) and node not in inner:
            first, *rest = ast.unparse(node).split(".")
            name = ".".join([imported[first] or first, *rest]) if first in imported else ""
            if name.partition(".")[0] in HOST_PACKAGES and "(" not in name and "[" not in name:
                yield name


def test_the_contract_holds_and_lists_all_that_kiln_takes_from_the_host(host):
    assert contract.problems(*contract.FEATURES) == []
    names = set(listed())
    modules = {name for name in names if name in sys.modules}
    used = {name for folder in ("engine", "nodes") for file in (ROOT / folder).rglob("*.py") for name in used_in(file)}
    assert "comfy.ops.cast_bias_weight" in used
    inside = tuple(f"{name}." for name in names - modules)
    assert not {n for n in used - names if not n.startswith(inside) and not any(o.startswith(f"{n}.") for o in names)}


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda device, stream: None, True),
        (lambda device, stream, timeout=None: None, True),
        (lambda where, which: None, True),
        (lambda *args, **kwargs: None, True),
        (lambda stream, device: None, False),
        (lambda model, device, stream=None: None, False),
        (lambda device, stream, timeout: None, False),
        (lambda device, *, stream: None, False),
        (None, False),
    ],
)
def test_a_signature_fits_if_kilns_call_still_means_the_same(function, fits):
    assert contract.fits(function, "device, stream") == fits


@pytest.fixture
def dynamic(host, monkeypatch):
    """A model with a LoRA under dynamic VRAM, and eager's latent."""
    import comfyui_version

    monkeypatch.setattr(comfyui_version, "__version__", "7.1.0")
    card, case = Card(monkeypatch, room=0.5), load_case("flux")
    case.model = with_lora(card.load(case.model, dynamic=True))
    yield case, case.sample()
    assert not any(card.pins.values())
    assert not any("_prefetch" in vars(layer) for layer in case.model.model.modules())
    card.unload()


def test_a_newer_host_runs_with_the_clean_up_that_takes_the_block(dynamic, monkeypatch):
    import comfy.model_prefetch as prefetch

    (case, expected), clean_up, calls = dynamic, prefetch.cleanup_prefetched_modules, []
    monkeypatch.setattr(
        prefetch, "cleanup_prefetched_modules", lambda module, comfy_modules: calls.append(clean_up(comfy_modules))
    )
    assert_matches(lambda: case.sample(compiled(case.model)), expected)
    assert calls and torch.equal(case.sample(), expected)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("comfy.model_prefetch.cleanup_prefetched_modules", lambda old: lambda device, module, comfy_modules: None),
        ("comfy.model_prefetch.cleanup_prefetched_modules", None),
        ("comfy.ops.uncast_bias_weight", lambda old: lambda s, bias, weight, stream: old(s, bias, weight, stream)),
    ],
)
def test_what_needs_a_changed_function_is_left_to_the_host(dynamic, monkeypatch, name, changed):
    from kiln.engine.runtime.engine import DEFAULT

    (case, expected), resident = dynamic, load_case("flux")
    fast = compiled(case.model, on_failure="fall back")
    assert_matches(lambda: case.sample(fast), expected)
    with monkeypatch.context() as patch:
        patch.setattr(name, changed(pkgutil.resolve_name(name))) if changed else patch.delattr(name)
        with counting() as done:
            assert torch.equal(case.sample(fast), expected)
        assert not done.graph_calls and not done.traces
        assert name in DEFAULT.stats.runs[-1] and "ComfyUI 7.1.0" in DEFAULT.stats.runs[-1]
        with pytest.raises(KilnError, match=name):
            case.sample(compiled(case.model, on_failure="stop"))
        if "prefetch" in name:
            assert_matches(lambda: resident.sample(compiled(resident.model)), resident.sample())
    assert_matches(lambda: case.sample(fast), expected)


def test_a_change_to_a_side_feature_leaves_the_graphs_running(host, monkeypatch):
    import comfy.model_management as management

    from kiln.engine.runtime.engine import DEFAULT

    monkeypatch.setattr(
        management, "module_size", lambda device=None, module=None, size=management.module_size: size(device)
    )
    case = load_case("flux")
    assert_matches(lambda: case.sample(compiled(case.model)), case.sample())
    assert "comfy.model_management.module_size" in DEFAULT.stats.runs[-1]


@pytest.mark.slow
def test_the_node_and_the_doctor_name_a_change_in_the_hosts_source(host, start_server, tmp_path):
    def users_own(folder, names):
        return ["models", "custom_nodes"] if os.path.samefile(folder, host) else []

    changed = shutil.copytree(host, tmp_path / "ComfyUI", ignore=users_own)
    source = changed / "comfy" / "model_patcher.py"
    old = "def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Callable"
    assert old in (text := source.read_text(encoding="utf-8"))
    source.write_text(text.replace(old, f"{old}, priority: int"), encoding="utf-8")
    words = (f"ComfyUI {contract.version()}", "comfy.model_patcher.ModelPatcher.add_wrapper_with_key")

    server = start_server(changed, host=changed)
    entry, events = server.watch(prompts.sampling("flux", prompts.compile_model()))
    assert all(word in progress_texts(events, "model_1")[-1] for word in words)
    assert torch.equal(server.latent(entry), server.latent(server.run(prompts.sampling("flux"))))

    command = [sys.executable, changed / "custom_nodes" / "ComfyUI-Kiln", "doctor"]
    doctor = subprocess.run(command, env=os.environ | {"COMFYUI_DIR": ""}, cwd=tmp_path, capture_output=True, text=True)
    assert doctor.returncode == 1 and all(word in doctor.stdout for word in words), doctor.stdout + doctor.stderr
