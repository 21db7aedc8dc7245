"""Compile Model gives eager's image, says what it does, and leaves nothing behind."""

import re

import pytest
import torch

from devkit import prompts
from devkit.lab import copy_of_cache, flux, fresh
from devkit.matrix import wide
from devkit.server import PromptError


def in_mid_step(action):
    return prompts.node("InMidStep", action=action, step=2)


@pytest.mark.parametrize("family", ["flux", "sd15", *wide("sdxl")])
def test_the_latent_is_eagers_and_new_values_compile_nothing(lab, family):
    def prompt(**values):
        return prompts.sampling(family, prompts.compile_model(sizes="per-resolution"), seed=fresh(), **values)

    lab.compiled(prompt())
    for values in ({}, {"steps": 3}, {"sampler": "dpmpp_2m"}, {"text_seed": 1}):
        rose = lab.sample(prompt(**values)).rose
        assert rose["graph_calls"] and not (rose["compiles"] or rose["traces"] or rose["fallbacks"]), values


def test_going_back_to_an_earlier_size_compiles_nothing(lab):
    with lab.environment(KILN_RESOLUTIONS=2):
        for size in (64, (96, 64)):
            lab.sample(flux(size=size))
        assert not lab.compiled(flux()).rose.keys() - {"graph_calls", "audits"}
    with lab.environment(KILN_RESOLUTIONS=1):
        for size in (64, (96, 64)):
            lab.sample(flux(size=size))
        assert {graph["resolution"] for graph in lab.status()["graphs"]} == {"96x64"}
        rose = lab.compiled(flux()).rose
        assert rose["disk_loads"] and not (rose["traces"] or rose["compiles"])


def test_without_the_node_the_result_is_that_of_a_server_without_kiln(lab, start_server):
    plain = start_server(pack=None)
    for family in ("flux", "sd15"):
        prompt = prompts.sampling(family, prompts.compile_model(sizes="per-resolution"), seed=fresh())
        assert lab.sample(prompt).rose["graph_calls"]
        if family == "flux":
            before = lab.counters()
            with pytest.raises(PromptError, match="a fault in mid-step"):
                lab.run(flux(in_mid_step("raise")))
            assert lab.counters()["graph_calls"] > before["graph_calls"]
        bypassed = prompts.without(prompt, "model_1")
        # The report keeps Kiln from freeing its graphs, so they are there to be run by mistake.
        outcome = lab.sample(bypassed | {"report": prompts.node("KilnReport")})
        assert not outcome.rose["graph_calls"] and not outcome.rose["eager_calls"]
        assert torch.equal(outcome.latent, plain.latent(plain.run(bypassed)))
    lab.compiled(flux())


def test_two_nodes_in_a_row_act_as_the_later_one(lab):
    once = lab.sample(flux())
    twice = lab.compiled(flux(prompts.compile_model(sizes="per-resolution"), mode="reduce-overhead", sizes="any-size"))
    assert twice.rose["graph_calls"] == once.rose["graph_calls"]
    assert not any(graph["generic"] for graph in lab.status()["graphs"] if graph["model"] == "Flux")
    assert twice.texts("model_1") == []
    assert "reduce-overhead" not in twice.texts("model_2")[-1]


def test_reduce_overhead_says_that_it_acts_as_default_on_a_cpu(lab):
    assert "reduce-overhead needs CUDA" in lab.compiled(flux(mode="reduce-overhead")).texts()[-1]


def test_the_log_gets_one_line_a_run(lab):
    lab.flux_graphs()
    lab.free()
    start = len(lab.log())
    first, second = lab.sample(flux()), lab.sample(flux())
    calls = first.rose["graph_calls"]
    assert re.findall(r"Kiln.*", lab.log()[start:]) == [
        f"Kiln: Flux: Loaded {first.rose['disk_loads']} graphs from disk, graphs ran {calls} of {calls} block calls.",
        f"Kiln: Flux: Graphs ran {calls} of {calls} block calls.",
    ]
    assert first.rose["disk_loads"] == len(lab.status()["graphs"]) and not second.rose["disk_loads"]


@pytest.mark.parametrize("factor", [-3.0, float("nan"), 1.0003], ids=["gross", "not finite", "subtle"])
def test_a_graph_that_gives_wrong_numbers_is_dropped(lab, tmp_path, factor):
    key = lab.flux_graphs()["SingleStreamBlock"]
    try:
        lab.post("/faults/miscompile", {"key": key, "factor": factor})
        with lab.environment(KILN_CACHE_DIR=copy_of_cache(tmp_path / "first")):
            prompt, stored = flux(), list((tmp_path / "first").glob(f"{key}*"))
            outcome = lab.sample(prompt)
            assert outcome.rose["graph_calls"] and outcome.rose["fallbacks"] == 2
            # Far below the fault, so not one wrong number got through.
            assert torch.dist(outcome.latent, expected := lab.eager(prompt)) < 1e-5 * expected.norm()
            assert "single_blocks.0" in outcome.texts()[-1] and "wrong result" in outcome.texts()[-1]
            assert key not in [graph["key"] for graph in lab.status()["graphs"]]
            assert not all(file.exists() for file in stored)
            again = lab.sample(flux()).rose
            assert again["eager_calls"] and not again["compiles"] and not again["verifications"]
        with lab.environment(KILN_CACHE_DIR=copy_of_cache(tmp_path / "second")):
            with pytest.raises(PromptError, match="single_blocks.0.*wrong result"):
                lab.run(flux(on_failure="stop"))
    finally:
        lab.post("/faults/miscompile")


def test_without_a_compiler_the_image_comes_with_one_message(lab, tmp_path):
    with lab.environment(KILN_CACHE_DIR=tmp_path, CXX=tmp_path / "no such compiler"):
        start, prompt = len(lab.log()), flux()
        outcome = lab.sample(prompt)
        assert outcome.rose["eager_calls"] and not outcome.rose["graph_calls"]
        assert lab.log()[start:].count("C++ compiler") == 1
        (message,) = outcome.texts()
        assert re.search("apt install g|xcode-select|Visual Studio", message)
        assert torch.equal(outcome.latent, lab.eager(prompt))
        for when in ("now", "background"):
            with pytest.raises(PromptError, match=r"C\+\+ compiler"):
                lab.run(flux(on_failure="stop", when=when))


@pytest.mark.parametrize("value", ["ten", "-1", "0", "nan", "10GB"])
def test_a_wrong_cache_size_is_named(lab, value):
    prompt = flux()
    # Another input makes the host run the compile node again.
    prompt["model_1"]["inputs"]["mode"] = "max-autotune"
    with lab.environment(KILN_CACHE_GB=value):
        with pytest.raises(PromptError, match=f"KILN_CACHE_GB is '{value}'"):
            lab.run(prompt)
        assert lab.status()["disk"]["path"]
