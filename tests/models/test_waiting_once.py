"""From an empty cache: after one image and a pause, no job waits for the compiler."""

import gc

import psutil
import pytest

import kiln
from devkit import jobs, pipelines
from devkit.meter import assert_same, counting
from devkit.models import load_case
from devkit.models.checks import assert_matches, compiled
from kiln.engine.report.peak_memory import trim_heap
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def builds_ahead(tmp_path_factory, monkeypatch):
    """The folder is shared for Kiln's own libraries. No two of these models have a graph in common."""
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "waiting once"))
    monkeypatch.delenv("KILN_PREBUILD")
    # Traces then stay for sixteen sizes, and a sweep gets well past that.
    monkeypatch.setenv("KILN_RESOLUTIONS", "2")
    monkeypatch.setattr(DEFAULT.graphs, "_first_shapes", {})
    kiln.free_cache()
    yield
    kiln.free_cache()


def check_waits_once(run, later):
    """Returns the number of loaded graphs and the process's memory after each later job."""
    with counting() as first:
        run(**jobs.FIRST)
        jobs.pause()
    assert first["compiles"] and first["prebuilds"]
    usage = []
    for job in later:
        with counting() as rose:
            run(**job)
        assert (rose["compiles"], rose["prebuilds"], kiln.status()["compiling"]) == (0, 0, 0), job
        gc.collect()
        DEFAULT.empty_pool()
        trim_heap()
        usage.append((DEFAULT.graphs.count(), psutil.Process().memory_info().rss))
    return usage


def check_stays_flat(usage):
    # By the twentieth, each new resolution pushes an old one out.
    graphs, memory = zip(*usage, strict=True)
    assert max(graphs[20:]) <= max(graphs[:20]) and memory[-1] - memory[20] < 40 * 2**20, usage


@pytest.mark.wide
@pytest.mark.parametrize(("family", "sizes"), [("flux", 50), ("sdxl", 8), ("wan", 8)])
def test_in_comfyui(host, family, sizes):
    case = load_case(family)
    fast = compiled(case.model, sizes="auto")

    def run(**job):
        assert_matches(lambda: case.sample(fast, steps=1, **job), case.sample(steps=1, **job))

    usage = check_waits_once(run, [*jobs.NEXT, *jobs.sweep(sizes)])
    if sizes == 50:
        check_stays_flat(usage)


@pytest.mark.wide
def test_in_diffusers():
    pipe, eager = kiln.compile_pipe(pipelines.build("sdxl")), pipelines.build("sdxl")

    def run(size, cfg, batch=1, tokens=None):
        width, height = (size, size) if isinstance(size, int) else size
        call = {"width": width + 8, "height": height + 8, "guidance_scale": cfg, "num_images_per_prompt": batch}
        if tokens:
            embeddings, _, pooled, _ = eager.encode_prompt("a kiln", do_classifier_free_guidance=False)
            embeddings = embeddings.repeat(1, tokens, 1)[:, :tokens].contiguous().detach()
            call |= {"prompt": None, "prompt_embeds": embeddings, "pooled_prompt_embeds": pooled.detach()}
        assert_same(pipe, eager, steps=1, **call)

    check_stays_flat(check_waits_once(run, [*jobs.NEXT, *jobs.sweep(50)]))
