"""Failures reported of OneDiff and torch.compile, with the pipelines that they were reported for."""

import itertools
import json
import os
import subprocess
import sys
import threading
import weakref

import pytest
import torch

import kiln
from devkit import pipelines
from devkit.meter import TOLERANCE, assert_same, counting, live_tensor_bytes, relative_error, warnings_in
from devkit.paths import ROOT
from devkit.pipelines import generate

pytestmark = [pytest.mark.interpreted, pytest.mark.slow]


def test_svd_behind_a_web_server():
    def start():
        return kiln.compile_pipe(pipelines.build("svd"), options={"mode": "reduce-overhead"})

    shared, eager, videos, discarded = start(), pipelines.build("svd"), {}, []

    def request(number, together):
        if number % 5 == 4:
            pipe = start()
            discarded.append(weakref.ref(pipe.unet))
        else:
            scheduler = type(shared.scheduler).from_config(shared.scheduler.config)
            pipe = type(shared)(**shared.components | {"scheduler": scheduler})
        together.wait()
        videos[number] = generate(pipe, seed=number)

    def serve(*numbers):
        together = threading.Barrier(len(numbers), timeout=60)
        threads = [threading.Thread(target=request, args=(number, together)) for number in numbers]
        with counting() as rose:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        for number in numbers:
            assert relative_error(videos.pop(number), generate(eager, seed=number)) < TOLERANCE
        assert rose["eager_calls"] == 0 < rose["graph_calls"]
        return rose

    calls, memory = serve(0)["graph_calls"], {}
    for numbers in [(1, 2), (3, 4), (5,), (6, 7), (8,), (9,), (10, 11), (12, 13), (14,), (15, 16), (17,), (18, 19)]:
        rose = serve(*numbers)
        assert (rose["compiles"], rose["traces"], rose["graph_calls"]) == (0, 0, calls * len(numbers))
        if numbers[-1] in (7, 19):
            memory[numbers[-1]] = live_tensor_bytes(), kiln.status()["pool"]["bytes"]
    assert memory[19][0] <= memory[7][0]
    # Whether the two threads' peaks have met by then is a matter of timing.
    assert memory[19][1] <= 2 * memory[7][1]
    assert [reference() for reference in discarded] == [None] * 4
    assert shared.unet.config.in_channels == 8


# Tuning is the only user of this clock in the compiler's process.
_TUNING_FAULTS = {
    "refused": "bytearray(2**60)",
    "killed": "os.kill(os.getpid(), 9)",
}


@pytest.mark.wide
@pytest.mark.parametrize("fault", _TUNING_FAULTS)
@pytest.mark.interpreted(False)
def test_inpainting_survives_running_out_of_memory_while_tuning(fault, tmp_path, monkeypatch, caplog):
    eager = pipelines.build("inpaint")
    pipe = kiln.compile_pipe(pipelines.build("inpaint"))
    assert_same(pipe, eager)
    reached = tmp_path / "reached"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, time\ntime.thread_time = lambda: (open({str(reached)!r}, 'w').close(), {_TUNING_FAULTS[fault]})\n"
    )
    kiln.free_cache()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # Tuned graphs have names of their own, so they are missing whatever the cache holds. Each kill costs a worker.
    kiln.uncompile_module(pipe.unet)
    tuned = pipe.unet if fault == "refused" else pipe.unet.up_blocks[-1].resnets[0]
    kiln.compile_module(tuned, options={"mode": "max-autotune"})
    try:
        assert assert_same(pipe, eager, whole=False)["fallbacks"] > 0
        assert reached.exists()
        (line,) = warnings_in(caplog)
        assert "memory" in line.lower()
        assert "fallbacks" in kiln.report().partition("What limits the gain")[2]
    finally:
        kiln.free_cache()


@pytest.mark.wide
@pytest.mark.interpreted(False)
def test_the_report_names_time_spent_outside_graphs():
    kiln.free_cache()
    pipe = kiln.compile_pipe(pipelines.build("inpaint"))
    pipe.unet.register_forward_pre_hook(lambda *_: threading.Event().wait(0.2) or None)
    assert_same(pipe, pipelines.build("inpaint"), steps=3)
    causes = kiln.report().partition("What limits the gain")[2].splitlines()
    assert any("UNet2DConditionModel" in line and "outside graphs" in line for line in causes)


_LIGHTNING = """
import torch
from devkit import pipelines
def lightning():
    pipe = pipelines.build("sdxl")
    pipe.load_lora_weights(pipelines.lora(pipe.unet, "unet"))
    pipe.fuse_lora()
    pipe.vae.to(torch.float16)
    return pipe
"""
_RESTART = """
import json, sys
from devkit.meter import assert_same
from devkit.paths import import_kiln
kiln = import_kiln()
pipe, eager = kiln.load_pipe(lightning(), sys.argv[1]), lightning()
for width, height in ((80, 64), (56, 56), (64, 72)):
    assert_same(pipe, eager, width=width, height=height, steps=4, guidance_scale=0)
print(json.dumps(kiln.status()["counters"] | {"comfy": "comfy" in sys.modules}))
"""


