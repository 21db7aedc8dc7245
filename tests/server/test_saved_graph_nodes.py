"""Save Compiled Graph and Load Compiled Graph."""

import json
import os
import shutil

import psutil
import pytest
import safetensors.torch
import torch

from devkit import prompts
from devkit.lab import Lab, flux, fresh
from devkit.server import HttpError, PromptError
from kiln.engine.store import graph_file


def save(name, **more):
    return prompts.node("KilnSaveGraph", model=["model_1", 0], name=name, **more)


def load(name, *chain, family="flux", model_seed=0, seed=None, **options):
    node = prompts.node("KilnLoadGraph", graph=name, sizes="per-resolution", **options)
    return prompts.sampling(family, node, *chain, seed=seed or fresh(), model_seed=model_seed)


@pytest.fixture(scope="module")
def saved(lab):
    """A file of Flux's graphs."""
    entry = lab.run(flux() | {"store": save("flux é 1", after=["sampler", 0])})
    assert "to flux é 1.safetensors" in entry["outputs"]["store"]["text"][0]
    return lab.base / "models" / "compiled_graphs" / "flux é 1.safetensors"


@pytest.mark.slow
def test_a_fresh_install_with_the_same_key_compiles_nothing(lab, saved, tmp_path):
    (graphs := tmp_path / "graphs").mkdir()
    shutil.copy(saved, graphs / "shared.safetensors")
    original = lab.sample(prompt := flux())
    env = {"KILN_CACHE_DIR": None, "CXX": str(tmp_path / "no compiler")}
    with Lab(tmp_path / "fresh", env=env, model_paths={"compiled_graphs": graphs}) as other:
        moved = other.compiled(load("shared.safetensors", seed=prompt["sampler"]["inputs"]["seed"]))
        assert torch.equal(moved.latent, original.latent)
        assert moved.rose["verifications"], "another machine's graphs are checked on this one"
        other.compiled(load("shared.safetensors", prompts.lora("flux"), model_seed=1))
        other.run({"free": prompts.node("KilnFreeCache", scope="memory and disk")})
        assert other.status()["disk"]["bytes"] == 0 and other.status()["disk"]["path"].startswith(str(other.base))
        other.compiled(load("shared.safetensors"))
        assert other.counters()["compiles"] == 0


def test_the_file_holds_no_weights(saved):
    assert {tensor.dtype for tensor in safetensors.torch.load(saved.read_bytes()).values()} == {torch.uint8}
    assert saved.stat().st_size < prompts.models.model_file("flux").stat().st_size / 5


def remade(source, target, **facts):
    parts = graph_file.read_parts(source)
    parts["model"].machine.update(facts)
    graph_file.write(target, parts, graph_file.read_graphs(source, parts["model"]))


def with_another_key(source, target, monkeypatch):
    parts = graph_file.read_parts(source)
    payloads = graph_file.read_graphs(source, parts["model"])
    monkeypatch.setenv("KILN_KEY_FILE", str(target.with_suffix(".key")))
    graph_file.write(target, parts, payloads)


def huge_checkpoint(source, target, monkeypatch):
    size = 2**30
    header = json.dumps({"weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    target.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(target, target.stat().st_size + size)


UNUSABLE = {
    "missing": (lambda *_: None, "is missing"),
    "other key": (with_another_key, "signed with another key"),
    "other torch": (lambda s, t, _: remade(s, t, torch="2.1.0"), f"torch 2.1.0, and this is torch {torch.__version__}"),
    "other device": (
        lambda s, t, _: remade(s, t, device="cuda capability 8.9"),
        "capability 8.9, and this is device cpu",
    ),
    "truncated": (lambda s, t, _: t.write_bytes(s.read_bytes()[:-100]), "damaged"),
    "changed": (lambda s, t, _: t.write_bytes(s.read_bytes()[:-100] + b"x" * 100), "do not match their signature"),
    "checkpoint": (huge_checkpoint, "checkpoint picked by mistake"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_a_workflow_runs_without_its_file_and_names_the_cause(lab, saved, monkeypatch, case):
    make, cause = UNUSABLE[case]
    name = f"{case}.safetensors"
    make(saved, saved.with_name(name), monkeypatch)
    process = psutil.Process(lab.pid)
    read, resident = getattr(process.io_counters(), "read_chars", 0), process.memory_info().rss
    outcome = lab.compiled(load(name))
    assert f"{name} was not used" in outcome.texts()[-1] and cause in outcome.texts()[-1]
    assert getattr(process.io_counters(), "read_chars", 0) - read + process.memory_info().rss - resident < 2**29
    with pytest.raises(PromptError) as stopped:
        lab.run(load(name, on_failure="stop"))
    assert cause in str(stopped.value)
    saved.with_name(name).unlink(missing_ok=True)


def test_a_file_for_another_model_is_not_used(lab, saved):
    assert "made for another model (Flux)" in lab.compiled(load(saved.name, family="sd15")).texts()[-1]


@pytest.mark.parametrize("family", ["flux_fp8_scaled", "flux_int8"])
def test_a_quantised_checkpoint_is_the_same_model(lab, saved, family):
    prompt = load(saved.name, family=family, on_failure="stop")
    only_loading = {name: prompt[name] for name in ("loader", "model_1")}
    entry = lab.run(only_loading | {"end": prompts.node("KilnReport", after=["model_1", 0])})
    assert entry["outputs"]["model_1"]["text"] == [f"Using {saved.name}."]


def test_saving_too_early_says_how_to_order_the_nodes_and_keeps_the_earlier_file(lab, saved):
    earlier, prompt = saved.read_bytes(), prompts.sampling("flux2", prompts.compile_model())
    entry = lab.run({"loader": prompt["loader"], "model_1": prompt["model_1"], "store": save(saved.name)})
    assert "`after`" in entry["outputs"]["store"]["text"][0]
    assert saved.read_bytes() == earlier


@pytest.mark.parametrize("name", ["../up", "/root/x", "C:\\x", "a/../../b", "..", "NUL", "x\0y", "n" * 300])
def test_a_name_is_never_a_path(lab, name):
    for prompt in (flux() | {"store": save(name)}, load(name)):
        del prompt["save"]
        prompt.setdefault("store", prompts.node("KilnReport", after=["model_1", 0]))
        with pytest.raises(HttpError, match="cannot name a graph file"):
            lab.queue(prompt)
