"""The nodes as saved workflows and API clients meet them."""

import pytest

from devkit import prompts
from devkit.events import progress_texts
from devkit.meter import relative_error
from devkit.paths import ROOT
from devkit.server import HttpError, PromptError

OPTIONS = [
    ("mode", "COMBO", "default"),
    ("sizes", "COMBO", "auto"),
    ("when", "COMBO", "now"),
    ("on_failure", "COMBO", "fall back"),
]
PRECISION = ("precision", "COMBO", "exact")
MODEL, AFTER = ("model", "MODEL", None), ("after", "*", None)
SAMPLING = [MODEL, ("positive", "CONDITIONING", None), ("latent", "LATENT", None)]
NEGATIVE = ("negative", "CONDITIONING", None)
PARTS = [("vae", "VAE", None), ("control_net", "CONTROL_NET", None), ("clip", "CLIP", None)]

# Saved workflows hold widget values by position. Only ever append: optional inputs, outputs, choices or nodes.
# Node id -> required inputs, optional inputs, outputs.
PINNED = {
    "KilnCompileModel": ([MODEL], [*OPTIONS, PRECISION], ["MODEL"]),
    "KilnCompileVAE": (PARTS[:1], OPTIONS, ["VAE"]),
    "KilnCompileControlNet": (PARTS[1:2], OPTIONS, ["CONTROL_NET"]),
    "KilnCompileCLIP": (PARTS[2:], OPTIONS, ["CLIP"]),
    "KilnWarmUp": ([*SAMPLING, ("resolutions", "STRING", "1024x1024, 832x1216")], [NEGATIVE], ["MODEL"]),
    "KilnSaveGraph": ([MODEL, ("name", "STRING", "graphs")], [AFTER, *PARTS], []),
    "KilnLoadGraph": ([MODEL, ("graph", "COMBO", None)], [*OPTIONS, PRECISION], ["MODEL"]),
    "KilnFreeCache": ([], [("value", "*", None), ("scope", "COMBO", "memory")], ["*"]),
    "KilnReport": ([], [AFTER], ["STRING"]),
    "KilnBenchmark": (SAMPLING, [NEGATIVE, ("steps", "INT", 4), ("seed", "INT", 0), PARTS[0]], ["STRING", "IMAGE"]),
}
CHOICES = {
    "mode": ["default", "reduce-overhead", "max-autotune"],
    "sizes": ["auto", "per-resolution", "any-size"],
    "when": ["now", "background", "never"],
    "on_failure": ["fall back", "stop"],
    "precision": ["exact", "int8"],
    "scope": ["memory", "memory and disk"],
}
BAD_NAMES = ["..", "../outside", "..\\outside", "/outside", "C:outside", "C:\\outside", "a/../../b", "NUL", "x" * 300]


@pytest.fixture(scope="module")
def schemas(server):
    return {name: schema for name, schema in server.get("/object_info").items() if name.startswith("Kiln")}


def inputs_of(schema):
    return schema["input"].get("required", {}) | schema["input"].get("optional", {})


def test_ids_inputs_order_and_defaults_are_pinned(schemas):
    def listed(schema, kind):
        specs = inputs_of(schema)
        return [(name, specs[name][0], specs[name][1].get("default")) for name in schema["input_order"].get(kind, ())]

    found = {name: (listed(s, "required"), listed(s, "optional"), s["output"]) for name, s in schemas.items()}
    assert found == PINNED
    specs = [(name, spec) for schema in schemas.values() for name, spec in inputs_of(schema).items() if name in CHOICES]
    assert all(spec[1]["options"] == CHOICES[name] for name, spec in specs)


@pytest.mark.parametrize("node_id", PINNED)
def test_node_explains_itself(server, schemas, node_id):
    schema = schemas[node_id]
    assert schema["category"] == "kiln" and schema["description"] and all(schema["output_tooltips"])
    page = server.get(f"/extensions/ComfyUI-Kiln/docs/{node_id}.md").decode()
    assert page.startswith(f"# {schema['display_name']}")
    for name, (_, details) in inputs_of(schema).items():
        assert details["tooltip"] and f"`{name}`" in page
    assert f"`{node_id}`" in (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("option", [name for name, *_ in OPTIONS])
def test_unknown_option_value_is_refused_with_the_choices(server, option):
    with pytest.raises(HttpError, match=f"{option}: 'turbo' not in.*{CHOICES[option][1]}"):
        server.queue(prompts.sampling("flux", prompts.compile_model(**{option: "turbo"})))


def test_unknown_value_over_a_link_is_refused_too(server):
    # The host cannot check these before the run.
    text = {"text": prompts.node("KilnFreeCache", value="turbo")}
    with pytest.raises(PromptError, match="no mode 'turbo'. Choose one of: default"):
        server.run(prompts.sampling("flux", prompts.compile_model(mode=["text", 0])) | text)
    with pytest.raises(PromptError, match="no scope 'turbo'. Choose one of: memory"):
        server.run({"free": prompts.node("KilnFreeCache", scope=["text", 0])} | text)


@pytest.mark.parametrize("name", BAD_NAMES, ids=lambda name: name[:12])
def test_bad_graph_name_is_refused_and_nothing_is_written(server, name):
    loader = {"loader": prompts.sampling("flux")["loader"]}
    before = set(server.base.parent.rglob("*.safetensors"))

    def save(value):
        return loader | {"save": prompts.node("KilnSaveGraph", model=["loader", 0], name=value)}

    with pytest.raises(HttpError, match="cannot name a graph file"):
        server.queue(save(name))
    with pytest.raises(HttpError, match="cannot name a graph file"):
        server.queue(prompts.sampling("flux", prompts.node("KilnLoadGraph", graph=name)))
    with pytest.raises(PromptError, match="cannot name a graph file"):
        server.run(save(["text", 0]) | {"text": prompts.node("PrimitiveString", value=name)})
    assert set(server.base.parent.rglob("*.safetensors")) == before


@pytest.mark.wide
@pytest.mark.parametrize("kiln_first", [True, False])
def test_beside_the_stock_compile_node_kiln_steps_aside_and_says_so(server, kiln_first):
    chain = [prompts.compile_model(), prompts.node("TorchCompileModel", backend="cudagraphs")]
    before = server.status()["counters"]["graph_calls"]
    _, events = server.watch(prompts.sampling("flux", *(chain if kiln_first else reversed(chain)), steps=1))
    assert any("torch.compile runs this model" in text for text in progress_texts(events))
    assert server.status()["counters"]["graph_calls"] == before
    # Removing the stock node is all that it takes.
    compiled = server.latent(server.run(prompts.sampling("flux", chain[0], seed=810 + kiln_first)))
    assert server.status()["counters"]["graph_calls"] > before
    eager = server.latent(server.run(prompts.sampling("flux", seed=810 + kiln_first)))
    assert relative_error(compiled, eager) < 1e-4
