"""Kiln in the host's real front end. Screenshots go to .dev/screenshots."""

import json
import re

import pytest
from playwright.sync_api import expect

from devkit import browser, releases, templates
from devkit.browser import command, press_run
from devkit.matrix import wide
from devkit.paths import DEV

pytestmark = [
    pytest.mark.browser,
    pytest.mark.slow,
    pytest.mark.skipif(not browser.chromium(), reason="needs Chromium on the path, or named in CHROMIUM"),
]

expect.set_options(timeout=120_000)

SUMMARY = re.compile(r"raphs ran [1-9]\d* of \d+ block calls")
FIND = "type => app.canvas.graph.nodes.find(node => node.type === type)"


@pytest.fixture(scope="module")
def server(start_module_server, tmp_path_factory, request):
    # Only the wide tests watch a compile, for which they empty the cache.
    compiles = any(item.path == request.path and item.get_closest_marker("wide") for item in request.session.items)
    cache, backend = tmp_path_factory.mktemp("cache"), "inductor" if compiles else "interpreter"
    return start_module_server(env={"KILN_CACHE_DIR": str(cache), "KILN_BACKEND": backend})


@pytest.fixture(scope="module")
def front_end(server):
    with browser.front_end(server) as page:
        yield page


@pytest.fixture
def page(front_end, request):
    errors = []
    front_end.on("pageerror", lambda error: errors.append(error.stack))
    yield front_end
    front_end.screenshot(path=DEV / "screenshots" / f"{request.node.name}.png")
    assert not [stack for stack in errors if "status.js" in stack]


def select(page, *node_types):
    page.evaluate(f"types => app.canvas.selectItems(types.map({FIND}))", node_types)


def set_widget(page, node_type, name, value):
    script = f"([type, name, value]) => {{ ({FIND})(type).widgets.find(w => w.name === name).value = value }}"
    page.evaluate(script, [node_type, name, value])


def make_small(page, name):
    for node in templates.api(name).values():
        for key, value in node["inputs"].items():
            if (small := templates.small_value(key, value)) != value:
                set_widget(page, node["class_type"], key, small)
    page.evaluate("async () => { await app.refreshComboInNodes() }")
    command(page, "Comfy.Canvas.FitView")


def status(page, node_type):
    """The element that shows a node's status, once the node is on the screen."""
    page.evaluate(f"type => {{ ({FIND})(type).widgets.at(-1).element.dataset.of = type }}", node_type)
    return page.locator(f'.kiln-status[data-of="{node_type}"]:visible')


def run(page, server):
    assert server.wait(press_run(page))["status"]["status_str"] == "success"


def shape(prompt, schemas):
    """A prompt with its defaults filled in and without its ids, which the two formats choose differently."""

    def describe(node_id):
        kind = prompt[node_id]["class_type"]
        inputs = {}
        for name, (choices, *details) in schemas[kind]["input"].get("optional", {}).items():
            if details and "default" in details[0]:
                inputs[name] = details[0]["default"]
            elif isinstance(choices, list):
                inputs[name] = choices[0]
        inputs |= prompt[node_id]["inputs"]
        return kind, [(name, value_of(inputs[name])) for name in sorted(inputs)]

    def value_of(value):
        if isinstance(value, list):
            return describe(value[0]), value[1]
        return float(value) if type(value) is int else value

    return sorted(map(describe, prompt), key=repr)


def test_both_formats_of_each_template_are_one_workflow(front_end, server):
    schemas = server.get("/object_info")
    for name in templates.NAMES:
        browser.load(front_end, templates.ui(name))
        assert shape(browser.exported(front_end), schemas) == shape(templates.api(name), schemas), name


