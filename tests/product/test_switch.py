"""The switch that compiles every diffusion model, through the API."""

import json
import re
import urllib.error
import urllib.request

import pytest
import torch

from devkit import models, prompts
from devkit.lab import fresh
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.server import HttpError, PromptError
from kiln.engine import settings
from kiln.engine.hosts.comfy.switch import Choice, Switch

pytestmark = pytest.mark.interpreted

RAN = re.compile(r"raphs ran [1-9]\d* of")


@pytest.fixture
def on(server):
    server.post("/kiln/auto", {"on": True, "when": "now"})
    yield server
    server.post("/kiln/auto", Choice().fields())


def counted(server, prompt):
    """The history entry, and the block calls that graphs served."""
    before = server.status()["counters"]["graph_calls"]
    return server.run(prompt), server.status()["counters"]["graph_calls"] - before


def latest(server):
    return server.status()["auto"]["latest"]


def residue(server, prompt):
    look = prompts.node("Residue", seed=fresh(), model=["loader", 0])
    return server.run({"loader": prompt["loader"], "look": look})["outputs"]["look"]


@pytest.mark.parametrize("restarts", [False, *wide(True)])
def test_off_then_on_then_off(start_server, tmp_path, restarts):
    server, prompt = start_server(env={"KILN_CACHE_DIR": str(tmp_path)}), prompts.sampling("flux")
    eager = server.latent(server.run(prompt))
    server.post("/free", {"free_memory": True})
    assert server.post("/kiln/auto", {"mode": "default"})["on"] is server.get("/kiln/auto")["on"] is False
    assert residue(server, prompt) == {"wrapped": [], "imported": []}

    server.post("/kiln/auto", {"on": True})
    entry, calls = counted(server, prompts.sampling("flux", seed=1))
    assert not calls and latest(server)["brief"] == "ready for the next run"
    entry, calls = counted(server, prompt)
    assert calls and 0 < relative_error(server.latent(entry), eager) < 1e-4 and entry["prompt"][2] == prompt
    entry, calls = counted(server, prompt)
    assert not calls and "has reused" in latest(server)["text"]
    assert {"pre_run", "free_memory", "prepare_sampling"} <= set(residue(server, prompt)["wrapped"])

    # The very same prompt, whose result the host has in its cache.
    server.run(prompt)
    server.post("/kiln/auto", {"on": False})
    assert not server.status()["graphs"] and not server.status()["pool"]["bytes"]
    assert torch.equal(server.latent(server.run(prompt)), eager) and not residue(server, prompt)["wrapped"]

    if restarts:
        server.post("/kiln/auto", {"on": True})
        server.stop()
        server.start()
        assert counted(server, prompt)[1] and not server.status()["counters"]["compiles"]


def test_a_node_wins_and_benchmarks_eager_side_stays_eager(on):
    plain = counted(on, prompts.sampling("flux", seed=fresh()))[1]
    assert counted(on, prompts.sampling("flux", prompts.compile_model(), seed=fresh()))[1] == plain > 0
    shown = on.get("/kiln/texts?client_id=devkit")[-1]["nodes"]
    assert RAN.search(shown["model_1"]["text"]) and shown["kiln:auto"]["text"] == ""
    prompt = prompts.sampling("flux")
    del prompt["sampler"]
    on.post("/kiln/auto", {"mode": "reduce-overhead"})
    notes = on.log().count("reduce-overhead needs CUDA")
    links = {"model": ["loader", 0], "positive": ["positive", 0], "latent": ["latent", 0]}
    (text,) = on.run(prompt | {"save": prompts.node("KilnBenchmark", steps=1, **links)})["outputs"]["save"]["text"]
    assert float(re.search(r"Difference in the latent: (\S+)", text)[1]) > 0 and latest(on)["text"] == ""
    assert on.log().count("reduce-overhead needs CUDA") > notes


