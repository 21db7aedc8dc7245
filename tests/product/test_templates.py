"""Each shipped template runs on a real server and gives the host's own result."""

import io
import json
import subprocess
import sys

import pytest
from PIL import Image, ImageChops, ImageStat

from devkit import prompts, templates, thumbnails
from devkit.compiler import hurry, until
from devkit.events import progress_texts
from devkit.lab import fresh
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.paths import ROOT
from devkit.template_files import SHALLOW, STAND_INS

PASSES_ON = {
    "KilnCompileModel": "model",
    "KilnLoadGraph": "model",
    "KilnWarmUp": "model",
    "KilnCompileControlNet": "control_net",
    "KilnFreeCache": "value",
}
WIDE = ("flux_int8", "flux_fp8_lora", "flux_fast_stack", "svd", "sdxl_controlnet_inpaint", "instruct_pix2pix")
WITH_OWN_TEST = ("sd15_background", "sdxl_lightning_sizes", "wan_two_models", "save_graph", "load_graph")


@pytest.fixture(scope="module")
def server(start_module_server):
    server = start_module_server(packs={"shallow": SHALLOW})
    image = Image.merge("RGB", [Image.radial_gradient("L"), Image.linear_gradient("L"), Image.radial_gradient("L")])
    image.putalpha(Image.linear_gradient("L").point(lambda level: 255 * (level > 128)))  # the mask
    image.resize((64, 64)).save(server.base / "input" / "example.png")
    return server


def without_kiln(prompt):
    for name, node in prompt.items():
        if node["class_type"] in PASSES_ON:
            return without_kiln(prompts.without(prompt, name, PASSES_ON[node["class_type"]]))
    return {name: node for name, node in prompt.items() if not node["class_type"].startswith("Kiln")}


def run_template(server, name, frees=True):
    """Runs it with and without Kiln. Returns the last text on each node."""
    prompt = templates.small(name)
    decoders = [node for node in prompt.values() if node["class_type"] == "VAEDecode"]
    probes = {
        f"probe{number}": prompts.node("SaveLatent", samples=node["inputs"]["samples"], filename_prefix="latent")
        for number, node in enumerate(decoders)
    }
    if frees:
        server.post("/kiln/free")
    entry, events = server.watch(prompt | probes)
    texts = {node: found[-1] for node in prompt if (found := progress_texts(events, node))}
    assert len(server.files(entry, "images")) == len(decoders)
    for node in prompt:
        if prompt[node]["class_type"].startswith(("KilnCompile", "KilnLoad")):
            assert "raphs ran " in texts[node] and "ran 0 " not in texts[node]
            assert "ager" not in texts[node]
    eager = server.run(without_kiln(prompt | probes))
    for probe in probes:
        assert 0 < relative_error(server.latent(entry, probe), server.latent(eager, probe)) < 1e-4
    return texts


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(name for name in templates.NAMES if name not in WITH_OWN_TEST + WIDE), *wide(*WIDE)]
)
def test_template_matches_the_host(server, name):
    texts = run_template(server, name)
    assert " at 64x64" in texts["report"]


@pytest.mark.wide
def test_no_sampler_waits_after_warm_up(server):
    texts = run_template(server, "sdxl_lightning_sizes")
    assert texts["warm_up"] == "Warmed up 64x64, 96x64"
    assert texts["compile"].startswith("Graphs ran")
    assert " at 96x64" in texts["report"] and " at 64x64" in texts["report"]


@pytest.mark.wide
def test_the_second_wan_model_reuses_the_graphs_of_the_first(server):
    assert run_template(server, "wan_two_models")["compile_low"].startswith("Graphs ran")


@pytest.mark.slow
def test_the_background_template_gets_its_graphs_for_a_later_image(server):
    prompt = templates.small("sd15_background")
    assert prompt["compile"]["inputs"]["when"] == "background"

    def is_all_in_graphs():
        hurry(server.pid)
        prompt["sampler"]["inputs"]["seed"], before = fresh(), server.status()["counters"]["eager_calls"]
        server.run(prompt)
        return server.status()["counters"]["eager_calls"] == before

    until(is_all_in_graphs, 600)
    assert " at 64x64" in run_template(server, "sd15_background", frees=False)["report"]


def test_load_template_runs_without_its_file_and_then_uses_the_saved_one(server):
    assert "was not used" in run_template(server, "load_graph")["load_graph"]
    assert run_template(server, "save_graph")["save_graph"].endswith("to sd15-512.safetensors.")
    texts = run_template(server, "load_graph")
    assert "Using sd15-512.safetensors." in texts["load_graph"]
    assert texts["free"].startswith("Freed") and " 0 graphs" not in texts["free"]


@pytest.mark.parametrize("name", templates.NAMES)
def test_template_says_where_to_get_each_file(name):
    inputs = (value for node in templates.api(name).values() for value in node["inputs"].values())
    files = {value for value in inputs if isinstance(value, str) and value in STAND_INS}
    nodes = templates.ui(name)["nodes"]
    sources = {entry["name"]: entry["url"] for node in nodes for entry in node["properties"].get("models", ())}
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    assert files and files == sources.keys()
    assert all(url.endswith(f"/{file}") and url in note for file, url in sources.items())


def test_the_host_lists_and_serves_the_templates(server):
    # A top-level folder named examples would be served in place of workflows, and each of these would be a 404.
    assert sorted(server.get("/workflow_templates")["ComfyUI-Kiln"]) == templates.NAMES
    for name in templates.NAMES:
        assert server.get(f"/api/workflow_templates/ComfyUI-Kiln/{name}.json") == templates.ui(name)
        served = Image.open(io.BytesIO(server.get(f"/api/workflow_templates/ComfyUI-Kiln/{name}.jpg")))
        # JPEG's own loss is about 2 levels.
        assert max(ImageStat.Stat(ImageChops.difference(served, thumbnails.draw(templates.ui(name)))).mean) < 4, name


def run_client(server, prompt, folder):
    (folder / "workflow.json").write_text(json.dumps(prompt), encoding="utf-8")
    command = [sys.executable, ROOT / "docs/examples/headless_client.py", "workflow.json", "--server", server.url]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)


def test_headless_client_follows_a_run_and_prints_the_report(server, tmp_path):
    prompt = templates.small("sd15")
    prompt["sampler"]["inputs"]["seed"] = 77  # so that the host has no cached result
    server.post("/kiln/free")
    result = run_client(server, prompt, tmp_path)
    assert result.returncode == 0, result.stderr
    for expected in ("[sampler] step 2 of 2", "[compile] ", "Saved kiln_", "Graphs by resolution:", " at 64x64"):
        assert expected in result.stdout


def test_headless_client_fails_on_a_wrong_workflow(server, tmp_path):
    prompt = templates.small("sd15")
    prompt["compile"]["inputs"]["mode"] = "fastest"
    result = run_client(server, prompt, tmp_path)
    assert result.returncode == 1 and "fastest" in result.stderr and "Traceback" not in result.stderr
