"""Bad values in the nodes' inputs, as they arrive over links, which the host does not check."""

import asyncio
import importlib
from types import SimpleNamespace

import numpy
import pytest
import torch

from devkit import prompts
from devkit.models import controlnet_file, load_case, load_text_encoder, load_vae
from devkit.models.checks import assert_matches, counting, run_node
from devkit.server import PromptError
from kiln.engine.errors import KilnError

pytestmark = pytest.mark.interpreted

NAN = float("nan")
PLAIN = [None, True, False, 0, -1, 2.5, 10**9, 10**5000, NAN, float("inf"), "", "../x", b"x", [], ["a"], [[1, 2]], {}]
BROKEN = [
    torch.zeros(1, 4, 8, 8),
    object(),
    {"noise_mask": torch.zeros(1, 8, 8)},
    *({"samples": samples} for samples in (None, "text", [1], torch.zeros(()), torch.zeros(0, 4, 8, 8))),
    *({"samples": torch.zeros(1, 4, 8, 8), "downscale_ratio_spacial": ratio} for ratio in (0, "8", NAN)),
    [["text", {}]],
    [[torch.zeros(1, 4, 8)]],
]


@pytest.fixture(scope="module")
def nodes(host):
    from kiln.engine.hosts.comfy import graph_folder

    graph_folder.register()
    listed = asyncio.run(importlib.import_module("kiln.nodes").KilnExtension().get_node_list())
    return {node.GET_SCHEMA().node_id: node.PREPARE_CLASS_CLONE({"hidden_inputs": {}}) for node in listed}


@pytest.fixture(scope="module")
def case(host):
    return load_case("flux")


@pytest.fixture(scope="module")
def objects(case):
    return {
        "MODEL": case.model,
        "CLIP": load_text_encoder("clip"),
        "VAE": load_vae("wan"),
        "CONTROL_NET": run_node("ControlNetLoader", control_net_name=controlnet_file().name),
        "LATENT": {"samples": torch.zeros(1, 4, 8, 8)},
        "CONDITIONING": case.conditioning(0),
    }


def run(node, objects, **inputs):
    """With good values for the required inputs that are left out."""
    required = node.INPUT_TYPES().get("required", {})
    good = {name: objects.get(kind, details.get("default", "")) for name, (kind, details) in required.items()}
    with torch.inference_mode():
        return node.execute(**good | inputs)


def is_allowed(declared, value):
    kind = declared.get_io_type()
    if declared.id == "graph":
        return value is None or isinstance(value, str)
    if kind == "INT":
        return type(value) is int and declared.min <= value <= declared.max
    is_absent = value is None or (kind == "CONDITIONING" and isinstance(value, list) and not value)
    return kind == "*" or (declared.optional and is_absent and kind != "COMBO")


def test_every_input_of_every_node_refuses_a_bad_value_by_its_name(nodes, objects):
    refused = set()
    for node_id, node in nodes.items():
        for declared in node.define_schema().inputs:
            others = [value for kind, value in objects.items() if kind != declared.get_io_type()]
            for value in (*PLAIN, *BROKEN, *others):
                if not is_allowed(declared, value):
                    with pytest.raises(KilnError, match=f"cannot use its input `{declared.id}`: .{{20,300}}$"):
                        run(node, objects, **{declared.id: value})
                    refused.add((node_id, declared.id))
        with pytest.raises(KilnError, match="`colour`: it has no such input"):
            run(node, objects, colour="red")
    assert len(refused) >= 42


def test_what_the_host_asks_before_a_run_takes_any_value(nodes):
    for value in (*PLAIN, *BROKEN, "a\0b", "\ud800", "x/" * 5000):
        for node_id, name in (("KilnLoadGraph", "graph"), ("KilnSaveGraph", "name"), ("KilnWarmUp", "resolutions")):
            assert isinstance(nodes[node_id].validate_inputs(**{name: value}), bool | str)
        assert nodes["KilnLoadGraph"].fingerprint_inputs(graph=value, model=value, mode=value) == "missing"


