"""Each node's text belongs to a prompt and a node, and is true or gone. These tests listen as an API client does."""

import re

import pytest

from devkit import prompts
from devkit.events import progress_texts
from devkit.lab import fresh
from devkit.meter import relative_error
from devkit.server import PromptError

PARTS = ("model", "vae", "clip", "control")
RAN = re.compile(r"raphs ran [1-9]\d* of")


def texts(server, prompt=None):
    """What the nodes of the latest prompt show now."""
    if prompt:
        server.run(prompt)
    return {name: node["text"] for name, node in server.get("/kiln/texts?client_id=devkit")[-1]["nodes"].items()}


def image(**values):
    return prompts.all_parts(fresh(), text=f"teapot {fresh()}", **values)


def with_second_sampler(prompt, model="model_1"):
    inputs = prompt["sampler"]["inputs"] | {"model": [model, 0], "latent_image": ["sampler", 0], "seed": fresh()}
    return prompt | {
        "second": prompts.node("KSampler", **inputs),
        "save": prompts.node("SaveLatent", samples=["second", 0], filename_prefix="latent"),
    }


def test_text_goes_to_the_node_of_the_running_prompt_with_the_gain_of_the_second_image(server):
    server.run(image())
    # The host keeps the compile nodes' results, and their old ids now belong to each other.
    ids = dict(zip(PARTS, (*PARTS[1:], PARTS[0]), strict=True))
    entry, events = server.watch(prompts.renamed(image(), lambda name: ids.get(name, name)))
    assert set(PARTS) <= set(dict(entry["status"]["messages"])["execution_cached"]["nodes"])
    last = {event.data["node"]: event.data for event in events if event.type == "progress_text"}
    models = {"model": "UNetModel", "vae": "AutoencoderKL", "clip": "SD1ClipModel", "control": "ControlNet"}
    assert last.keys() == set(PARTS)
    for part, model in models.items():
        message = last[ids[part]]
        gain = message["gains"][-1]
        assert message["prompt_id"] == entry["prompt"][1] and RAN.search(message["text"])
        assert gain["model"] == model and gain["speedup"] and gain["compile_seconds"] > 0
        assert "Estimate: " in message["text"] and gain in server.status()["gains"]


def test_two_samplers_show_both_results_also_when_the_host_reuses_the_first(server):
    first = prompts.sampling("flux", prompts.compile_model(), seed=fresh())
    for reused in (0, 1):
        text = texts(server, with_second_sampler(first))["model_1"]
        assert len(RAN.findall(text)) == 2 and "KSampler #sampler" in text and "KSampler #second" in text
        assert text.count("has reused") == reused
    assert len(RAN.findall(texts(server, first)["model_1"])) == 1


def test_two_equal_nodes_each_show_their_own_sampler(server):
    prompt = prompts.sampling("flux", prompts.compile_model(), seed=fresh(), steps=1)
    prompt = with_second_sampler(prompt | {"twin": prompt["model_1"]}, "twin")
    prompt["second"]["inputs"]["steps"] = 3
    calls = {name: re.findall(r"raphs ran (\d+)", text) for name, text in texts(server, prompt).items()}
    assert int(*calls["twin"]) == 3 * int(*calls["model_1"]) > 0


@pytest.mark.parametrize(("on_first", "model_seed"), [(False, 1), (True, 1), (False, 0)])
def test_the_second_model_of_a_guider_runs_in_graphs_and_has_its_own_text(server, on_first, model_seed):
    values = {"seed": fresh(), "model_seed": model_seed}
    prompt = prompts.two_models([prompts.compile_model()] * on_first, [prompts.compile_model()], **values)
    entry = server.run(prompt | {"report": prompts.node("KilnReport", after=["sampler", 0])})
    shown = texts(server)
    assert len(RAN.findall(shown["model_1_b"])) == 1 and "`after`" not in shown["report"]
    assert len(RAN.findall(shown.get("model_1", ""))) == on_first
    assert 0 < relative_error(server.latent(entry), server.latent(server.run(prompts.two_models(**values)))) < 1e-4


