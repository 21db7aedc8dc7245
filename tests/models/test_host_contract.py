"""Kiln on a ComfyUI that has changed something it relies on. Each test changes the real one."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
import torch

from devkit import prompts
from devkit.events import progress_texts
from devkit.models import load_case
from devkit.models.checks import assert_matches, compiled
from devkit.paths import ROOT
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


def test_a_cast_that_no_longer_asks_a_layer_for_what_kiln_reads_is_noticed(host, monkeypatch):
    def cast_bias_weight(s, input=None, dtype=None, device=None, bias_dtype=None, offloadable=False):
        return s.weight_function, s.bias_function, hasattr(s, "_pages")

    monkeypatch.setattr("comfy.ops.cast_bias_weight", cast_bias_weight)
    contract._asked_of_a_layer.cache_clear()
    try:
        assert "no longer has the attribute _v," in contract.problem(contract.BLOCKS)
    finally:
        contract._asked_of_a_layer.cache_clear()


def test_each_probe_finds_what_kiln_needs(host):
    probes = [pair for feature in contract.FEATURES for pair in feature.probes.items()]
    assert probes and all(probe() >= set(names.split()) for probe, names in probes)


def test_a_change_to_a_side_feature_leaves_the_graphs_running(host, monkeypatch):
    import comfy.model_management as management

    from kiln.engine.runtime.engine import DEFAULT

    monkeypatch.setattr(
        management, "module_size", lambda device=None, module=None, size=management.module_size: size(device)
    )
    case = load_case("flux")
    assert_matches(lambda: case.sample(compiled(case.model)), case.sample())
    assert "comfy.model_management.module_size" in DEFAULT.stats.runs[-1]


@pytest.mark.wide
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
