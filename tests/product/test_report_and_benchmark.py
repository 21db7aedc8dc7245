"""Compile Report and Benchmark, on a real server."""

import re

import pytest

from devkit import prompts


def text_of(server, prompt, node):
    return server.run(prompt)["outputs"][node]["text"][0]


def test_report_agrees_with_the_status_route(server):
    server.post("/kiln/free")
    prompt = prompts.sampling("flux", prompts.compile_model(), seed=820, steps=3)
    report = text_of(server, prompt | {"report": prompts.node("KilnReport", after=["sampler", 0])}, "report")
    status = server.status()
    graphs, calls = len(status["graphs"]), sum(graph["calls"] for graph in status["graphs"])
    row = re.search(rf"Flux at 64x64: {graphs} graphs.*, {calls} calls, (\d+)% of the time inside graphs", report)
    assert calls and row and 0 < int(row[1]) <= 100, report
    assert "DoubleStreamBlock" in report and "SingleStreamBlock" in report
    assert f"Disk: {status['disk']['bytes'] / 2**20:,.1f} MiB in {status['disk']['path']}" in report
    assert f"Pool: {status['pool']['bytes'] / 2**20:,.1f} MiB" in report


def test_report_before_any_sampling_says_what_to_connect(server):
    server.post("/kiln/free")
    assert "Connect `after`" in text_of(server, {"report": prompts.node("KilnReport")}, "report")


def test_report_names_a_fallback_and_its_remedy():
    import torch

    import kiln

    def halve(module, inputs, output):
        module.weight.div_(2)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model[0].register_forward_hook(halve)
    with torch.no_grad():
        kiln.compile_module(model)(torch.zeros(2, 4))
    assert re.search(r"halve, which cannot be traced, .* That code works, .* As a last resort", kiln.report())


@pytest.mark.parametrize("chain", [[], [prompts.compile_model()]], ids=["plain", "compiled"])
def test_benchmark_times_eager_against_kiln(server, chain):
    prompt = prompts.sampling("flux", *chain)
    sampler = prompt.pop("sampler")["inputs"]
    inputs = {"model": sampler["model"], "positive": sampler["positive"], "latent": sampler["latent_image"]}
    prompt["save"] = prompts.node("KilnBenchmark", steps=2, **inputs)
    before = server.status()["counters"]["graph_calls"]
    text = text_of(server, prompt, "save")
    calls = server.status()["counters"]["graph_calls"] - before

    def figure(pattern):
        return float(re.search(pattern, text)[1])

    eager, kiln = figure(r"Eager: (\S+) s a step"), figure(r"Kiln: (\S+) s a step")
    assert figure(r"Speed-up: (\S+)x") == pytest.approx(eager / kiln, rel=0.02, abs=0.01)
    # Zero would mean that both sides ran the same code.
    assert 0 < figure(r"Difference in the latent: (\S+)") < 1e-4
    assert calls and f"Graphs ran {calls} of " in text
    assert "peak memory" in text and "Compiling pays off" in text
    # A second one finds the graphs built, and still counts what they cost.
    again = text_of(server, prompt, "save")
    (cost,) = {re.search(r"Compile time: (\S+ \w+) for [1-9]", each)[1] for each in (text, again)}
    assert float(cost.split()[0]) > 0 and "already paid" in again


@pytest.mark.interpreted
def test_advice_on_an_attention_flag_is_given_only_where_it_is_set(host, monkeypatch):
    from comfy.cli_args import args

    from devkit.models import load_case
    from devkit.models.checks import compiled
    from kiln.engine.errors import Code
    from kiln.engine.report.reasons import Reason
    from kiln.engine.runtime.engine import DEFAULT

    case = load_case("flux")
    case.sample(compiled(case.model), steps=1)

    def remedy(pack=None):
        return DEFAULT.stats.describe("block", Reason(Code.UNTRACEABLE_CALL, "", pack), "ComfyUI")["remedy"]

    assert "attention" not in remedy()
    monkeypatch.setattr(args, "use_split_cross_attention", True)
    assert "without --use-split-cross-attention" in remedy() and "attention" not in remedy("Some Pack")