@pytest.mark.interpreted(False)
@pytest.mark.wide
def test_sdxl_lightning_over_sixteen_sizes(tmp_path, monkeypatch):
    scope = {}
    exec(_LIGHTNING, scope)
    pipe, eager = kiln.compile_pipe(scope["lightning"]()), scope["lightning"]()
    kiln.free_cache()
    compiling = 0
    # Torch has another convolution for inputs of up to 20,480 numbers. Like a real SDXL, these stay clear of it.
    for height, width in itertools.product((56, 64, 72, 80), repeat=2):
        rose = assert_same(pipe, eager, width=width, height=height, steps=4, guidance_scale=0)
        # A graph from the shared cache is one that a cold start would have compiled.
        compiling += bool(rose["compiles"] or rose["disk_loads"])
        kiln.save_pipe(pipe, tmp_path / "graphs")
    assert compiling <= 3
    assert pipe.vae.dtype == torch.float16
    # Verifying a new size empties the pool, and so does an audit. Only a second pass could show it adding up.
    monkeypatch.setenv("KILN_AUDIT", "off")
    for width, height in ((56, 56), (64, 80), (80, 80), (72, 64), (80, 56)):
        generate(pipe, width, height, steps=4, guidance_scale=0)
    after_all = kiln.free_cache()["pool_bytes"]
    generate(pipe, 80, 80, steps=4, guidance_scale=0)
    assert 0 < after_all <= 1.5 * kiln.status()["pool"]["bytes"]

    done = subprocess.run(
        [sys.executable, "-c", _LIGHTNING + _RESTART, str(tmp_path / "graphs")],
        cwd=ROOT,
        env=os.environ | {"KILN_CACHE_DIR": str(tmp_path / "empty")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    counters = json.loads(done.stdout.splitlines()[-1])
    assert counters["compiles"] == 0 and not counters["comfy"]


@pytest.mark.wide
@pytest.mark.interpreted(False)
def test_controlnet_inpainting_copies_no_weight_and_gives_the_pool_back():
    pipe, eager = (pipelines.build("sdxl_controlnet_inpaint") for _ in range(2))
    kiln.free_cache()
    before = live_tensor_bytes()
    assert_same(kiln.compile_pipe(pipe), eager)
    assert {row["model"] for row in kiln.status()["graphs"]} == {
        "CLIPTextModel", "CLIPTextModelWithProjection", "UNet2DConditionModel", "ControlNetModel", "Encoder", "Decoder",
    }  # fmt: skip
    assert live_tensor_bytes() - before < pipe.unet.time_embedding.linear_1.weight.nbytes
    # A copy held in native code would miss a write that torch keeps no record of.
    old = generate(eager)
    for each in (pipe, eager):
        for name in ("unet", "controlnet", "vae", "text_encoder", "text_encoder_2"):
            for weight in getattr(each, name).parameters():
                weight.detach().numpy()[...] *= 0.9
    assert relative_error(generate(eager), old) > 10 * TOLERANCE
    assert assert_same(pipe, eager)["traces"] == 0
    held = kiln.status()["pool"]["bytes"]
    assert kiln.free_cache()["pool_bytes"] == held > 0
    assert kiln.status()["pool"]["bytes"] == 0 and not kiln.status()["graphs"]


def test_several_controlnets():
    def build(count):
        pipe = pipelines.build("sdxl_controlnet_inpaint")
        nets = [pipelines.controlnet(pipe.unet, seed=seed) for seed in range(count)]
        return type(pipe)(**pipe.components | {"controlnet": nets}, add_watermarker=False)

    none = assert_same(kiln.compile_pipe(build(2), ignores=["controlnet"]), build(2))["graph_calls"]
    one = assert_same(kiln.compile_pipe(build(2), ignores=["controlnet.nets.1"]), build(2))["graph_calls"]
    two = assert_same(kiln.compile_pipe(build(2)), build(2))["graph_calls"]
    assert two - one == one - none > 0


# Wan's VAE alone has more graphs than any whole pipeline here.
@pytest.mark.parametrize(("name", "ignores"), [("flux", ()), ("wan", ["vae"])])
def test_transformer_pipelines(name, ignores):
    pipe, eager = kiln.compile_pipe(pipelines.build(name), ignores=ignores), pipelines.build(name)
    assert_same(pipe, eager)
    rose = assert_same(pipe, eager, prompt="another prompt", seed=1)
    assert rose["compiles"] == rose["traces"] == 0
