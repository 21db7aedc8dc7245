"""New sizes wait for the compiler a few times at most, and then never again."""

import itertools

import psutil
import pytest

from devkit import prompts
from devkit.lab import Lab, flux, fresh


def wan(**sizes):
    return prompts.sampling("wan", prompts.compile_model(), seed=fresh(), **sizes)


@pytest.fixture
def new_lab(tmp_path):
    """With an empty cache, and no size seen."""
    with Lab(tmp_path / "server", env={"KILN_CACHE_DIR": str(tmp_path / "cache")}) as running:
        yield running


@pytest.mark.wide
def test_sixteen_resolutions_wait_for_the_compiler_three_times_at_most(new_lab):
    lab, waits, sizes = new_lab, [], list(itertools.product((64, 72, 104, 128), (64, 96, 88, 120)))
    for height, width in sizes:
        prompt = prompts.sampling("sdxl", prompts.compile_model(), seed=fresh(), steps=1, size=(width, height))
        outcome = lab.compiled(prompt)
        if outcome.rose["compiles"]:
            waits.append((width, height, outcome.rose["compiles"]))
    print("waits:", waits)
    assert 2 <= len(waits) <= 3 and waits[0][:2] == (64, 64)
    loaded = [graph for graph in lab.status()["graphs"] if graph["model"] == "UNetModel"]
    assert any(graph["generic"] for graph in loaded if graph["resolution"] == "120x128")
    latest = {f"{width}x{height}" for height, width in sizes[-8:]}
    assert all(graph["generic"] or graph["resolution"] in latest for graph in loaded), "the others lose their own"
    assert latest <= {graph["resolution"] for graph in loaded}


@pytest.fixture(scope="module")
def varied(lab):
    """Wan, after its prompt length, batch and frames have each been seen to vary."""
    for sizes in ({}, {"tokens": 24}, {"batch": 2}, {"frames": 3}):
        lab.compiled(wan(**sizes))


@pytest.mark.wide
@pytest.mark.parametrize("sizes", [{"tokens": 37}, {"batch": 3}, {"frames": 5}, {"size": (112, 80), "tokens": 9}])
def test_prompt_length_batch_and_frames_count_as_sizes(lab, varied, sizes):
    assert lab.compiled(wan(**sizes)).rose["compiles"] == 0


@pytest.mark.wide
def test_many_resolutions_leave_memory_flat(lab, varied):
    process = psutil.Process(lab.pid)
    usage = []
    for side in range(80, 80 + 16 * 16, 16):
        outcome = lab.sample(wan(size=(side, 400 - side), steps=1))
        assert outcome.rose["graph_calls"] and not outcome.rose["compiles"] and not outcome.rose["fallbacks"]
        usage.append(process.memory_info().rss)
    # By the eighth, each new resolution pushes an old one out.
    print("drift in MiB:", (usage[-1] - usage[7]) / 2**20)
    assert usage[-1] - usage[7] < 30 * 2**20


def warm_up(resolutions, *before, size=64):
    inputs = {"positive": ["positive", 0], "latent": ["warm_latent", 0], "resolutions": resolutions}
    prompt = prompts.sampling("flux", *before, prompts.node("KilnWarmUp", **inputs), seed=fresh(), size=size)
    return prompt | {"warm_latent": prompts.node("EmptyLatentImage", width=16, height=16, batch_size=1)}


def test_warm_up_gives_each_resolution_its_own_graphs(lab):
    lab.free()
    outcome = lab.compiled(warm_up("６４×６４;\n\n96 X 64"))
    assert "Warmed up 64x64, 96x64" in outcome.texts()
    warmed = [graph for graph in lab.status()["graphs"] if graph["resolution"] == "96x64"]
    assert warmed and not any(graph["generic"] for graph in warmed)
    later = lab.compiled(flux(size=(96, 64), sizes="auto"))
    assert later.rose["traces"] == later.rose["compiles"] == later.rose["disk_loads"] == 0


@pytest.mark.parametrize("text", ["64x64, 1024 by 768", "99999x64"])
def test_warm_up_refuses_a_bad_list_before_anything_runs(lab, text):
    with pytest.raises(RuntimeError, match=f"HTTP 400.*{text.split(', ')[-1]}"):
        lab.queue(warm_up(text))
