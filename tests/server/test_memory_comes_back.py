"""When the pool is emptied, and that its memory really goes."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from devkit import prompts
from devkit.compiler import until
from devkit.lab import flux, fresh
from devkit.server import HttpError


def pool(lab):
    return lab.status()["pool"]["bytes"]


def sd15(**values):
    return prompts.sampling("sd15", prompts.compile_model(sizes="per-resolution"), seed=fresh(), **values)


def renumbered(prompt):
    text = json.dumps(dict(reversed(prompt.items())))
    for name in prompt.keys() - {"save"}:
        text = text.replace(f'["{name}", ', f'["n{name}", ').replace(f'"{name}": {{', f'"n{name}": {{')
    return json.loads(text)


def test_new_values_and_numbers_are_no_workflow_change(lab):
    lab.compiled(flux(prompts.lora("flux")))
    lab.sample(flux(prompts.lora("flux")))
    changed = flux(prompts.lora("flux", 0.5))
    changed["sampler"]["inputs"]["steps"], changed["positive"]["inputs"]["seed"] = 3, 7
    unconnected = {"spare": prompts.node("EmptyLatentImage", width=64, height=64, batch_size=1)}
    for prompt in (changed, renumbered(flux(prompts.lora("flux"))), flux(prompts.lora("flux")) | unconnected):
        rose = lab.sample(prompt).rose
        assert rose["graph_calls"] and pool(lab) and not rose["pool_frees"]
    rose = lab.sample(flux(prompts.lora("flux", seed=1))).rose
    assert rose["pool_frees"] == 1 and not rose["compiles"]


def test_another_workflow_empties_the_pool_when_it_starts_and_not_when_it_is_queued(lab):
    first = lab.queue(flux() | {"pause": prompts.node("Pause", number=fresh(), after=["sampler", 0])})
    lab.wait_for_pause()
    second = flux() | {"pause": prompts.node("Pause", number=fresh())}
    second["sampler"]["inputs"]["seed"] = ["pause", 0]
    # As the browser sends it: with the workflow, whose id says nothing.
    second_id = lab.queue(second, extra_data={"extra_pnginfo": {"workflow": {"id": "same"}}})
    while_queued = pool(lab)
    lab.resume()
    lab.wait(first)
    lab.wait_for_pause()
    at_first_node = lab.status()
    lab.resume()
    assert lab.wait(second_id)["status"]["completed"]
    assert while_queued and at_first_node["pool"]["bytes"] == 0 and at_first_node["graphs"]

    lab.run(prompts.without(flux(), "model_1"))
    assert pool(lab) == 0 and lab.status()["graphs"] == [] and lab.get("/faults/census?Graph") == {"Graph": 0}
    back = lab.sample(flux()).rose
    assert back["disk_loads"] and not back["compiles"]


def test_the_switch_has_a_nodes_life_cycle(lab):
    lab.flux_graphs()
    lab.post("/kiln/auto", {"on": True, "sizes": "per-resolution"})
    try:
        lab.run(prompts.sampling("flux", seed=fresh()))
        rose = lab.sample(prompts.sampling("flux", seed=fresh())).rose
        assert rose["graph_calls"] and pool(lab) and not rose["pool_frees"]
        rose = lab.sample(prompts.sampling("flux", prompts.lora("flux"), seed=fresh())).rose
        assert rose["graph_calls"] and pool(lab) and rose["pool_frees"] == 1
    finally:
        lab.post("/kiln/auto", {"on": False, "sizes": "auto"})
    assert pool(lab) == 0 and lab.get("/faults/census?Graph") == {"Graph": 0}


def test_the_hosts_free_empties_the_pool_and_kiln_keeps_no_model(lab):
    for request in ({"unload_models": True}, {"free_memory": True}):
        lab.sample(flux())
        assert pool(lab) and lab.get("/faults/census?DoubleStreamBlock")["DoubleStreamBlock"]
        lab.host_free(request)
        until(lambda: pool(lab) == 0, 60)
    until(lambda: lab.get("/faults/census?DoubleStreamBlock&Flux") == {"DoubleStreamBlock": 0, "Flux": 0}, 30)
    assert lab.status()["graphs"]


def test_the_pool_goes_when_the_host_is_short_of_room(lab):
    lab.sample(flux())
    lab.post("/faults/need-room", {"times": 0.01})
    assert pool(lab)
    lab.post("/faults/need-room", {"times": 2})
    assert pool(lab) == 0


def test_free_cache_as_the_last_node_runs_on_every_queue(lab):
    prompt = flux() | {"free": prompts.node("KilnFreeCache", value=["sampler", 0])}
    (text,) = lab.run(prompt)["outputs"]["free"]["text"]
    assert not text.startswith("Freed 0") and pool(lab) == 0 and lab.status()["graphs"] == []
    assert lab.run(prompt)["outputs"]["free"]["text"] == ["Freed 0 bytes and 0 graphs."]


def test_free_cache_as_a_pass_through_does_not_make_later_nodes_run_again(lab):
    prompt = flux(prompts.node("KilnFreeCache"))
    prompt["model_2"]["inputs"] = {"value": ["model_1", 0]}
    assert lab.sample(prompt).rose["graph_calls"]
    assert not lab.sample(prompt).rose and pool(lab)


def test_the_route_gives_the_pool_back_to_the_system(lab):
    process = psutil.Process(lab.pid)
    lab.sample(sd15())
    held, before = pool(lab), process.memory_info().rss
    freed = lab.free()
    assert freed["pool_bytes"] == held > 2**20 and freed["graphs"] and freed["disk_bytes"] == 0
    assert before - process.memory_info().rss > 0.9 * held
    assert lab.get("/faults/census?Graph") == {"Graph": 0}


def test_the_route_waits_for_the_step_and_the_run_goes_on(lab):
    prompt = flux(prompts.node("InMidStep", action="pause", step=1))
    lab.flux_graphs()
    before, prompt_id = lab.counters(), lab.queue(prompt)
    lab.wait_for_pause()
    with ThreadPoolExecutor(40) as clients:
        requests = [clients.submit(lab.free) for _ in range(40)]
        try:
            with pytest.raises(TimeoutError):
                requests[0].result(timeout=1)
            assert lab.status()["graphs"], "the status answers meanwhile"
        finally:
            lab.resume()
        assert sum(request.result()["graphs"] for request in requests)
    latent, rose = lab.latent(lab.wait(prompt_id)), lab.counters() - before
    prompt["model_2"]["inputs"]["action"] = "nothing"
    assert rose["graph_calls"] and not rose["fallbacks"] and latent.allclose(lab.eager(prompt), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"\xff\xfe", b'{"scope": "disk"}', b'{"scope": []}', b'{"path": "x"}', b"[" * 1000, b" " * 9999],
)
def test_the_route_refuses_what_it_does_not_understand(lab, body):
    with pytest.raises(HttpError, match="memory and disk") as refused:
        lab.post("/kiln/free", body)
    assert refused.value.status in (400, 413)


def test_a_get_frees_nothing(lab):
    lab.sample(flux())
    with pytest.raises(HttpError):
        lab.get("/kiln/free")
    assert pool(lab) and lab.post("/kiln/free", b"")["pool_bytes"]


def test_two_models_in_one_workflow_share_graphs_and_do_not_evict_each_other(lab):
    def pair():
        prompt, second = flux(), prompts.sampling("flux", model_seed=1)
        return prompt | {
            "loader_b": second["loader"],
            "model_b": prompts.node("KilnCompileModel", model=["loader_b", 0], sizes="per-resolution"),
            "sampler_b": prompts.node(
                "KSampler", **prompt["sampler"]["inputs"] | {"model": ["model_b", 0], "latent_image": ["sampler", 0]}
            ),
            "save": prompts.node("SaveLatent", samples=["sampler_b", 0], filename_prefix="latent"),
        }

    with lab.environment(KILN_RESOLUTIONS=1):
        lab.sample(sd15())
        alone = lab.sample(flux()).rose
        keys = sorted(graph["key"] for graph in lab.status()["graphs"])
        assert lab.compiled(pair()).rose["graph_calls"] == 2 * alone["graph_calls"]
        lab.sample(pair())
        assert lab.sample(pair()).rose.keys() == {"graph_calls", "audits"}
        assert sorted(graph["key"] for graph in lab.status()["graphs"]) == keys
        assert {graph["model"] for graph in lab.status()["graphs"]} == {"Flux", "UNetModel"}


@pytest.mark.wide
def test_workflow_changes_leak_no_memory_threads_processes_or_handles(lab):
    process = psutil.Process(lab.pid)
    usage = []
    for _ in range(6):
        wan = prompts.sampling("wan", prompts.compile_model(sizes="per-resolution"), seed=fresh())
        for prompt in (flux(), sd15(steps=1), wan, prompts.without(flux(), "model_1")):
            lab.run(prompt)
        lab.get("/faults/census")
        handles = process.num_fds() if psutil.POSIX else process.num_handles()
        usage.append((process.memory_info().rss / 2**20, process.num_threads(), handles))
        assert not process.children()
    print(usage)
    memory, threads, handles = (last - warm for last, warm in zip(usage[-1], usage[1], strict=True))
    # The host's own pools of threads and connections come and go by one or two. A leak would add four.
    assert memory < 30 and threads < 3 and handles < 3
