"""The manual's examples run, its links lead somewhere, and its table is that of the stored runs."""

import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from PIL import Image, ImageChops

import kiln
from benchmarks import table
from devkit import pipelines
from devkit.matrix import wide
from devkit.meter import counting
from devkit.paths import ROOT

FOR_USERS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*FOR_USERS, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs" / "internals").glob("*.md"))]
# How each command begins, and what runs it.
RUN_BY = {
    "cd ComfyUI/custom_nodes": "test_git_clone_under_any_name_compiles",
    "python -m pip install -r": "test_git_clone_under_any_name_compiles",
    "python Kiln doctor": "test_git_clone_under_any_name_compiles",
    'pip install ".[diffusers]"': "test_pip_install_compiles_a_pipeline",
    "python docs/examples/headless_client.py": "test_headless_client_follows_a_run_and_prints_the_report",
    "python -c": "test_the_python_examples_run",
    "torchrun": "test_the_example_for_several_gpus_makes_one_processs_image",
    "python dev.py demo": "dev.py demo",
    "python dev.py test": "dev.py test",
}


def blocks(language):
    texts = (page.read_text(encoding="utf-8") for page in FOR_USERS)
    return [block for text in texts for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)]


def commands(start=""):
    return [line for block in blocks("sh") for line in block.splitlines() if line.startswith(start)]


def test_something_runs_each_command():
    files = ROOT / ".ci" / "run", *(ROOT / "tests" / "product").glob("*.py")
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    for command in commands():
        (runner,) = (name for start, name in RUN_BY.items() if command.startswith(start))
        assert f"def {runner}(" in code or f'"$python" {runner}' in code, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (file := page.parent / target if target else page).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                target,
                anchor,
            )


def test_every_variable_and_function_is_named():
    text = "".join(page.read_text(encoding="utf-8") for page in FOR_USERS)
    sources = (
        file.read_text(encoding="utf-8") for folder in ("engine", "nodes") for file in (ROOT / folder).rglob("*.py")
    )
    variables = {name for source in sources for name in re.findall(r'"(KILN_[A-Z_]+)"', source)}
    assert variables and [name for name in (*variables, *kiln.__all__) if name not in text] == []


def test_the_results_are_those_of_the_stored_runs():
    assert table.stored() and table.PAGE.read_text(encoding="utf-8") == table.page(table.stored())


def test_a_run_of_other_code_leaves_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "STORED", tmp_path / "stored.json")
    monkeypatch.setattr(table, "PAGE", tmp_path / "results.md")
    monkeypatch.setattr(table.subprocess, "check_output", lambda *_, **__: "0000000")
    with monkeypatch.context() as earlier:
        earlier.setattr(table, "_code", lambda suite: "other")
        table.store("step-wan", {"Kiln": {"speed-up": 9.0}}, 3)
    table.store("step-flux", {"Kiln": {"speed-up": 1.25}}, 3)
    table.update()
    assert list(table.stored()) == ["step-flux"] and re.findall(r"[\d.]+x\b", table.PAGE.read_text()) == ["1.25x"]


@pytest.fixture
def few_graphs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_PREBUILD", "0")


@pytest.mark.interpreted
@pytest.mark.usefixtures("nothing_cached", "few_graphs")
def test_the_python_examples_run(monkeypatch):
    pipelines.build("sd15").save_pretrained("path/to/model")
    (make_key,) = commands("python -c")
    subprocess.run(make_key.replace("python", f'"{sys.executable}"', 1), shell=True, check=True)
    monkeypatch.setenv("KILN_KEY_FILE", "kiln.key")
    names = {}
    with counting() as rose:
        for block in blocks("python"):
            exec(block, names)
    assert rose["graph_calls"] and not rose["eager_calls"] and isinstance(names["image"], Image.Image)
    kiln.free_cache(disk=True)
    with counting() as rose:
        names["pipe"]("another", num_inference_steps=2)
    assert rose["graph_calls"] and not (rose["eager_calls"] or rose["compiles"])


@pytest.mark.interpreted
@pytest.mark.usefixtures("few_graphs")
def test_the_web_example_serves_two_requests_at_once(monkeypatch):
    """Without its page and its video encoder."""
    pipelines.build("svd").save_pretrained("svd")
    monkeypatch.setitem(sys.modules, "gradio", mock.MagicMock())
    monkeypatch.setattr("diffusers.utils.export_to_video", lambda frames, *_, **__: frames)
    monkeypatch.setattr(sys, "argv", ["", "--model=svd", "--width=32", "--height=32", "--frames=2", "--steps=2"])
    animate = runpy.run_path(str(ROOT / "docs" / "examples" / "svd_gradio.py"))["animate"]
    with counting() as rose, ThreadPoolExecutor(2) as pool:
        (first, _), (second, report) = pool.map(animate, [pipelines.picture(32, 32)] * 2, [1, 1])
    assert rose["graph_calls"] and "The gain" in report and len(first) == 2
    assert max(map(difference, first, second)) <= 1


def difference(first, second):
    return max(high for _, high in ImageChops.difference(first, second).getextrema())


_ON_A_CPU = """
import runpy, sys
from devkit.paths import import_kiln
import_kiln()
from devkit import ranks
del sys.argv[0]
with ranks.on_any_device():
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.skipif(sys.platform == "win32" or not torch.distributed.is_available(), reason="needs gloo")
@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("machines", [2, *wide(1)])
def test_the_example_for_several_gpus_makes_one_processs_image(machines, tmp_path):
    (pipe := pipelines.build("flux")).save_pretrained("path/to/flux")
    (tmp_path / "on_a_cpu.py").write_text(_ON_A_CPU)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def start(rank):
        words = shlex.split(commands("torchrun")[machines - 1].replace("RANK", str(rank)).replace("FIRST", "127.0.0.1"))
        *options, script, model = words[1:]
        command = [sys.executable, "-m", "torch.distributed.run", "--master-port", port, *options, "on_a_cpu.py"]
        env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.Popen(
            [*command, ROOT / script, model, "--size=32", "--steps=2"], env=env, stdout=subprocess.PIPE, text=True
        )

    launchers = list(map(start, range(machines)))
    try:
        said = "".join(each.communicate(timeout=600)[0] for each in launchers)
    finally:
        for each in launchers:
            each.terminate()
    assert (
        "rank 0 of 2" in said and "rank 1 of 2" in said and len(re.findall(r"graphs ran ([1-9]\d*) of \1 ", said)) == 2
    )
    sizes = {"width": 32, "height": 32, "max_sequence_length": pipe.tokenizer_2.model_max_length}
    expected = pipe("a kiln", num_inference_steps=2, generator=torch.Generator().manual_seed(0), **sizes).images[0]
    assert difference(Image.open("image.png"), expected) <= 1