@pytest.mark.parametrize("release", ["bb7f03c", *wide("f59ca35")])
def test_workflows_of_earlier_releases_open_unchanged(front_end, server, tmp_path, release):
    folder, schemas = releases.unpack(release, tmp_path) / "workflows", server.get("/object_info")

    def ours(workflow):
        kept = ("id", "pos", "size", "widgets_values")
        return [
            [node.get(name) or [] for name in kept] for node in workflow["nodes"] if node["type"].startswith("Kiln")
        ]

    for file in sorted(folder.glob("*.json")):
        saved, prompt = (json.loads(each.read_bytes()) for each in (file, folder / "api" / file.name))
        browser.load(front_end, saved)
        opened = ours(front_end.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))"))
        for (*place, values), (*old_place, old_values) in zip(opened, ours(saved), strict=True):
            # An input that came later has its default.
            assert place == old_place and values in (old_values, [*old_values, "exact"])
        assert shape(browser.exported(front_end), schemas) == shape(prompt, schemas), file.name


@pytest.mark.wide
def test_open_a_template_run_it_and_bypass_kiln(page, server):
    command(page, "Comfy.BrowseTemplates")
    page.get_by_text("ComfyUI-Kiln", exact=True).first.click()
    card = page.get_by_test_id("template-workflow-sd15")
    card.scroll_into_view_if_needed()
    expect(card.locator("img").first).to_have_js_property("naturalWidth", 400)
    page.screenshot(path=DEV / "screenshots" / "templates.png")
    card.click()
    page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename === 'sd15'", polling=250)
    make_small(page, "sd15")
    summary, report = status(page, "KilnCompileModel"), status(page, "KilnReport")
    server.post("/kiln/free", {"scope": "memory and disk"})
    prompt_id = press_run(page)
    expect(summary).to_contain_text(re.compile(r"Compiling graph \d+ of \d+"))
    page.screenshot(path=DEV / "screenshots" / "progress.png")
    server.wait(prompt_id)
    expect(summary).to_contain_text(SUMMARY)
    expect(summary).to_contain_text("Compiled")
    expect(summary).to_contain_text("Compiling cost")
    expect(report).to_contain_text(re.compile(r"Graphs by resolution:.* at 64x64", re.DOTALL))
    page.screenshot(path=DEV / "screenshots" / "summary.png")
    assert "raphs ran" not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")

    calls = server.status()["counters"]["graph_calls"]
    select(page, "KilnCompileModel")
    command(page, "Comfy.Canvas.ToggleSelectedNodes.Bypass")
    run(page, server)
    expect(summary).to_have_text("")
    assert server.status()["counters"]["graph_calls"] == calls


@pytest.mark.wide
def test_status_inside_a_subgraph(page, server):
    browser.load(page, templates.ui("sd15"))
    make_small(page, "sd15")
    set_widget(page, "KSampler", "seed", 500)
    select(page, "KilnCompileModel")
    command(page, "Comfy.Graph.ConvertToSubgraph")
    (inner,) = (name for name, node in browser.exported(page).items() if node["class_type"] == "KilnCompileModel")
    assert ":" in inner
    run(page, server)
    page.evaluate("() => app.rootGraph.nodes.forEach(n => n.subgraph && app.canvas.openSubgraph(n.subgraph, n))")
    expect(status(page, "KilnCompileModel")).to_contain_text(SUMMARY)


def test_text_from_a_file_is_never_markup(page, server):
    # The error for a damaged file quotes its header.
    markup = "<a href=https://example.invalid>update</a> <img src=x> [[b|https://example.invalid]]"
    header = json.dumps({"graph": {"dtype": markup, "shape": [0], "data_offsets": [0, 0]}}).encode()
    file = server.base / "models" / "compiled_graphs" / "sd15-512.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    browser.load(page, templates.ui("load_graph"))
    make_small(page, "load_graph")
    run(page, server)
    shown = status(page, "KilnLoadGraph")
    expect(shown).to_contain_text(SUMMARY)
    expect(shown).to_contain_text(markup)
    assert page.locator('.kiln-status *, a[href*="example.invalid"]').count() == 0