def test_two_models_of_one_guider_and_exempting_one(on):
    prompt, second = prompts.two_models(seed=fresh()), models.model_file("flux", 1)
    entry, both = counted(on, prompt | {"report": prompts.node("KilnReport", after=["sampler", 0])})
    assert len(RAN.findall(latest(on)["text"])) == len(latest(on)["gains"]) == 2
    (report,) = entry["outputs"]["report"]["text"]
    assert len(RAN.findall(report.partition("Graphs by")[0])) == 2 and "`after`" not in report
    assert on.get(f"/kiln/report?prompt_id={entry['prompt'][1]}")["text"][:200] == report[:200]

    on.post("/kiln/auto", {"skip": f'other.gguf, "C:\\models\\{second.stem.upper()}"'})
    assert counted(on, prompt)[1] == both / 2 and f"{second.name} is left to ComfyUI" in latest(on)["text"]
    # The first model's node would else take the second along.
    assert counted(on, prompts.two_models([prompts.compile_model()], seed=fresh()))[1] == both / 2
    on.post("/kiln/auto", {"skip": "Flux"})
    eager, calls = counted(on, prompt)
    assert not calls and latest(on)["brief"] == "a model is exempt"
    assert 0 < relative_error(on.latent(entry), on.latent(eager)) < 1e-4
    on.post("/kiln/auto", {"skip": ""})
    assert counted(on, prompt)[1] == both and "exempt" not in latest(on)["brief"]


def test_a_packs_sampler_that_never_cleans_up_and_one_that_fails(on):
    prompt = prompts.sampling("sd15")
    prompt["sampler"] = prompts.node("OwnSampler", model=["loader", 0], positive=["positive", 0], seed=fresh())
    entry, calls = counted(on, prompt)
    assert calls and "OwnSampler" in latest(on)["text"] and "apply_model" not in residue(on, prompt)["wrapped"]
    broken = prompts.sampling("flux")
    broken["positive"]["inputs"]["width"] = 3
    with pytest.raises(PromptError, match="shapes cannot be multiplied"):
        on.run(broken)
    assert latest(on)["brief"] == "stopped"
    on.post("/kiln/auto", {"on": False})
    assert 0 < relative_error(on.latent(entry), on.latent(on.run(prompt))) < 1e-4


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b'{"on": 1}', b'{"on": true, "when": "x"}', b'{"on": true, "skip": []}', b'{"x": 1}', b" " * 9999]
    + [b'{"skip": "*.gguf"}'],
)
def test_the_route_refuses_what_it_does_not_understand(server, body):
    with pytest.raises(HttpError) as refused:
        server.post("/kiln/auto", body)
    assert refused.value.status in (400, 413) and json.loads(refused.value.body)["error"]
    assert server.status()["auto"].items() >= Choice().fields().items()


@pytest.mark.parametrize(
    "headers", [{"Content-Type": "text/plain"}, {"Content-Type": "application/json", "Sec-Fetch-Site": "cross-site"}]
)
def test_another_sites_page_cannot_set_it(server, headers):
    with pytest.raises(urllib.error.HTTPError, match="403|415"):
        request = urllib.request.Request(f"{server.url}/kiln/auto", b'{"on": true}', headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert not server.get("/kiln/auto")["on"]


@pytest.mark.parametrize(
    ("value", "changes"),
    [
        ("1", {"on": True}),
        ('"True"', {"on": True}),
        ("0", {}),
        ("when=now, on_failure=fall back;precision=INT8", {"on": True, "when": "now", "precision": "int8"}),
        ("", {"on": True, "mode": "max-autotune"}),
        ("'1, when: now, on-failure=fall_back'", {"on": True, "when": "now"}),
        ("0,mode=Reduce_Overhead", {"mode": "reduce-overhead"}),
        ("turbo", None),
        ("when=soon", None),
    ],
)
def test_the_variable_decides_in_place_of_what_was_kept(value, changes, tmp_path, monkeypatch, caplog):
    (tmp_path / "auto.json").write_text('{"on": true, "mode": "max-autotune"}')
    monkeypatch.setattr(settings, "home", tmp_path)
    monkeypatch.setenv("KILN_AUTO", value)
    (switch := Switch()).load()
    assert switch.choice.fields() == Choice().fields() | (changes or {})
    assert ("KILN_AUTO is wrong" in caplog.text) == bool(switch.problem) == (changes is None)


@pytest.mark.parametrize(
    ("typed", "exempt"),
    [
        ("a.safetensors Café, v2.gguf", [0, 1]),
        ('"C:\\my models\\a.safetensors" "D:\\Cafe\u0301, v2.gguf"', [0, 1]),
        ("a\uff0c\xa0“FLUX”", [0, 2]),
        ("['a', 'café, v2']", [0, 1]),
        ("flux dev, aa, v2, café,", []),
    ],
)
def test_exempt_models_as_people_list_them(typed, exempt):
    names, choice = ["sub\\a.safetensors", "Café, v2.gguf", "Flux"], Choice().changed({"skip": typed})
    assert [at for at, name in enumerate(names) if choice.skipped([name])] == exempt