def test_a_model_that_no_sampler_has_called_is_not_blamed_on_the_wiring(server):
    prompt = prompts.two_models(second=[prompts.compile_model()], seed=fresh())
    prompt["guider"]["inputs"]["cfg"] = 1.0
    shown = texts(server, prompt | {"report": prompts.node("KilnReport", after=["sampler", 0])})["report"]
    assert "has had no model to run" in shown and "`after`" not in shown


def test_a_node_that_no_longer_feeds_the_sampler_shows_nothing(server):
    prompt = prompts.sampling("flux", prompts.compile_model(), seed=fresh())
    assert RAN.search(texts(server, prompt)["model_1"])
    prompt["sampler"]["inputs"]["model"] = ["loader", 0]
    shown = texts(server, prompt | {"report": prompts.node("KilnReport", after=["model_1", 0])})
    assert shown["model_1"] == "" and "Estimate" not in shown["report"]


@pytest.mark.parametrize("node", ["KilnBenchmark", "KilnWarmUp"])
def test_an_error_leaves_no_word_of_work_in_progress(server, node):
    prompt = prompts.sampling("flux")
    prompt["positive"]["inputs"]["width"] = 3
    more = {"resolutions": "64x64"} if node == "KilnWarmUp" else {}
    prompt["node"] = prompts.node(node, model=["loader", 0], positive=["positive", 0], latent=["latent", 0], **more)
    del prompt["sampler"]
    with pytest.raises(PromptError, match="could not sample"):
        server.run(prompt | {"save": prompts.node("KilnReport", after=["node", 0])})
    assert texts(server) == {"node": "It was stopped before it had finished.", "save": ""}


def test_free_cache_clears_earlier_prompts_and_marks_its_own(server):
    def flux():
        return prompts.sampling("flux", prompts.compile_model(), seed=fresh())

    earlier = server.run(flux())["prompt"][1]
    shown = texts(server, flux() | {"free": prompts.node("KilnFreeCache", value=["sampler", 0])})
    assert RAN.search(shown["model_1"]) and shown["model_1"].endswith("freed since.") and "since" not in shown["free"]
    (board,) = (each for each in server.get("/kiln/texts?client_id=devkit") if each["prompt_id"] == earlier)
    assert board["nodes"]["model_1"]["text"] == ""


def test_a_workflow_that_frees_its_graphs_is_promised_no_saving_in_each_run(server):
    for frees in (0, 0, 1, 1):
        prompt = prompts.sampling("flux", prompts.compile_model(), seed=fresh(), steps=4)
        text = texts(
            server, prompt | {"free": prompts.node("KilnFreeCache", value=["sampler", 0])} if frees else prompt
        )
        assert not frees or "which saves" not in text["model_1"]
    assert "loading freed graphs again" in text["model_1"] and server.status()["gains"][-1]["reload_seconds"] > 0


def test_a_report_without_after_says_so_and_follows_the_sampling(server):
    prompt = prompts.sampling("flux", prompts.compile_model(), seed=fresh(), size=(80, 64))
    entry, events = server.watch(prompt | {"report": prompts.node("KilnReport")})
    early, late = progress_texts(events, "report")
    assert early == entry["outputs"]["report"]["text"][0] and "had not been used" in early and "`after`" in early
    assert "Flux at 80x64 (KSampler #sampler): " in late and RAN.search(late) and "`after`" not in late


def test_a_report_gives_no_advice_on_an_earlier_workflow(server):
    prompt = prompts.sampling("flux", prompts.compile_model(), seed=fresh(), steps=1)
    shown = texts(server, prompt | {"report": prompts.node("KilnReport", after=["sampler", 0])})["report"]
    assert "Flux at 64x64" in shown.partition("Details")[0]
    shown = texts(server, image() | {"report": prompts.node("KilnReport", after=["decode", 0])})["report"]
    advice = shown.partition("Details")[0]
    assert all(name in advice for name in ("UNetModel", "AutoencoderKL", "ControlNet", "SD1ClipModel"))
    assert not re.search("Flux|GPU|`after`|--use", advice)
