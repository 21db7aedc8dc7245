"""Compile Report and Benchmark, on a real server."""

import gc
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


@pytest.mark.interpreted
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
    # The next model is not blamed for it.
    del model
    gc.collect()
    with torch.no_grad():
        kiln.compile_module(torch.nn.Sequential(torch.nn.Linear(4, 4)))(torch.zeros(2, 4))
    assert "halve" not in kiln.report()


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
    # The int8 side makes one run, which shows that this model is too small for it.
    runs = 1 + figure(r"median of (\d+)")
    assert 0 < figure(r"Graphs ran (\d+) of ") == calls * runs / (runs + 1) and "int8: no gain" in text
    assert "peak memory" in text and "Compiling pays off" in text
    # A second one finds the graphs built, and still counts what they cost.
    again = text_of(server, prompt, "save")
    (cost,) = {re.search(r"Compile time: (\S+ \w+) for [1-9]", each)[1] for each in (text, again)}
    assert float(cost.split()[0]) > 0 and "already paid" in again


@pytest.mark.wide
@pytest.mark.interpreted
def test_benchmark_sets_int8_against_exact_and_eager_on_one_seed(host, monkeypatch):
    import torch

    from devkit import int8
    from devkit.models import load_case
    from devkit.models.checks import counting
    from kiln.engine.hosts.comfy import benchmark, sampling
    from kiln.engine.hosts.comfy.display import Display

    monkeypatch.setattr(benchmark, "_MAX_ROUNDS", 1)
    case = load_case("flux")
    inputs = case.model, case.conditioning(), None
    with int8.winning(), torch.inference_mode(), counting() as done:
        text, image = benchmark.run(*inputs, {"samples": case.latent(192)}, 1, 5, None, Display())
        seeded = benchmark._image(case.model, None, sampling.sample(*inputs, case.latent(192), 1, seed=5))
    eager, exact, in_int8 = image.chunk(3, dim=2)
    assert done.graph_calls and not done.eager_calls and torch.equal(eager, seeded)
    assert re.search(r"int8: [1-9]\d* of \d+ blocks run in eight bits", text), text
    assert all(f"int8 against {name}: " in text for name in ("Eager", "Kiln")) and "Kiln int8: " in text
    error = (in_int8 - eager).square().mean()
    assert eager.shape == (1, 24, 24, 3) and 100 * (exact - eager).square().mean() < error < 1e-3
    assert f"Kiln int8 {-10 * error.log10():.1f} dB" in text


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
