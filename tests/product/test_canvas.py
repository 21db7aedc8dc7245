"""The compile nodes' texts and the switch's indicator in a real browser, on the classic canvas and with Nodes 2.0."""

import json
import re

import pytest
from playwright.sync_api import expect

from devkit import browser, prompts, templates
from devkit.browser import command, press_run
from devkit.compiler import until
from devkit.lab import fresh
from devkit.matrix import wide
from devkit.paths import DEV
from devkit.template_files import SHALLOW

pytestmark = [
    pytest.mark.browser,
    pytest.mark.slow,
    pytest.mark.interpreted,
    pytest.mark.skipif(not browser.chromium(), reason="needs Chromium on the path, or named in CHROMIUM"),
]

expect.set_options(timeout=120_000)

KINDS = ["KilnCompileCLIP", "KilnCompileControlNet", "KilnCompileModel", "KilnCompileVAE"]
RAN = re.compile(r"raphs ran [1-9]\d* of")
NODES = "[app.rootGraph, ...app.rootGraph.nodes.flatMap(node => node.subgraph ?? [])].flatMap(graph => graph.nodes)"
FLUX_FILES = {
    "unet_name": "flux1-dev.safetensors",
    "clip_name1": "clip_l.safetensors",
    "clip_name2": "t5xxl_fp8_e4m3fn_scaled.safetensors",
    "vae_name": "ae.safetensors",
}
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