def test_a_message_says_what_came_and_what_to_connect(nodes, objects):
    with pytest.raises(KilnError, match="Compile Model .* `model`: it got a text encoder. Connect a diffusion model"):
        run(nodes["KilnCompileModel"], objects, model=objects["CLIP"])
    with pytest.raises(KilnError, match="`steps`: it got 2.5. Give a whole number from 1 to 1000"):
        run(nodes["KilnBenchmark"], objects, steps=2.5)
    with pytest.raises(KilnError, match="`vae`: this checkpoint has no VAE"):
        run(nodes["KilnCompileVAE"], objects, vae=type(objects["VAE"])(sd={}))
    with pytest.raises(KilnError, match="Choose another `graph`"):
        run(nodes["KilnLoadGraph"], objects, graph="../x", on_failure="stop")


@pytest.mark.parametrize("node_id", ["KilnWarmUp", "KilnBenchmark"])
def test_inputs_that_do_not_fit_the_model_are_named(nodes, objects, node_id):
    sizes = {"resolutions": "64x64"} if node_id == "KilnWarmUp" else {}
    with pytest.raises(KilnError, match="could not sample `model` with these inputs: `positive`"):
        run(nodes[node_id], objects, positive=[[torch.zeros(1, 3, 5), {}]], **sizes)
    with pytest.raises(KilnError, match="`latent`"):
        run(nodes[node_id], objects, latent={"samples": torch.zeros(1, 4)}, **sizes)
    with pytest.raises(KilnError, match="the input `model`: .* holds no diffusion model"):
        run(nodes[node_id], objects, model=objects["CLIP"].patcher, **sizes)


def test_warm_up_compiles_nothing_under_never_and_says_so(nodes, objects, nothing_cached, monkeypatch):
    said = []
    monkeypatch.setattr("kiln.engine.hosts.comfy.display.Display.show", lambda _, text: said.append(text))
    (model,) = run(nodes["KilnCompileModel"], objects, when="never").result
    run(nodes["KilnWarmUp"], objects, model=model, resolutions="64x64")
    assert "raphs ran 0 of" in said[-1] and "`never`" in said[-1] and "Warmed up" not in said[-1]


def test_unusual_values_that_can_work_do(nodes, objects, case):
    class Forwarding:
        def __getattr__(self, name):
            return getattr(case.model, name)

    for node_id, inputs in (("KilnCompileModel", {}), ("KilnLoadGraph", {"graph": None})):
        (fast,) = run(nodes[node_id], objects, model=Forwarding(), **inputs).result
        assert_matches(lambda: case.sample(fast), case.sample())  # noqa: B023
        foreign = SimpleNamespace(model=object(), clone=None)
        assert run(nodes[node_id], objects, model=foreign, **inputs).result[0] is foreign
    remote = SimpleNamespace(decode=None)
    assert run(nodes["KilnCompileVAE"], objects, vae=remote).result[0] is remote
    for steps, negative in ((1.0, None), (numpy.int64(1), [])):
        with counting() as done:
            assert "Speed-up" in run(nodes["KilnBenchmark"], objects, steps=steps, negative=negative).result[0]
        assert done.graph_calls > 0


@pytest.mark.parametrize(
    ("node_id", "name", "value"),
    [
        ("KilnBenchmark", "steps", 10**9),
        ("KilnBenchmark", "latent", {"noise_mask": None}),
        ("KilnLoadGraph", "graph", 5),
        ("KilnSaveGraph", "name", 5),
        ("KilnWarmUp", "resolutions", 5),
        ("KilnCompileModel", "model", None),
        ("KilnCompileVAE", "vae", "text"),
    ],
)
def test_the_message_reaches_a_servers_client(server, node_id, name, value):
    prompt = {key: node for key, node in prompts.sampling("flux").items() if key in ("loader", "positive", "latent")}
    links = {"model": ["loader", 0], "positive": ["positive", 0], "latent": ["latent", 0], "graph": ""}
    required = server.get(f"/object_info/{node_id}")[node_id]["input"]["required"]
    inputs = {key: links.get(key, details.get("default")) for key, (_, details) in required.items()}
    prompt["bad"] = prompts.node("KilnFreeCache", value=value)
    prompt["node"] = prompts.node(node_id, **inputs | {name: ["bad", 0]})
    if node_id != "KilnSaveGraph":
        prompt["end"] = prompts.node("KilnReport", after=["node", 0])
    with pytest.raises(PromptError, match=f"{node_id}: .* cannot use its input `{name}`"):
        server.run(prompt)