@pytest.fixture(scope="module")
def server(start_module_server, tmp_path_factory):
    # A cache of its own, which a test empties.
    return start_module_server(
        env={"KILN_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}, packs={"shallow": SHALLOW}
    )


@pytest.fixture(scope="module")
def front_end(server):
    prompts.all_parts(), [templates.small_value("", name) for name in FLUX_FILES.values()]
    with browser.front_end(server, restores_tabs=True) as page:
        yield page


class Canvas:
    def __init__(self, page, server, is_nested):
        self.page, self.server, self.is_nested = page, server, is_nested

    def open(self, prompt, first_id=1):
        """In a new tab. Returns its name."""
        ids = {name: str(number) for number, name in enumerate(prompt, first_id)}
        name = f"tab{fresh()}"
        self.page.evaluate(
            "([prompt, name]) => app.loadApiJson(prompt, name)", [prompts.renamed(prompt, ids.get), name]
        )
        self.wait_for_tab(name)
        self.set("KSampler", "control_after_generate", "fixed")
        if self.is_nested:
            self.page.evaluate(f"kinds => app.canvas.selectItems({NODES}.filter(n => kinds.includes(n.type)))", KINDS)
            command(self.page, "Comfy.Graph.ConvertToSubgraph")
            assert sum(":" in name for name in browser.exported(self.page)) == len(KINDS)
        self.record()
        return name

    def wait_for_tab(self, name):
        script = "name => app.extensionManager.workflow.activeWorkflow.filename === name"
        self.page.wait_for_function(script, arg=name, polling=50)

    def record(self):
        """As the front end does after a click or a key."""
        self.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")

    def switch(self, name):
        self.page.locator(".workflow-tab", has_text=name).click()
        self.wait_for_tab(name)

    def set(self, kind, name, value):
        script = f"""([kind, name, value]) => {NODES}.filter(node => !kind || node.type === kind)
            .forEach(node => node.widgets?.filter(w => w.name === name).forEach(w => (w.value = value)))"""
        self.page.evaluate(script, [kind, name, value])
        self.record()

    def texts(self):
        script = f"""kinds => kinds.map(kind => {NODES}.find(node => node.type === kind)
            ?.widgets.find(widget => widget.name === "kiln_status").element.textContent)"""
        return dict(zip(KINDS, self.page.evaluate(script, KINDS), strict=True))

    def wait(self, holds):
        """Until it holds for the text of each node."""
        try:
            until(lambda: all(text is not None and holds(text) for text in self.texts().values()), 30)
        except TimeoutError:
            raise AssertionError(self.texts()) from None
        return self.texts()

    def run(self):
        self.server.wait(prompt_id := press_run(self.page))
        boards = self.server.get(f"/kiln/texts?client_id={self.page.evaluate('app.api.clientId')}")
        (final,) = (board["nodes"].values() for board in boards if board["prompt_id"] == prompt_id)
        return self.wait(lambda text: text in ["", *(node["text"] for node in final)] and "before this one" not in text)


@pytest.fixture(params=["subgraph", *wide("top level")])
def canvas(front_end, server, request):
    errors = []
    front_end.on("pageerror", lambda error: errors.append(error.stack))
    yield Canvas(front_end, server, request.param == "subgraph")
    front_end.screenshot(path=DEV / "screenshots" / f"{request.node.name}.png")
    assert not [stack for stack in errors if "ComfyUI-Kiln" in stack]


@pytest.fixture
def either(front_end, server, request):
    """A canvas of each kind, with nothing in a subgraph."""
    errors = []
    front_end.on("console", lambda message: errors.append(message.text))
    browser.setting(front_end, "Comfy.VueNodes.Enabled", request.param != "classic")
    yield Canvas(front_end, server, is_nested=False)
    front_end.screenshot(path=DEV / "screenshots" / f"{request.node.name}.png")
    browser.setting(front_end, "Comfy.VueNodes.Enabled", False)
    server.post("/kiln/auto", {"on": False})
    assert not [text for text in errors if text.startswith("Kiln")]


def image(**values):
    return prompts.all_parts(fresh(), text=f"teapot {fresh()}", **values)


@pytest.mark.wide
def test_the_gain_shows_in_its_own_tab_and_survives_undo_other_tabs_and_a_reload(canvas):
    prompt, page = image(), canvas.page
    prompt["again"] = prompts.node("KSampler", **prompt["sampler"]["inputs"] | {"latent_image": ["sampler", 0]})
    prompt["decode"]["inputs"]["samples"] = ["again", 0]
    first = canvas.open(prompt)
    canvas.run()
    canvas.set("KSampler", "seed", fresh())
    page.evaluate(f"title => {NODES}.filter(n => n.type === 'KSampler').forEach(n => (n.title = title))", MARKUP)
    canvas.run()
    shown = canvas.wait(lambda text: RAN.search(text) and "Estimate: " in text and "Compiling cost" in text)
    assert len(RAN.findall(shown["KilnCompileModel"])) == len(RAN.findall(shown["KilnCompileControlNet"])) == 2
    assert MARKUP in shown["KilnCompileModel"] and page.locator(".kiln-status *").count() == 0

    canvas.set("KSampler", "cfg", 2)
    command(page, "Comfy.Undo")
    assert 2 not in [node["inputs"].get("cfg") for node in browser.exported(page).values()]
    assert canvas.wait(bool) == shown

    # The same workflow with the same ids, and one with other ids, whose compile nodes the host takes from its cache.
    twin = canvas.open(prompt)
    canvas.wait(lambda text: text == "")
    other = canvas.open(image(steps=12), first_id=5)
    prompt_id = press_run(page)
    canvas.switch(twin)
    canvas.server.wait(prompt_id)
    canvas.wait(lambda text: text == "")
    canvas.switch(other)
    assert len(RAN.findall(canvas.wait(RAN.search)["KilnCompileModel"])) == 1
    canvas.switch(first)
    assert canvas.wait(bool) == shown

    page.reload()
    browser.wait_for_workflow(page)
    assert canvas.wait(bool) == shown
    if canvas.is_nested:
        page.evaluate("() => app.rootGraph.nodes.forEach(n => n.subgraph && app.canvas.openSubgraph(n.subgraph, n))")
    command(page, "Comfy.Canvas.FitView")
    until(lambda: page.locator(".kiln-status:visible", has_text="Estimate").count() == len(KINDS), 30)
    assert "raphs ran" not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")
    canvas.switch(twin)
    canvas.wait(lambda text: text == "")


@pytest.mark.wide
def test_no_claim_outlives_a_bypass_cancel_an_error_free_cache_or_a_background_compile(canvas):
    page, server = canvas.page, canvas.server
    canvas.open(image())
    canvas.run()
    shown = canvas.wait(RAN.search)
    for mode, holds in ((4, lambda text: text == ""), (0, lambda text: text in shown.values())):
        page.evaluate(
            f"([kinds, mode]) => {NODES}.forEach(n => kinds.includes(n.type) && (n.mode = mode))", [KINDS, mode]
        )
        canvas.record()
        canvas.wait(holds)

    def assert_stopped():
        texts = canvas.wait(lambda text: "before this one" not in text and "Compiling graph" not in text)
        assert "was stopped" in texts["KilnCompileModel"] and "Estimate" not in texts["KilnCompileModel"]
        assert texts["KilnCompileVAE"] == "" and "Estimate" not in texts["KilnCompileControlNet"]

    canvas.set("KSampler", "steps", 10_000)
    calls, prompt_id = server.status()["counters"]["graph_calls"], press_run(page)
    until(lambda: server.status()["counters"]["graph_calls"] > calls + 100)
    canvas.wait(lambda text: RAN.search(text) and ("before this one" in text or "has reused" in text))
    server.interrupt()
    server.wait(prompt_id)
    assert_stopped()

    canvas.set("KSampler", "steps", 2)
    canvas.run()
    canvas.wait(RAN.search)
    server.post("/kiln/free")
    canvas.wait(lambda text: text == "")

    # Its width does not fit the model.
    broken = image()
    broken["positive"] = prompts.node("SeededConditioning", seed=0, tokens=77, width=3, pooled_width=0)
    broken["sampler"]["inputs"]["positive"] = ["positive", 0]
    canvas.open(broken)
    assert server.wait(press_run(page))["status"]["status_str"] == "error"
    until(lambda: "was stopped" in canvas.texts()["KilnCompileModel"], 30)
    assert not any("Estimate" in canvas.texts()[kind] for kind in KINDS[1:])
    page.keyboard.press("Escape")

    server.post("/kiln/free", {"scope": "memory and disk"})
    canvas.open(image(when="background"))
    canvas.run()
    canvas.wait(lambda text: "in the background" not in text and "has ended since" in text)


@pytest.mark.parametrize("either", ["Nodes 2.0", *wide("classic")], indirect=True)
def test_what_is_on_the_screen_follows_undo_the_toolbar_one_output_and_a_closed_subgraph(either):
    page, prompt = either.page, prompts.sampling("flux", prompts.compile_model(), seed=fresh())
    for name, source in (("second", "sampler"), ("third", "second")):
        prompt[name] = prompts.node("KSampler", **prompt["sampler"]["inputs"] | {"latent_image": [source, 0]})
    prompt["save"]["inputs"]["samples"] = ["third", 0]
    prompt["other"] = prompts.node("Residue", seed=0)
    either.open(prompt)
    compile_model, shown = f"{NODES}.find(n => n.type === 'KilnCompileModel')", page.locator(".kiln-status:visible")
    page.evaluate(f"{compile_model}.pos = [700, 620]")
    either.record()
    command(page, "Comfy.Canvas.FitView")
    saved = page.evaluate(f"{compile_model}.serialize().size")

    def run_and_see_all():
        either.set("KSampler", "seed", fresh())
        either.server.wait(press_run(page))
        expect(shown).to_contain_text(re.compile(r"^(?!The run before)(.*raphs ran [1-9]){3}", re.DOTALL))
        until(lambda: shown.evaluate("element => element.scrollHeight <= element.clientHeight + 1"), 30)

    run_and_see_all()
    assert page.locator("[data-node-id]").count() or page.evaluate(f"{compile_model}.serialize().size") == saved
    page.evaluate(f"{compile_model}.pos = [740, 620]")
    either.record()
    command(page, "Comfy.Undo")
    run_and_see_all()

    page.evaluate(f"app.canvas.selectItems([{NODES}.find(n => n.type === 'Residue')])")
    with page.expect_response(lambda response: response.url.endswith("/prompt") and response.request.post_data) as sent:
        command(page, "Comfy.QueueSelectedOutputNodes")
    either.server.wait(sent.value.json()["prompt_id"])
    expect(shown).to_contain_text(re.compile("^The run before this one.*raphs ran", re.DOTALL))

    page.evaluate(f"app.canvas.selectItems([{compile_model}])")
    for text in (re.compile("^$"), RAN):
        page.get_by_test_id("bypass-button").click()
        expect(page.locator(".kiln-status")).to_have_text(text)

    command(page, "Comfy.Graph.ConvertToSubgraph")
    either.set("KSampler", "seed", fresh())
    either.server.wait(press_run(page))
    badges = "app.rootGraph.nodes.find(node => node.subgraph).badges.map(badge => badge().text).join()"
    until(lambda: page.locator(".kiln-badge:visible").count() or "Kiln: " in page.evaluate(badges), 30)
    assert "Kiln: " not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")


@pytest.mark.parametrize("either", ["classic", *wide("Nodes 2.0")], indirect=True)
@pytest.mark.parametrize("size", ["small", *wide("unedited")])
def test_the_switch_in_settings_speeds_up_the_hosts_own_subgraph(either, size):
    page, server, indicator = either.page, either.server, either.page.locator(".kiln-indicator")
    browser.load(page, json.loads((server.host / "blueprints" / "Text to Image (Flux.1 Dev).json").read_bytes()))
    page.evaluate("""() => {
        const [source] = app.rootGraph.nodes, save = app.rootGraph.add(LiteGraph.createNode("SaveImage"))
        source.connect(0, save, 0)
    }""")
    values = {name: templates.small_value(name, file) for name, file in FLUX_FILES.items()}
    values |= {"steps": 3, "width": 64, "height": 64} if size == "small" else {}

    def run():
        for name, value in (values | {"seed": fresh()}).items():
            either.set(None, name, value)
        return server.wait(press_run(page))

    server.post("/kiln/free", {"scope": "memory and disk"})
    expect(indicator).to_have_count(0)

    command(page, "Comfy.ShowSettingsDialog")
    page.get_by_role("dialog").get_by_text("Kiln", exact=True).click()
    page.locator('[id="Kiln.Auto.on"] input, input[id="Kiln.Auto.on"]').click()
    expect(indicator).to_have_text("Kiln: on")
    page.screenshot(path=DEV / "screenshots" / "settings.png")
    page.keyboard.press("Escape")
    run()
    expect(indicator).to_have_text("Kiln: ready for the next run")
    for _ in range(2):
        entry = run()
    expect(indicator).to_have_text(re.compile("Kiln: (.*x as fast|no gain|slower)"))
    expect(indicator).to_have_text(f"Kiln: {server.status()['auto']['latest']['brief']}")
    (file,) = server.files(entry, "images")
    assert b"KSampler" in file.read_bytes() and not re.search(
        rb"(?i)kiln(?!-)", file.read_bytes().partition(b"IDAT")[0]
    )

    indicator.click()
    expect(page.locator(".kiln-report")).to_contain_text(re.compile("Estimate: .*raphs ran [1-9]", re.DOTALL))
    page.screenshot(path=DEV / "screenshots" / "indicator.png")
    page.get_by_text("Free memory", exact=True).click()
    expect(page.locator(".kiln-report")).to_contain_text("No graphs are loaded")
    expect(indicator).to_have_text("Kiln: on")

    # As from another page.
    server.post("/kiln/auto", {"on": False})
    expect(indicator).to_have_count(0)
    assert page.evaluate("app.extensionManager.setting.get('Kiln.Auto.on')") is False
